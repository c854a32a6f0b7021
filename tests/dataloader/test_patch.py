"""`patch` and `shardfeed run --patch`. test_differential.py compares their batches with torch's."""

import json
import os
import signal
import sys
import textwrap
import threading

import pytest
import shardfeed
from harness import alive, cli, python_command
from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Crashing(data.Dataset):
    """Sample 3 kills its first worker, and sample 6 raises."""

    def __init__(self, folder):
        self.marker = folder / "crashed"

    def __len__(self):
        return 8

    def __getitem__(self, key):
        if key == 3 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return 1 // (key != 6) * key


def is_ours(loader):
    return type(iter(loader)).__module__.startswith("shardfeed")


def test_a_loader_of_torchs_survives_a_death_and_takes_the_keywords(tmp_path):
    loader = data.DataLoader(Crashing(tmp_path), 2, num_workers=2)
    with shardfeed.patch(on_error="skip"), pytest.warns(RuntimeWarning) as caught:
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5], [7]]
    texts = " ".join(str(warning.message) for warning in caught)
    assert "SIGKILL while loading sample 3" in texts and "ZeroDivisionError" in texts


def test_it_changes_one_attribute_and_is_undone_in_any_order():
    before, loader = dict(vars(data.DataLoader)), data.DataLoader(range(4), num_workers=1)
    attributes = {*vars(loader)}
    first, second = shardfeed.patch(), shardfeed.patch()
    try:
        now = vars(data.DataLoader)
        assert [name for name in now if now[name] is not before.get(name)] == ["_get_iterator"]
        first.undo()
        first.undo()
        assert is_ours(loader) and {*vars(loader)} == attributes
        assert not is_ours(data.DataLoader(range(4)))
    finally:
        first()
        second()
    assert dict(vars(data.DataLoader)) == before and not is_ours(loader)


def test_a_bad_keyword_patches_nothing():
    with pytest.raises(ValueError, match="on_error"):
        shardfeed.patch(on_error="ignore")
    assert not is_ours(data.DataLoader(range(4), num_workers=1))


def test_persistent_workers_outlast_the_patch_and_end_with_their_loader():
    loader = data.DataLoader(range(4), 2, num_workers=2, persistent_workers=True)
    with shardfeed.patch():
        pids = [worker.pid for worker in iter(loader).workers]
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert len(pids) == 2 and all(map(alive, pids))
    del loader
    assert not any(map(alive, pids))


class WithAThread(data.IterableDataset):
    def __init__(self):
        self.items, self.stop = range(4), threading.Event()
        self.thread = threading.Thread(target=self.stop.wait)
        self.thread.start()

    def __iter__(self):
        return iter(self.items)


def split(worker):
    data.get_worker_info().dataset.items = range(worker, 4, 2)


@pytest.mark.filterwarnings("ignore:.*(same items|get_worker_info)")
def test_a_datasets_thread_does_not_silently_cost_it_its_worker_init_fn():
    dataset = WithAThread()

    def read(kind, function):
        loader = kind(dataset, None, num_workers=2, worker_init_fn=function)
        return type(batches := iter(loader)).__name__, list(batches)

    try:
        assert read(shardfeed.DataLoader, split) == ("WithWorkers", [0, 1, 2, 3])
        with pytest.warns(UserWarning, match="worker_init_fn is not called"):
            assert read(shardfeed.DataLoader, abs) == ("InProcess", [0, 1, 2, 3])
        with shardfeed.patch():
            assert read(data.DataLoader, abs) == ("WithWorkers", [0, 0, 1, 1, 2, 2, 3, 3])
    finally:
        dataset.stop.set()


class OwnIterator(data.DataLoader):
    def _get_iterator(self):
        return _MultiProcessingDataLoaderIter(self)


class OwnIter(data.DataLoader):
    def __iter__(self):
        return _MultiProcessingDataLoaderIter(self)


class Wrapping(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("kind", [OwnIterator, OwnIter, Wrapping, shardfeed.DataLoader])
def test_only_a_subclass_with_its_own_workers_is_warned_of(kind, recwarn):
    with shardfeed.patch():
        assert [int(key) for _ in range(2) for key in kind(range(2), num_workers=2)] == [0, 1] * 2
    warned = [text for it in recwarn if "leaves it alone" in (text := str(it.message))]
    assert [text.split()[0] for text in warned] == [kind.__name__] * ("Own" in kind.__name__)


def test_files_and_servers_are_read_through_the_standard_loader(serve, tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"index": n}) + "\n" for n in range(10))
    )
    remote = shardfeed.RemoteDataset(serve("plain:ten").address)
    with shardfeed.patch():
        for dataset in shardfeed.Files(tmp_path / "rows.jsonl"), remote:
            batches = iter(data.DataLoader(dataset, 4, sampler=[9, 0, 5, 5, 1], num_workers=1))
            assert len(batches.workers) == (2 if dataset is remote else 1)
            assert [batch["index"].tolist() for batch in batches] == [[9, 0, 5, 5], [1]]


CHECK = """
    import sys
    assert "torch" not in sys.modules and "shardfeed" not in sys.modules
    {first}
    from torch.utils.data import DataLoader
    print(type(iter(DataLoader(range(2), num_workers=1))).__module__.split(".")[0])
"""


def test_run_patches_each_python_of_the_command_and_keeps_other_startup_code(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own start')")
    (tmp_path / "child.py").write_text(
        textwrap.dedent(CHECK.format(first="from shardfeed import DataLoader as Ours"))
    )
    child = f"import subprocess; subprocess.run([{sys.executable!r}, 'child.py'], check=True)"
    command = python_command(CHECK.format(first=child))
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    done = cli("run", "--patch", "--", *command, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    lines = [line.rpartition(": ")[2] for line in done.stdout.splitlines()]
    # The command itself is a Python program too.
    assert lines == ["own start"] * 3 + ["shardfeed"] * 2
