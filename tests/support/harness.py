"""Real servers and processes for the tests, and ways to wait for them."""

import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import shardfeed

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SETS = ROOT / "tests" / "sets"
COMMAND = str(Path(sys.executable).with_name("shardfeed"))


def source(name):
    """`"plain:Numbers"` is `Numbers` in tests/sets/plain.py."""
    module, attribute = name.split(":")
    return f"python:{SETS / module}.py:{attribute}"


def wait_until(condition, what="the condition", timeout=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what} after {timeout} s"
        time.sleep(0.005)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_gone(pids, timeout=30):
    pids = list(pids)
    wait_until(lambda: not any(map(alive, pids)), f"the end of {pids}", timeout)


def descendants(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def cli(*arguments, **options):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def python_command(script, *arguments):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def example_env():
    """The examples' scripts look for `python` and `torchrun` on the path."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1"}


def run_example(script, *arguments):
    """Returns what it prints."""
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=example_env())


def digest(value):
    """Equal for batches of equal structure, types and bytes."""
    if isinstance(value, Mapping):
        parts = [(key, digest(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = [digest(item) for item in value]
    elif hasattr(value, "shape"):
        array = np.asarray(value)
        parts = [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    else:
        parts = value
    return hashlib.sha256(repr((type(value).__name__, parts)).encode()).hexdigest()[:16]


def digests(batches):
    return [digest(batch) for batch in batches]


def indices(batches):
    """The dataset indices in each batch of the test datasets."""
    return [batch["index"].tolist() for batch in batches]


def flat(lists):
    return [item for items in lists for item in items]


@contextmanager
def reserved_port():
    """A port that refuses connections until a server binds it by number. No other is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Server:
    """`shardfeed serve`, on a port that it keeps over restarts."""

    def __init__(self, arguments, log, env=None, prefix=(), listen="127.0.0.1:0"):
        self.arguments = [str(argument) for argument in arguments]
        self.address = listen
        self._log = log
        self._env = {**os.environ, **(env or {})}
        self._prefix = list(prefix)
        self.process = None

    def start(self, wait=True):
        listen = ["--listen", self.address] if self.address else []
        command = [*self._prefix, COMMAND, "serve", *listen, *self.arguments]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, env=self._env, text=True
            )
        if wait:
            line = self.process.stdout.readline()
            assert line.startswith("listening on "), self.log
            self.address = line.removeprefix("listening on ").strip()
        return self

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return self._log.read_text()

    @property
    def template(self):
        return int(re.findall(r"in template (\d+)", self.log)[-1])

    @property
    def keeper(self):
        return int(re.findall(r"under keeper (\d+)", self.log)[-1])

    def connect(self, dataset=None, **options):
        return shardfeed.connect(self.address, dataset, **{"output": "numpy", **options})

    def wait_logged(self, text, times=1):
        """A thread of its own writes the log, so a line may come after its cause has been seen."""
        wait_until(lambda: self.log.count(text) >= times, f"{text!r} in the log")

    def status(self):
        return json.loads(cli("status", self.address, "--json", check=True).stdout)

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status, once none of its processes is left."""
        processes = []
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = descendants(self.pid)
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
        status = self.process.wait(60)
        self.process.stdout.close()
        wait_gone(processes)
        return status


def held_worker(folder):
    """The pid of the worker that a `Gated` dataset is holding. The next call waits for another."""
    marker = folder / "held"
    wait_until(marker.exists, "a worker to reach the gate")
    pid = int(marker.read_text())
    marker.unlink()
    return pid


def in_mount_namespace(script):
    """A command prefix that first runs `script` with mounts of its own. Skips where it cannot."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    return prefix


def read_until(error, loader):
    """The indices that arrive before the expected error, and that error."""
    got = []
    with pytest.raises(error) as raised:
        for batch in loader:
            got += batch["index"].tolist()
    return got, raised.value


FAMILY = ("child", "daemon", "stubborn")


def family(folder):
    """The pids of the processes that sets/family.py has started."""
    wait_until(lambda: all((folder / name).exists() for name in FAMILY), "the family")
    return {name: int((folder / name).read_text().split()[0]) for name in FAMILY}


def assert_swept(folder, others, grace, since):
    """All get SIGTERM at once, and the one that disregards it lives out the grace time."""
    pids = family(folder)
    wait_gone([pids["child"], pids["daemon"], *others], timeout=grace - 1)
    wait_until(lambda: all("TERM" in (folder / name).read_text() for name in FAMILY))
    wait_gone([pids["stubborn"]])
    assert time.monotonic() - since >= grace
