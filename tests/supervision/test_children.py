"""Workers begin and end as the children of `multiprocessing` do."""

import atexit
import logging
import logging.handlers
import multiprocessing
import os
import queue
import random
import subprocess
import sys
import tempfile
import threading
import time

import exits
import h5py
import pytest
import shardfeed
import torch
from harness import alive, python_command, source, wait_until
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Calls:
    def __init__(self, load, length=8):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        return self.load(key)


def read_all(dataset):
    list(shardfeed.DataLoader(dataset, 4, num_workers=2))


def read_one(dataset):
    next(iter(shardfeed.DataLoader(dataset, 4, num_workers=2)))


def load_all(dataset):
    with shardfeed.load(dataset, batch_size=4, workers=2) as loader:
        list(loader)


def filter_all(dataset):
    shardfeed.load(dataset, filter=bool, workers=2).close()


@pytest.mark.parametrize("read", [read_all, read_one, load_all, filter_all])
def test_no_log_record_is_lost_and_the_trainers_logging_goes_on(read):
    records, loaded = multiprocessing.Queue(), multiprocessing.Value("i", 0)
    log = logging.Logger("test")
    log.addHandler(logging.handlers.QueueHandler(records))
    log.warning("before")
    seen = []

    def listen():
        # Slowly, so that the pipe is full when the workers are to end.
        while (text := records.get(timeout=60).getMessage()) != "after":
            seen.append(text)
            time.sleep(0.001)
        seen.append(text)

    def load(key):
        log.warning("sample")
        with loaded.get_lock():
            loaded.value += 1
        return 1

    listener = threading.Thread(target=listen)
    listener.start()
    read(Calls(load, 400))
    log.warning("after")
    listener.join()
    assert seen == ["before", *["sample"] * loaded.value, "after"]
    assert loaded.value >= 4
    with pytest.raises(queue.Empty):
        records.get_nowait()


@pytest.mark.parametrize("read", [read_all, read_one])
def test_no_process_holds_a_files_lock_after_a_pass(read, tmp_path):
    for number in range(5):
        with h5py.File(path := tmp_path / f"{number}.h5", "w") as file:
            file["x"] = list(range(16))
        with h5py.File(path) as file:
            read(file["x"])
        h5py.File(path, "a").close()


def who(_):
    own, parent = multiprocessing.current_process(), multiprocessing.parent_process()
    record = logging.makeLogRecord({})
    with open("/proc/self/comm") as name:
        facts = own.daemon, own.pid == os.getpid(), record.processName == own.name, name.read()
    is_main = threading.main_thread().native_id in (os.getpid(), parent.pid)
    return own.name, parent.name, parent.pid, parent.is_alive(), sys.stdin.read(), is_main, facts


@pytest.mark.parametrize("context", [None, "fork"])
def test_workers_are_named_as_those_of_torch(context):
    def workers(kind):
        first = multiprocessing.Process()._identity[-1] + 1
        options = {"worker_init_fn": abs, "multiprocessing_context": context}
        found = list(kind(Calls(who, 2), None, num_workers=2, collate_fn=tuple, **options))
        names = [name.rpartition("-") for name, *_ in found]
        return [(kind, int(number) - first) for kind, _, number in names], [it[1:] for it in found]

    assert workers(shardfeed.DataLoader) == workers(data.DataLoader)


def test_a_served_worker_knows_that_it_is_a_child():
    with shardfeed.load(Calls(who, 1), batch_size=None, workers=1) as loader:
        [(name, _, parent_pid, *_)] = loader
    assert (name, parent_pid) == ("Process-1", os.getpid())


def test_a_daemon_worker_may_still_start_processes():
    def load(_):
        child = multiprocessing.get_context("fork").Process(target=sys.exit, args=(7,))
        child.start()
        child.join()
        return child.exitcode

    assert list(shardfeed.DataLoader(Calls(load, 1), None, num_workers=1)) == [7]


def test_a_worker_runs_its_own_exit_steps_and_not_the_trainers(tmp_path):
    dataset = exits.Leaving(tmp_path)
    try:
        pids = {
            int(pid) for pid in shardfeed.DataLoader(dataset, num_workers=2, worker_init_fn=abs)
        }
    finally:
        atexit.unregister(exits.note)
    steps = exits.noted(tmp_path)
    assert {step: {*by} for step, by in steps.items()} == {
        "worker-atexit": pids,
        "worker-finalizer": pids,
    }
    assert {*map(str, tmp_path.iterdir())} == {dataset.scratch.name, str(tmp_path / "steps")}
    assert not any(map(alive, pids))


