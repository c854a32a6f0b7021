"""A dataset that is built again, or on another replica, is the same or is found out."""

import mmap
import os
import signal
import warnings

import numpy as np
import psutil
import pytest
import shardfeed
from harness import flat, wait_gone, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:the code or the files")

CODE = """
import numpy as np

class Data:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return np.full(1 << 15, index + 0)
"""
SCALE = 1


class Table:
    def __init__(self):
        self.offset = 0
        self.rows = np.arange(400)
        self.names = [f"row {number}" for number in range(400)]
        self.generator = np.random.default_rng()

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return np.full(1 << 15, (self.rows[index] + self.offset) * SCALE), self.names[index]


CHANGES = {
    "attribute": lambda table, patch: patch.setattr(table, "offset", 1000),
    "array": lambda table, patch: table.rows.put(399, 0),
    "list": lambda table, patch: table.names.reverse(),
    "global": lambda table, patch: patch.setitem(globals(), "SCALE", 2),
}


def kill_template(loader):
    workers = [worker.pid for worker in loader.workers]
    os.kill(psutil.Process(workers[0]).ppid(), signal.SIGKILL)
    wait_gone(workers)


def values(batches):
    return flat(batch[:, 0].tolist() for batch in batches)


def open_table(kind, table):
    if kind == "load":
        return shardfeed.load(table, batch_size=4, workers=2)
    return shardfeed.DataLoader(table, 4, num_workers=2, persistent_workers=True)


@pytest.mark.parametrize("kind", ["load", "DataLoader"])
@pytest.mark.parametrize("change", CHANGES)
def test_an_object_that_the_trainer_has_changed_is_not_mixed_in(kind, change, monkeypatch):
    table = Table()
    loader = open_table(kind, table)
    batches = iter(loader)
    got = [next(batches)[0]]
    CHANGES[change](table, monkeypatch)
    kill_template(loader)
    with pytest.raises(shardfeed.DatasetError, match="have changed since the first time"):
        for images, _ in batches:
            got.append(images)
    assert values(got) == list(range(4 * len(got)))
    with pytest.raises(shardfeed.DatasetError, match="make a new loader"):
        list(loader)


@pytest.mark.parametrize("kind", ["load", "DataLoader"])
@pytest.mark.filterwarnings("error:.*built again")
def test_an_object_that_the_trainer_has_only_used_is_built_again(kind):
    table = Table()
    loader = open_table(kind, table)
    batches = iter(loader)
    got = [next(batches)]
    assert table[3] and table.generator.random() < 1
    kill_template(loader)
    assert values(images for images, _ in [*got, *batches]) == list(range(400))


class Cached(Table):
    def __init__(self, config):
        super().__init__()
        self.config, self.cache, self.notes = config, {}, 0

    def __getitem__(self, index):
        self.cache.setdefault(index, self.config["shift"] + index)
        return np.full(1 << 15, self.cache[index])


def test_a_change_that_the_code_is_not_seen_to_read_is_only_warned_of():
    dataset = Cached({"shift": 0, "step": 0})
    loader = open_table("DataLoader", dataset)
    batches = iter(loader)
    got = [next(batches)]
    dataset.notes = dataset.config["step"] = dataset[7][0]
    kill_template(loader)
    with pytest.warns(RuntimeWarning, match="had to be built again, and the new one differs"):
        assert values([*got, *batches]) == list(range(400))
    dataset.config["shift"] = 1
    kill_template(loader)
    with pytest.raises(shardfeed.DatasetError):
        list(loader)


def test_memory_that_a_fork_lacks_is_not_read():
    import torch

    memory = mmap.mmap(-1, 1 << 20)
    memory.madvise(mmap.MADV_DONTFORK)
    table = Table()
    table.pinned = torch.frombuffer(memory, dtype=torch.uint8)
    assert len(list(open_table("load", table))) == 100


@pytest.fixture
def code(tmp_path):
    (path := tmp_path / "data.py").write_text(CODE)
    return path


@pytest.fixture(params=["connect", "load"])
def open_source(request, start_server):
    def open_(source, **options):
        if request.param == "load":
            return shardfeed.load(source, batch_size=4, workers=2, **options)
        flags = flat((f"--{name.replace('_', '-')}", value) for name, value in options.items())
        return start_server(source, "--workers", 2, *flags).connect(batch_size=4)

    return open_


