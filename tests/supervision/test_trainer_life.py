"""What happens to embedded loaders when their trainer is interrupted, killed, or just ends."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from harness import (
    SETS,
    assert_swept,
    descendants,
    family,
    held_worker,
    python_command,
    wait_gone,
)

MAKERS = {
    "load": "lambda data, size: shardfeed.load(data, batch_size=size, workers=2, output='numpy')",
    "DataLoader": "lambda dataset, size: shardfeed.DataLoader(dataset, size, num_workers=2)",
}


@pytest.fixture(params=MAKERS)
def trainer(request, spawn, tmp_path):
    """Runs a script in a session of its own. It has `make(dataset, batch_size)` and `folder`."""

    def start(script, *arguments):
        head = f"""
            import os, pathlib, signal, sys, warnings
            import plain, processes, shardfeed, streams
            signal.signal(signal.SIGINT, signal.default_int_handler)
            warnings.filterwarnings("ignore", "This DataLoader will")
            make, folder = {MAKERS[request.param]}, pathlib.Path({str(tmp_path)!r})
        """
        command = python_command(textwrap.dedent(head) + textwrap.dedent(script), *arguments)
        env = {**os.environ, "PYTHONPATH": str(SETS), "PYTHONUNBUFFERED": "1"}
        return spawn(command, stderr=subprocess.PIPE, start_new_session=True, env=env)

    return start


def test_a_killed_trainer_takes_its_whole_tree_along(trainer, tmp_path):
    process = trainer("list(make(processes.Parent(folder, 0), 4))")
    worker, _ = held_worker(tmp_path), family(tmp_path)
    everything, since = descendants(process.pid), time.monotonic()
    process.kill()
    assert_swept(tmp_path, [worker], 5, since)
    wait_gone(everything)


def test_ctrl_c_interrupts_once_and_the_loader_still_works(trainer, tmp_path):
    process = trainer("""
        loader = make(plain.Gated(folder, 5, length=12), 4)
        batches = iter(loader)
        next(batches)
        try:
            print("fetching")
            next(batches)
        except KeyboardInterrupt:
            (folder / "open").touch()
        print([int(batch["index"][0]) for batch in [*batches, *loader]], loader.failures)
    """)
    held_worker(tmp_path)
    assert process.stdout.readline() == "fetching\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=60) == ("[4, 8, 0, 4, 8] []\n", "")


def test_a_trainer_that_handles_sigterm_to_its_whole_job_gets_its_batches(trainer, tmp_path):
    process = trainer("""
        signal.signal(signal.SIGTERM, lambda *_: print("told to stop"))
        loader = make(plain.Gated(folder, 0, length=12), 4)
        print([int(batch["index"][0]) for batch in loader], loader.state_dict()["version"])
    """)
    held_worker(tmp_path)
    for pid in [process.pid, *descendants(process.pid)]:
        os.kill(pid, signal.SIGTERM)
    held_worker(tmp_path)
    (tmp_path / "open").touch()
    stdout, stderr = process.communicate(timeout=60)
    assert (stdout, process.returncode) == ("told to stop\n[0, 4, 8] 1\n", 0)
    assert f"SIGTERM from pid {os.getpid()}" in stderr


def test_abandoned_loaders_leave_nothing_and_the_exit_is_clean(trainer, serve, tmp_path):
    server = serve("streams:Stream", length=None)
    process = trainer(
        """
        import psutil, time
        me = psutil.Process()
        def held():
            return len(me.children(recursive=True)), me.num_threads(), me.num_fds()
        def settle(condition):
            deadline = time.monotonic() + 60
            while not condition() and time.monotonic() < deadline:
                time.sleep(0.01)
            return condition()

        remote = lambda: shardfeed.connect(sys.argv[1], output="numpy")
        next(iter(make(plain.Numbers(), 4)))
        def is_ours(thread):
            try:
                return "shardfeed" in open(f"/proc/self/task/{thread}/comm").read()
            except OSError:  # It has just ended.
                return False
        assert settle(lambda: not any(map(is_ours, os.listdir("/proc/self/task"))))
        before = held()
        for _ in range(200):
            next(iter(make(plain.Numbers(), 4)))
            next(iter(remote()))
        assert settle(lambda: held() == before), (held(), before)

        EMBEDDED, REMOTE = iter(make(streams.Stream(length=None), 4)), iter(remote())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            next(EMBEDDED), next(REMOTE)
        print(*[child.pid for child in me.children(recursive=True)])
        while not (folder / "gone").exists():
            time.sleep(0.01)
        """,
        server.address,
    )
    pids = process.stdout.readline().split()
    assert pids, process.stderr.read()
    server.stop(signal.SIGKILL)
    (tmp_path / "gone").touch()
    assert process.communicate(timeout=20) == ("", "")
    assert process.returncode == 0
    wait_gone(map(int, pids))


def test_kept_labels_need_no_descriptors_and_pin_no_images(trainer):
    process = trainer("""
        import numpy, psutil, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        class Images:
            image = numpy.zeros(1 << 16, numpy.uint8)
            def __len__(self): return 50_000
            def __getitem__(self, index): return self.image, index
        loader = make(Images(), 1)
        before = psutil.Process().memory_info().rss
        labels = [label for _, label in loader]
        assert [int(label[0]) for label in labels] == list(range(50_000))
        print((psutil.Process().memory_info().rss - before) >> 20)
    """)
    stdout, stderr = process.communicate(timeout=360)
    # The images come to 3,125 MiB.
    assert (stderr, int(stdout) < 300) == ("", True)


def test_spawned_workers_end_with_their_trainer_and_not_after_the_grace_time(spawn, tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import multiprocessing, os, signal, shardfeed, torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 1000
            def __getitem__(self, index): return index**2

        def train():
            batches = iter(shardfeed.DataLoader(Squares(), 2, num_workers=4, pin_memory=True))
            assert next(batches).tolist() == [0, 1]
            print(os.getpid(), *[worker.pid for worker in batches.workers], flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            multiprocessing.Process(target=train).start()
        """)
    )
    process = spawn([sys.executable, tmp_path / "train.py"])
    own, *workers = map(int, process.stdout.readline().split())
    assert len(workers) == 4
    wait_gone([own])
    wait_gone(workers, timeout=4)