def test_a_worker_waits_for_its_threads(tmp_path):
    def load(key):
        threading.Timer(0.3, exits.note, (tmp_path, "thread")).start()
        return os.getpid()

    pids = list(shardfeed.DataLoader(Calls(load, 1), None, num_workers=1))
    assert exits.noted(tmp_path) == {"thread": pids}


def test_a_loader_on_an_executors_thread_ends_quietly(background, capfd):
    assert background(read_all, range(8)).result() is None
    assert capfd.readouterr().err == ""


def test_exit_steps_that_hang_are_cut_short():
    def load(key):
        atexit.register(time.sleep, 1000)
        return os.getpid()

    [pid] = shardfeed.DataLoader(Calls(load, 1), None, num_workers=1)
    assert not alive(pid)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("way", ["factory", "name", "server"])
def test_whoever_has_built_the_dataset_runs_its_exit_steps(way, start, serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exits")
    if way == "server":
        server = serve("exits:Leaving", "--start", start, "--workers", 1, folder=folder)
        loader = server.connect()
    else:
        given = exits.Leaving if way == "factory" else source("exits:Leaving")
        loader = shardfeed.load(given, args={"folder": str(folder)}, workers=1, start=start)
    with loader:
        [worker] = {int(pid[0]) for pid in loader}
    if way == "server":
        assert server.stop() == 0
    steps = exits.noted(folder)
    assert steps["worker-atexit"] == steps["worker-finalizer"] == [worker]
    [maker] = steps["maker-atexit"]
    assert steps["maker-finalizer"] == [maker]
    assert (maker == worker) == (start == "spawn")
    assert [path.name for path in folder.iterdir()] == ["steps"]


@pytest.mark.parametrize("ending", ["pass", "loader"])
def test_a_lanes_generator_is_closed(ending, tmp_path):
    with shardfeed.load(exits.LeavingStream(tmp_path), workers=1, lanes=1) as loader:
        pid = int(next(batches := iter(loader)))
        if ending == "pass":
            del batches
            wait_until(lambda: not alive(pid))
    assert exits.noted(tmp_path) == {"finally": [pid]}


def test_a_template_that_fails_to_build_cleans_up(tmp_path):
    def build():
        build.kept = tempfile.TemporaryDirectory(dir=tmp_path)
        raise ValueError("no data")

    with pytest.raises(shardfeed.DatasetError, match="no data"):
        shardfeed.load(build, workers=1)
    assert list(tmp_path.iterdir()) == []


def test_the_initial_seed_can_be_collated_and_the_draws_are_as_before():
    dataset = Calls(lambda _: (torch.initial_seed(), torch.rand(()), random.random()), 64)
    with shardfeed.load(dataset, workers=1) as loader:
        for batches in (loader, shardfeed.DataLoader(dataset, num_workers=1)):
            seeds, draws, _ = map(torch.cat, zip(*batches, strict=True))
            assert seeds.dtype == torch.int64 and len({*seeds.tolist()}) == 64
            for seed, draw in zip(seeds.tolist(), draws, strict=True):
                assert draw == torch.rand((), generator=torch.Generator().manual_seed(seed + 2**63))


def test_spawned_workers_reach_a_manager_and_need_no_memfd_create():
    script = """
        import multiprocessing, os, sys
        vars(os).pop("memfd_create", None)
        import numpy, shardfeed

        class Shared:
            def __init__(self, table): self.table, self.array = table, numpy.arange(9)
            def __len__(self): return 2
            def __getitem__(self, key): return self.table[key], sys.argv[-1]

        with multiprocessing.Manager() as manager:
            for context in ("spawn", "fork"):
                dataset = Shared(manager.list([5, 6]))
                options = {"num_workers": 1, "multiprocessing_context": context}
                print(*shardfeed.DataLoader(dataset, None, **options))
    """
    done = subprocess.run(python_command(script, "word"), capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[5, 'word'] [6, 'word']\n" * 2, "")
