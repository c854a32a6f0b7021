import itertools
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import Server, reserved_port, source, wait_until
from models import HUB

for name in [*os.environ]:
    if name.startswith("SHARDFEED_") or name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]
# These libraries would otherwise call home when they are imported.
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["HF_HUB_CACHE"] = str(HUB)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache."""
    os.environ["SHARDFEED_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache_dir(tmp_path_factory, monkeypatch):
    """An empty cache, which this test's loaders and commands use."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SHARDFEED_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def start_server(tmp_path):
    """Starts `shardfeed serve` with these arguments. It must leave no process behind."""
    servers, numbers, ports = [], itertools.count(), ExitStack()

    def start(*arguments, wait=True, **options):
        # It stays reserved while the server is down, so no other test takes it before a restart.
        options.setdefault("listen", f"127.0.0.1:{ports.enter_context(reserved_port())}")
        servers.append(Server(arguments, tmp_path / f"server-{next(numbers)}.log", **options))
        return servers[-1].start(wait)

    yield start
    for server in servers:
        server.stop()
        print(server.log[-6000:])
    ports.close()
    assert not any("panicked" in server.log for server in servers)


@pytest.fixture
def serve(start_server):
    """Serves a dataset of tests/sets, with two workers by default. Keywords go to its factory."""

    def start(name, *flags, **args):
        workers = () if "--workers" in flags else ("--workers", 2)
        keywords = ("--args", json.dumps(args, default=str)) if args else ()
        return start_server(source(name), *workers, *keywords, *flags)

    return start


@pytest.fixture
def spawn():
    """Starts a process that is killed when the test ends."""
    processes = []

    def start(command, **options):
        options = {"stdout": subprocess.PIPE, "text": True, **options}
        processes.append(subprocess.Popen(command, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def background():
    """Runs a function on another thread, and returns its future."""
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def cgroup():
    """Makes a cgroup of a version 1 controller, below our own. Skips where it cannot."""
    made = []

    def make(controller):
        entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().split()]
        own = next((path for _, name, path in entries if name == controller), "/absent")
        folder = Path(f"/sys/fs/cgroup/{controller}{own}/shardfeed-test-{os.getpid()}")
        try:
            folder.mkdir()
        except OSError as error:
            pytest.skip(f"cannot make a {controller} cgroup of version 1 here: {error}")
        made.append(folder)
        return folder

    yield make
    for folder in made:
        wait_until(lambda folder=folder: not (folder / "tasks").read_text(), "an empty cgroup")
        folder.rmdir()