def read_to_the_error(batches):
    got = []
    with pytest.raises(shardfeed.DatasetError, match="have changed since the first time"):
        for batch in batches:
            got.append(batch)
    return got


def test_edited_code_ends_the_pass(open_source, code):
    loader = open_source(f"python:{code}:Data")
    batches = iter(loader)
    got = [next(batches)]
    code.write_text(CODE.replace("+ 0", "+ 1000"))
    kill_template(loader)
    with pytest.warns(RuntimeWarning, match="the code or the files of .* have changed"):
        got += read_to_the_error(batches)
    assert values(got) == list(range(4 * len(got)))


def test_a_worker_that_builds_its_own_copy_from_edited_code_ends_the_pass(open_source, code):
    loader = open_source(f"python:{code}:Data", start="spawn")
    batches = iter(loader)
    got = [next(batches)]
    code.write_text(CODE.replace("+ 0", "+ 1000"))
    for worker in loader.workers:
        os.kill(worker.pid, signal.SIGKILL)
    got += read_to_the_error(batches)
    assert values(got) == list(range(4 * len(got)))


def test_a_server_comes_to_serve_edited_code_in_its_lanes(start_server, code):
    stream = "class Data:\n    def __iter__(self):\n        return iter([{}])"
    code.write_text(stream.format(1))
    server = start_server(f"python:{code}:Data", "--start", "spawn", "--lanes", 1)
    loader = server.connect(batch_size=None)
    assert list(loader) == [1]
    code.write_text(stream.format(22))
    read_to_the_error(loader)
    wait_until(lambda: server.log.count("is ready") == 2)
    with pytest.warns(RuntimeWarning, match="the code or the files of .* have changed"):
        assert list(loader) == [22]


def test_a_new_comment_is_only_warned_of(open_source, code):
    loader = open_source(f"python:{code}:Data")
    batches = iter(loader)
    got = [next(batches)]
    code.write_text(f"# A comment.\n{CODE}")
    kill_template(loader)
    with pytest.warns(RuntimeWarning, match="had to be built again, and the new one differs"):
        assert values([*got, *batches]) == list(range(400))


def test_shards_rewritten_at_the_same_size_end_the_pass(open_source, tmp_path):
    rows = np.arange(400).repeat(1 << 15).reshape(4, 100, -1)
    (folder := tmp_path / "shards").mkdir()
    for number, shard in enumerate(rows):
        np.save(folder / f"{number}.npy", shard)
    loader = open_source(str(folder))
    batches = iter(loader)
    got = [next(batches)]
    workers = [psutil.Process(worker.pid) for worker in loader.workers]
    for worker in workers:
        worker.suspend()
    np.save(folder / "3.npy", rows[3] + 1000)
    kill_template(loader)
    with pytest.warns(RuntimeWarning, match="the code or the files of .* have changed"):
        got += read_to_the_error(batches)
    assert values(got) == list(range(4 * len(got)))


def test_a_server_that_comes_back_with_other_code_is_warned_of_once(start_server, code):
    server = start_server(f"python:{code}:Data", "--workers", 1)
    loader = server.connect(batch_size=100)
    server.stop()
    code.write_text(CODE.replace("+ 0", "+ 1000"))
    server.start()
    with pytest.warns(RuntimeWarning, match="have changed") as warned:
        assert [values(loader)[0] for _ in range(2)] == [1000, 1000]
    assert sum("have changed" in str(one.message) for one in warned) == 1


def test_a_replica_with_other_code_is_left_out(start_server, tmp_path):
    servers = []
    for number, text in enumerate([CODE.replace("+ 0", "+ 1000"), CODE, f"# The same.\n{CODE}"]):
        (path := tmp_path / str(number) / "data.py").parent.mkdir()
        path.write_text(text)
        servers.append(start_server(f"python:{path}:Data", "--workers", 1))
        servers[-1].connect().close()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        loader = shardfeed.connect([server.address for server in servers], batch_size=4)
        assert values(loader) == list(range(400))
    (warning,) = (str(one.message) for one in warned if "other code" in str(one.message))
    assert servers[0].address in warning
