import os
import secrets
from contextlib import suppress

import psutil
import pytest
from harness import SETS, python_command


@pytest.fixture
def own_processes(monkeypatch):
    """Kills what the test has started and left, orphans too."""
    token = secrets.token_hex(8)
    monkeypatch.setenv("TEST_TOKEN", token)
    yield
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("TEST_TOKEN") == token:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture
def script(spawn, own_processes):
    """Starts a Python script that can import the tests' datasets and harness."""

    def start(text, *arguments, **options):
        folders = [SETS, SETS.with_name("support"), os.getenv("PYTHONPATH")]
        path = os.pathsep.join(map(str, filter(None, folders)))
        env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        return spawn(python_command(text, *arguments), env=env, **options)

    return start
