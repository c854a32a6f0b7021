"""`load` and `DataLoader`, whose coordinator is the trainer itself: deaths, memory and forks."""

import datetime
import gc
import multiprocessing
import os
import pickle
import signal
import struct
import subprocess
from pathlib import Path

import faulty
import numpy as np
import plain
import processes
import psutil
import pytest
import shardfeed
import torch
from harness import digests, flat, held_worker, indices, read_until, source, wait_gone, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded", "ignore:This DataLoader will")
FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=["load", "DataLoader", "DataLoader in lanes"])
def embed(request):
    def make(dataset, batch_size=4, workers=2, **options):
        if request.param == "load":
            return shardfeed.load(dataset, batch_size=batch_size, workers=workers, **options)
        options.update(num_workers=workers, generator=torch.Generator().manual_seed(0))
        init = int if "lanes" in request.param else None
        return shardfeed.DataLoader(dataset, batch_size, worker_init_fn=init, **options)

    return make


@pytest.mark.parametrize("victims", ["worker", "all workers", "template", "keeper"])
def test_a_kill_in_mid_batch_is_survived(embed, background, tmp_path, victims):
    dataset = plain.Gated(tmp_path, at=42)
    loader = embed(dataset, shuffle=True)
    batches = iter(loader)
    reading = background(digests, batches)
    worker = psutil.Process(held_worker(tmp_path))
    pids = {
        "worker": [worker.pid],
        "all workers": sorted(worker.pid for worker in loader.workers),
        "template": [worker.ppid()],
        "keeper": [worker.parent().ppid()],
    }[victims]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(loader.failures) == len(pids))
    wait_gone([worker.pid])
    (tmp_path / "open").touch()

    assert reading.result(60) == digests(embed(dataset, shuffle=True))
    assert sorted(death.pid for death in loader.failures) == pids


@pytest.mark.parametrize(
    ("fault", "number"), [("segv", 11), ("bus", 7), ("abort", 6), ("exit0", None)]
)
def test_a_sample_that_always_crashes_is_named_with_its_own_frames(embed, fault, number):
    loader = embed(faulty.Faulty({57: fault}))
    got, death = read_until(shardfeed.WorkerDied, loader)
    assert got == list(range(56))
    assert (death.sample, death.signal, death.attempts) == (57, number, 3)
    assert ("in __getitem__" in death.stack.partition("\n")[0]) == (number is not None)
    assert [earlier.attempts for earlier in loader.failures] == [1, 2]


def test_a_stuck_sample_is_named(embed):
    _, death = read_until(
        shardfeed.WorkerDied, embed(faulty.Faulty({5: "spin"}), sample_timeout=2, retries=0)
    )
    assert (death.sample, death.timed_out, death.stack.endswith("in spin")) == (5, True, True)


def test_workers_have_their_own_offsets_whatever_the_trainer_reads(embed, tmp_path):
    count = 20_000
    (tmp_path / "records").write_bytes(struct.pack(f"<{count + 1}Q", count, *range(count)))
    dataset = processes.Records(tmp_path / "records", 0)
    with dataset.file:
        for step, batch in enumerate(embed(dataset, 50, workers=8)):
            assert batch.tolist() == list(range(50 * step, 50 * step + 50))
            assert dataset[step] == step


def test_an_open_file_of_a_process_that_has_gone_gives_no_warning(embed, capfd):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process,
        Path(f"/proc/{process.pid}/stat").open() as file,
    ):
        file.read()
        process.communicate()
        assert len(list(embed(plain.Numbers(8)))) == 2
    assert "share their offset" not in capfd.readouterr().err


def test_a_daemonic_trainer_may_have_samples_that_start_processes(embed):
    results = FORK.SimpleQueue()

    def train():
        (batch,) = embed(processes.Subprocesses(4))
        results.put({key: value.tolist() for key, value in batch.items()})

    trainer = FORK.Process(target=train, daemon=True)
    trainer.start()
    trainer.join(60)
    assert trainer.exitcode == 0
    assert results.get() == {
        "index": [0, 1, 2, 3],
        "total": [1, 2, 3, 4],
        "exited": [0, 1, 2, 3],
        "signal": [-15] * 4,
    }


class Products(plain.Numbers):
    def __getitem__(self, index):
        square = torch.full((512, 512), float(index))
        return (square @ square).exp().isinf().sum()


def test_workers_can_run_a_threaded_operation_that_the_trainer_has_run(embed):
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        expected = [int(Products()[index]) for index in range(4)]
        assert (
            flat(batch.tolist() for batch in embed(Products(4), 2, sample_timeout=60)) == expected
        )
    finally:
        torch.set_num_threads(threads)


