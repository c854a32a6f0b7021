"""Disturbs the owner of a pool at many instants of the pool's start and end.

Run as `instants.py OWNER HARM COUNT FOLDER`. It prints what went wrong, and ends what was left.
Each owner is a fork of this process, which has done the slow imports.
"""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import plain
import psutil
import shardfeed
from shardfeed import _command

PR_SET_CHILD_SUBREAPER = 36
SOURCE = f"python:{plain.__file__}:ten"
PATIENCE = 30


def load_a_name(socket: Path) -> None:
    with shardfeed.load(SOURCE, workers=2, output="numpy") as loader:
        assert len(list(loader)) == 10


def load_an_object(socket: Path) -> None:
    with shardfeed.load(plain.ten, workers=2, output="numpy") as loader:
        assert len(list(loader)) == 10


def short_epochs(socket: Path) -> None:
    loader = shardfeed.DataLoader(range(4), num_workers=2)
    for _ in range(3):
        assert len(list(loader)) == 4


def serve(socket: Path) -> None:
    def read_and_stop() -> None:
        while not socket.exists():
            time.sleep(0.001)
        with shardfeed.connect(f"unix:{socket}", output="numpy") as loader:
            assert len(list(loader)) == 10
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=read_and_stop, daemon=True).start()
    sys.argv[1:] = ["serve", SOURCE, "--workers", "2", "--listen", f"unix:{socket}"]
    try:
        _command.main()
    except SystemExit as end:
        assert end.code == 0


def send(processes: list[psutil.Process], how: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)


def kill(owner: psutil.Process) -> None:
    owner.kill()


def running_pools(owner: psutil.Process) -> list[psutil.Process]:
    found = []
    for child in owner.children():
        with suppress(psutil.NoSuchProcess):
            if child.name() == "shardfeed-keep":
                found += [child, *child.children(recursive=True)]
    return found


def stop_pool_then_kill(owner: psutil.Process) -> None:
    send(running_pools(owner), signal.SIGSTOP)
    owner.kill()


def kill_then_stop_pool(owner: psutil.Process) -> None:
    pools = running_pools(owner)
    owner.kill()
    send(pools, signal.SIGSTOP)


def kill_then_stop_exiting_keeper(owner: psutil.Process) -> None:
    children = owner.children()
    keepers = [process for process in running_pools(owner) if process in children]
    owner.kill()
    # A keeper closes its signalfd when its work is done.
    while any(has_signalfd(keeper.pid) for keeper in keepers):
        pass
    send(keepers, signal.SIGSTOP)


def has_signalfd(pid: int) -> bool:
    with suppress(OSError):
        return any("signalfd" in os.readlink(one) for one in Path(f"/proc/{pid}/fd").iterdir())
    return False


def stop_keeper(owner: psutil.Process) -> None:
    send(owner.children(), signal.SIGSTOP)


def kill_keeper(owner: psutil.Process) -> None:
    send(owner.children(), signal.SIGKILL)


def start(work: Callable[[Path], None], socket: Path) -> psutil.Process:
    if pid := os.fork():
        return psutil.Process(pid)
    os.dup2(2, 1)
    try:
        work(socket)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def aftermath(owner: psutil.Process, socket: Path) -> Iterator[str]:
    """Reaps the owner and its orphans, and yields what is wrong."""
    deadline = time.monotonic() + PATIENCE
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == owner.pid and status not in (0, signal.SIGKILL):
                yield f"the owner ended with wait status {status}"
            time.sleep(0 if pid else 0.001)
    if left := psutil.Process().children(recursive=True):
        yield f"{'hanging' if owner in left else 'left'}: {left}"
        send(left, signal.SIGKILL)
    if socket.exists():
        yield "the socket file is left"


def faults(
    work: Callable[[Path], None], harm: Callable[[psutil.Process], None], count: int, socket: Path
) -> Iterator[str]:
    # The first life warms the caches, and the second is measured.
    for _ in range(2):
        began = time.monotonic()
        yield from aftermath(start(work, socket), socket)
        life = time.monotonic() - began
    for number in range(count):
        # Closer together at the start, where most happens.
        instant = life * ((number + 1) / count) ** 1.5
        owner = start(work, socket)
        time.sleep(instant)
        harm(owner)
        for fault in aftermath(owner, socket):
            yield f"after {instant * 1000:.1f} of {life * 1000:.1f} ms, {fault}"


if __name__ == "__main__":
    work, harm, count, folder = sys.argv[1:]
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    warnings.simplefilter("ignore")
    if work == "short_epochs":
        shardfeed.DataLoader(range(4))
    found = faults(globals()[work], globals()[harm], int(count), Path(folder, "socket"))
    first = next(found, None)
    print(first or f"nothing was left at {count} instants")
    send(psutil.Process().children(recursive=True), signal.SIGKILL)