def test_an_interrupt_that_comes_with_a_batch_loses_nothing(trainer):
    process = trainer("""
        import linecache, time
        class Interrupting(streams.Changing):
            def item(self, index):
                time.sleep(0.02)
                if index % 5 == 4:
                    os.kill(trainer, signal.SIGUSR1)
                return super().item(index)

        def interrupt(_, frame):
            # Only while it waits: nothing can shield a sampler, or the user's own loop.
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if "current.poll(" in line or ".offer(" in line:
                interrupts.append(1)
                raise KeyboardInterrupt

        trainer, interrupts, got = os.getpid(), [], []
        signal.signal(signal.SIGUSR1, interrupt)
        warnings.simplefilter("ignore")
        batches = iter(make(Interrupting(40), 1))
        while True:
            try:
                got += next(batches)["index"].tolist()
            except KeyboardInterrupt:
                continue
            except StopIteration:
                break
        print(sorted(set(got)) == [*range(40)], len(got) % 40, bool(interrupts))
    """)
    assert process.communicate(timeout=120) == ("True 0 True\n", "")


STORM = """
import signal, sys, plain, shardfeed

def interrupt(_, frame):
    if frame.f_code.co_name == "__next__":
        raise KeyboardInterrupt

loader = {}
batches, interrupts = iter(loader), 0
got = next(batches)["index"].tolist()
signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
while True:
    try:
        for batch in batches:
            got += batch["index"].tolist()
        break
    except KeyboardInterrupt:
        interrupts += 1
signal.setitimer(signal.ITIMER_REAL, 0)
print(got == [*range(loader.samples)], interrupts > 0)
"""


@pytest.mark.parametrize(
    "call",
    [
        "load(plain.Numbers(2000), workers=1",
        "load(plain.Numbers(2000), workers=1, progress=True",
        "connect(sys.argv[1]",
        "connect(sys.argv[1], queue='q'",
    ],
)
def test_a_loader_loses_nothing_wherever_in_next_an_interrupt_falls(serve, spawn, call):
    server = serve("plain:Numbers", "--workers", 1, length=2000)
    script = STORM.format(f"shardfeed.{call}, output='numpy')")
    process = spawn(
        python_command(script, server.address),
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": str(SETS)},
    )
    output, errors = process.communicate(timeout=120)
    assert output == "True True\n", errors
