"""Libraries whose threads a fork does not copy. Each test has a trainer of its own for them."""

import subprocess

import pytest
from harness import python_command

POLARS = """
    import polars, shardfeed

    class Table:
        def __init__(self):
            polars.DataFrame({"a": range(100_000)}).write_parquet("table.parquet")
            self.table = polars.read_parquet("table.parquet")
            self[0]
        def __len__(self): return 4
        def __getitem__(self, key): return self.table.filter(polars.col("a") == key)["a"][0]
"""
NUMBA = """
    import numba, shardfeed, threading

    @numba.njit(parallel=True)
    def count(n):
        total = 0
        for _ in numba.prange(n):
            total += 1
        return total

    count(1000)

    class Counts:
        def __len__(self): return 4
        def __getitem__(self, key): return count(key)
"""


def run(folder, script):
    done = subprocess.run(
        python_command(script), cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


@pytest.mark.parametrize("given", ["Table", "Table()"])
def test_workers_that_stick_after_a_fork_are_replaced_by_spawned_ones(given, tmp_path):
    script = f"""{POLARS}
    with shardfeed.load({given}, batch_size=2, workers=1, retries=0, output="numpy") as loader:
        before = repr(loader)
        print([batch.tolist() for _ in range(2) for batch in loader])
        assert "start=fork" in before and "start=spawn" in repr(loader)
    """
    printed, warned = run(tmp_path, script)
    assert printed == "[[0, 1], [2, 3], [0, 1], [2, 3]]"
    assert "was stuck after its fork" in warned and warned.count("Warning") == 1


def test_the_drop_in_spawns_too_unless_it_is_told_to_fork(tmp_path):
    script = f"""{NUMBA}
    print(*shardfeed.DataLoader(Counts(), None, num_workers=1))
    try:
        options = dict(num_workers=1, multiprocessing_context="fork", retries=0)
        list(shardfeed.DataLoader(Counts(), **options))
    except RuntimeError as error:
        print(error)
    """
    printed, _ = run(tmp_path, script)
    assert printed.startswith("0 1 2 3\n")
    assert "was deadlocked and was killed while loading sample" in printed
    assert "spawn the workers" in printed


def test_a_dataset_that_only_a_fork_can_have_gives_an_error(tmp_path):
    script = f"""{NUMBA}
    dataset = Counts()
    dataset.lock = threading.Lock()
    try:
        list(shardfeed.load(dataset, workers=1, retries=0, output="numpy"))
    except shardfeed.WorkerDied as error:
        print(error)
    """
    assert "was deadlocked" in run(tmp_path, script)[0]
