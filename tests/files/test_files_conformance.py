"""What holds for every format: length, each row once, ranks, resume and recovery."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import shardfeed
from formats import FORMATS, flags, held, ids, inspect
from harness import Server, digests, flat, wait_until

SIZES = [37, 1, 64, 23, 10, 71]
ROWS = list(range(sum(SIZES)))
SHUFFLED = {"batch_size": 8, "shuffle": True, "seed": 3}

pytestmark = pytest.mark.filterwarnings("ignore:.*raise shuffle_window:RuntimeWarning")


@pytest.fixture(scope="module", params=FORMATS)
def data(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source, options = FORMATS[request.param](folder / "data", SIZES)
    options["shuffle_window"] = "4KiB"
    server = Server([source, "--workers", 2, *flags(options)], folder / "server.log").start()
    yield SimpleNamespace(source=source, options=options, connect=server.connect)
    server.stop()
    assert "panicked" not in server.log


def order(data, **options):
    with data.connect(**options) as loader:
        return flat(map(ids, loader))


def in_step_order(loaders):
    return flat(ids(batch) for step in zip(*loaders, strict=True) for batch in step)


def ranks(data, world_size, **options):
    return [data.connect(rank=r, world_size=world_size, **options) for r in range(world_size)]


def test_inspect_counts_rows_and_files(data):
    report = inspect(data.source, **data.options)
    sizes = [path.stat().st_size for path in Path(data.source).iterdir()]
    assert (report["samples"], report["files"], report["bytes"]) == (len(ROWS), 6, sum(sizes))
    assert 1 < report["windows"] <= report["blocks"]
    assert report["bad_files"] == []


def test_rows_come_in_order_in_whole_batches_across_files(data):
    with data.connect(batch_size=16) as loader:
        assert (loader.samples, len(loader)) == (len(ROWS), 13)
        assert list(map(ids, loader)) == [ROWS[first : first + 16] for first in ROWS[::16]]


def test_each_shuffled_epoch_has_each_row_once(data):
    with data.connect(**SHUFFLED) as loader:
        first, second = flat(map(ids, loader)), flat(map(ids, loader))
    assert sorted(first) == sorted(second) == ROWS
    assert ROWS != first != second


def test_ranks_share_one_order(data):
    loaders = ranks(data, 3, **{**SHUFFLED, "batch_size": 5})
    assert [len(loader) for loader in loaders] == [14] * 3
    assert in_step_order(loaders) == order(data, **SHUFFLED)


def test_a_state_resumes_with_other_ranks_and_batch_size(data):
    before = ranks(data, 2, **SHUFFLED)
    passes = [iter(loader) for loader in before]
    got = flat(ids(next(batches)) for _ in range(5) for batches in passes)
    after = ranks(data, 3, **{**SHUFFLED, "batch_size": 7})
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert got + in_step_order(after) == order(data, **SHUFFLED)


def test_load_gives_the_served_bytes_though_a_worker_is_killed_in_a_read(
    data, background, tmp_path
):
    with data.connect(**SHUFFLED) as loader:
        expected = digests(loader)
    # A copy, which no worker has open yet.
    for path in Path(data.source).iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    options = {**data.options, **SHUFFLED, "workers": 3, "output": "numpy"}
    with shardfeed.load(str(tmp_path), **options) as loader:
        with held(next(tmp_path.glob("part-002.*"))) as waiting:
            reading = background(digests, loader)
            victim = wait_until(waiting, "a worker to open the file")[0]
            assert victim in [worker.pid for worker in loader.workers]
            os.kill(victim, signal.SIGKILL)
        assert reading.result(60) == expected
        (death,) = wait_until(lambda: loader.failures)
    assert (death.pid, death.signal_name) == (victim, "SIGKILL")
