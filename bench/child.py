"""Calls in a process of their own, so that no measurement leaves threads or memory to the next."""

import fcntl
import multiprocessing
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def forked(call: Callable[[], T]) -> T:
    """Saves an import of torch. The parent only imports and waits, so it is safe to fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(call).result()


def launched(call: Callable[[], T], environment: Mapping[str, str], confined: bool) -> T:
    """In a new interpreter with an empty home, and no proxy, cluster or token of the user's."""
    prefix = confinement() if confined else []
    if prefix is None:
        raise RuntimeError("no network namespace can be made here")
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    with tempfile.TemporaryDirectory() as home:
        message = Path(home, "message")
        message.write_bytes(pickle.dumps((call, confined)))
        child = subprocess.run(
            [*prefix, sys.executable, "-m", __name__, message],
            cwd=Path(__file__).parent.parent,
            env={**kept, "HOME": home, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if child.returncode:
            raise RuntimeError(f"a child ended with status {child.returncode}:\n{child.stdout}")
        result: T = pickle.loads(message.read_bytes())
        return result


@cache
def confinement() -> list[str] | None:
    """What to put before a command to give it a network namespace, if that is possible here."""
    for prefix in ["unshare", "--net"], ["unshare", "--map-root-user", "--net"]:
        if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def require_confinement() -> None:
    """Comes before any import of Ray or TensorFlow, which by default probe cloud addresses."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("this peer may run only in a network namespace with loopback alone")


def _answer(message: Path) -> None:
    call, confined = pickle.loads(message.read_bytes())
    if confined:
        require_confinement()
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    message.write_bytes(pickle.dumps(call()))
    # As a forked child does. The threads of torchdata would abort an orderly exit.
    os._exit(0)


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