def is_in_a_workers_buffer(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "shardfeed-batch" in line
    raise AssertionError("the tensor is nowhere")


def is_right(batch):
    return bool((batch["data"] == (batch["index"] % 251)[:, None]).all())


def test_batches_are_lent_until_too_many_are_kept(embed):
    kept = list(embed(plain.Numbers(length=160, width=2 << 20)))
    lent = [is_in_a_workers_buffer(batch["data"]) for batch in kept]
    assert lent[:8] == [True] * 8
    assert lent[-4:] == [False] * 4
    assert not is_in_a_workers_buffer(kept[0]["index"])
    assert all(map(is_right, kept))


def test_a_view_stays_right_past_writes_epochs_a_fork_and_the_end(embed):
    loader = embed(plain.Numbers(length=80, width=1 << 18))
    batches = iter(loader)
    kept, inherited = next(batches), next(batches)
    assert is_in_a_workers_buffer(inherited["data"])
    later = FORK.Event()

    def check(batch=inherited):
        later.wait(60)
        # With NumPy, since torch's threads have not survived the fork.
        assert is_right({key: value.numpy() for key, value in batch.items()})

    child = FORK.Process(target=check)
    child.start()
    del inherited, check
    gc.collect()
    for batch in [*batches, *loader]:
        assert is_right(batch)
        batch["data"].fill_(255)
    getattr(loader, "close", gc.collect)()
    del loader, batches
    later.set()
    child.join(60)
    assert child.exitcode == 0
    assert is_right(kept)


def test_persistent_workers_end_with_their_loader_without_the_collector():
    loader = shardfeed.DataLoader(range(4), num_workers=2, persistent_workers=True)
    assert len(list(loader)) == 4
    pids = [worker.pid for worker in loader.workers]
    gc.disable()
    try:
        del loader
        wait_gone(pids)
    finally:
        gc.enable()
    assert len(pids) == 2


def test_load_gives_what_a_server_gives(serve):
    options = {"batch_size": 8, "shuffle": True, "seed": 3, "rank": 1, "world_size": 2}
    served = serve("plain:Numbers", length=50).connect(**options)
    by_name = shardfeed.load(
        source("plain:Numbers"), args={"length": 50}, output="numpy", **options
    )
    by_factory = shardfeed.load(plain.Numbers, args={"length": 50}, output="numpy", **options)
    spawned = shardfeed.load(plain.Numbers(50), start="spawn", workers=1, output="numpy", **options)
    assert digests(served) == digests(by_name) == digests(by_factory) == digests(spawned)
    assert served.state_dict() == by_name.state_dict() == by_factory.state_dict()


def test_load_takes_callables_and_any_picklable_value():
    dated = shardfeed.load(
        range(6),
        batch_size=3,
        transform=lambda day: datetime.date(2000, 1, day + 1),
        collate=lambda days: {"days": set(days), "array": np.arange(3, dtype=">i2")},
    )
    assert [max(batch["days"]).day for batch in dated] == [3, 6]
    with pytest.raises(shardfeed.SampleError, match=r"sample 0 .*\['data'\].*lock"):
        next(iter(shardfeed.load(faulty.Faulty({0: "object"}), batch_size=None)))


def test_load_takes_arguments_that_json_cannot_hold():
    args = {"limit": float("inf"), "folder": Path("data")}
    loader = shardfeed.load(
        lambda limit, folder: [(limit, folder.name)], args=args, batch_size=None
    )
    assert list(loader) == [(float("inf"), "data")]


def test_a_private_loader_can_be_pickled_forked_and_closed():
    loader = shardfeed.load(plain.Numbers(), batch_size=10, shuffle=True, workers=1, output="numpy")
    list(loader)
    copy, results = pickle.loads(pickle.dumps(loader)), FORK.SimpleQueue()
    child = FORK.Process(target=lambda: results.put(indices(loader)))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert results.get() == indices(copy) == indices(loader)

    (worker,) = loader.workers
    loader.close()
    assert not psutil.pid_exists(worker.pid)
    with pytest.raises(shardfeed.Error, match="closed"):
        list(loader)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"source": "data.py:train"}, ValueError, "neither python:"),
        ({"source": "absent.csv"}, shardfeed.DatasetError, "there is no .*absent.csv"),
        ({"source": [1], "select": 3}, ValueError, "for files"),
        ({"source": 7}, shardfeed.DatasetError, "has no __getitem__"),
        ({"source": [1], "workers": 0}, ValueError, "workers"),
        ({"source": [1], "sample_timeout": "soon"}, ValueError, "sample_timeout"),
        ({"source": [1], "wokers": 1}, TypeError, "wokers"),
        ({"source": [1], "queue": "q"}, ValueError, "DataQueue"),
        ({"source": lambda: 1 / 0}, shardfeed.DatasetError, "ZeroDivisionError"),
    ],
)
def test_load_names_what_is_wrong(arguments, error, text):
    with pytest.raises(error, match=text):
        shardfeed.load(**arguments)
