"""`shardfeed serve`, for the length of a `with` block."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import shardfeed


@dataclass(frozen=True)
class Server:
    address: str
    admin: str
    pid: int

    def pids(self) -> list[int]:
        """The coordinator and every process under it."""
        return [self.pid, *(one.pid for one in psutil.Process(self.pid).children(recursive=True))]

    def get(self, path: str) -> str:
        """From the admin port."""
        with closing(http.client.HTTPConnection(self.admin, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}")
            return response.read().decode()

    def metric(self, name: str) -> float:
        pattern = rf"^shardfeed_{name}(?:{{.*}})? (\S+)"
        return float(re.findall(pattern, self.get("/metrics"), re.MULTILINE)[0])


def source_of(build: Callable[..., Any]) -> str:
    return f"python:{build.__module__}:{build.__qualname__}"


@contextmanager
def serving(build: Callable[..., Any], workers: int, **args: Any) -> Iterator[Server]:
    """Serves `build(**args)` on loopback TCP. Returns once every worker is ready."""
    with serving_source(source_of(build), workers, "--args", json.dumps(args)) as server:
        yield server


@contextmanager
def serving_source(source: str, workers: int, *flags: str) -> Iterator[Server]:
    """As `serving`, for any source."""
    command = [
        *(str(Path(sys.executable).with_name("shardfeed")), "serve", source),
        *("--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", "--workers", str(workers), *flags),
    ]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, stderr=log, text=True
        ) as server,
    ):
        try:
            assert server.stdout is not None
            line = server.stdout.readline()
            if not line.startswith("listening on "):
                log.seek(0)
                raise RuntimeError(f"the server did not start:\n{log.read()}")
            address, admin = line.split()[-1], server.stdout.readline().split()[-1]
            with shardfeed.connect(address) as loader:
                wait_until(lambda: len(loader.workers) == workers)
            yield Server(address, admin, server.pid)
        finally:
            server.terminate()


def wait_until(condition: Callable[[], bool], timeout: float = 60) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the server's workers were not ready after {timeout} s")
        time.sleep(0.0005)
