"""shardfeed, installed into a clean environment in the two ways that a user would install it."""

import fcntl
import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import tomllib
from harness import ROOT, descendants, wait_gone

# Each test compiles the workspace's crates, and may have to wait for the other to do so.
pytestmark = pytest.mark.timeout(1200)

TARGET = ROOT / os.getenv("CARGO_TARGET_DIR", "target")

DATASET = """
import os, pathlib, time
import numpy as np

class Squares:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 57 and not os.path.exists("held"):
            pathlib.Path("draft").write_text(str(os.getpid()))
            os.rename("draft", "held")
            time.sleep(600)
        return np.full(3, index**2, np.float32), index
"""

TRAINER = """
import importlib.util, json, os, pathlib, signal, sys, threading, time
import shardfeed

def kill_the_held_worker():
    while not os.path.exists("held"):
        time.sleep(0.005)
    os.kill(int(pathlib.Path("held").read_text()), signal.SIGKILL)

threading.Thread(target=kill_the_held_worker, daemon=True).start()
with shardfeed.connect(sys.argv[1], batch_size=8, shuffle=True) as loader:
    batches = list(loader)
    print(json.dumps({
        "package": shardfeed.__file__,
        "has torch": importlib.util.find_spec("torch") is not None,
        "types": list({type(field).__module__ for batch in batches for field in batch}),
        "samples": sorted((int(i), x.tolist()) for batch in batches for x, i in zip(*batch)),
        "deaths": [(death.signal_name, death.sample) for death in loader.failures],
    }))
"""


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    return tmp_path / "venv"


@contextmanager
def lean_build(folder, mark):
    """Gives arguments for maturin that reuse the checkout's compiled dependencies, and no more.

    Cargo tells a crate's builds apart by their settings, not by their folder, and judges freshness
    by file times. A build of pip's clone would therefore pass for a build of the checkout, and hide
    uncommitted edits from the next one. So our crates get a harmless setting of their own, `mark`.

    Other tests have loaded the copy of the extension in python/shardfeed. Only `maturin develop`
    and editable installs write there.
    """
    members = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["members"]
    settings = [f"profile.dev.package.shardfeed-{name}.codegen-units = {mark}" for name in members]
    (folder / "cargo.toml").write_text("\n".join(settings))

    loaded = extension_identity()
    TARGET.mkdir(exist_ok=True)
    with (TARGET / "test-install.lock").open("w") as lock:
        # All builds leave the library at one path, and maturin packs it after cargo's lock is gone.
        fcntl.flock(lock, fcntl.LOCK_EX)
        config = ["--config", str(folder / "cargo.toml")]
        yield ["--profile", "dev", "--locked", "--features", "as-tested", *config]
    assert extension_identity() == loaded


def extension_identity():
    (extension,) = (ROOT / "python" / "shardfeed").glob("_native.*.so")
    return extension.stat().st_ino, extension.stat().st_mtime_ns


def install(venv, requirement, **variables):
    command = [venv / "bin" / "pip", "install", "--quiet", "--no-compile", requirement]
    subprocess.run(command, env={**os.environ, **variables}, cwd=venv, check=True)


def check_that_it_serves_and_survives_a_kill(venv, spawn):
    folder = venv.parent
    (folder / "squares.py").write_text(DATASET)
    (folder / "trainer.py").write_text(TRAINER)
    # Nothing of the checkout or of its environment can be found from here.
    clean = {"cwd": folder, "env": {"PATH": str(venv / "bin")}}

    serve = ["shardfeed", "serve", "python:./squares.py:Squares", "--listen", "127.0.0.1:0"]
    server = spawn([*serve, "--workers", "2"], **clean)
    line = server.stdout.readline()
    assert line.startswith("listening on ")
    trainer = ["python", "trainer.py", line.split()[-1]]
    seen = json.loads(subprocess.check_output(trainer, timeout=120, **clean))

    assert Path(seen.pop("package")).is_relative_to(venv)
    assert seen == {
        "has torch": False,
        "types": ["numpy"],
        "samples": [[index, [index**2] * 3] for index in range(100)],
        "deaths": [["SIGKILL", 57]],
    }

    processes = descendants(server.pid)
    server.terminate()
    assert server.wait(60) == 0
    wait_gone(processes)


def test_a_wheel_serves_and_reads_without_torch(venv, spawn, tmp_path):
    maturin = Path(sys.executable).with_name("maturin")
    with lean_build(tmp_path, mark=62) as arguments:
        command = [maturin, "build", *arguments, "--interpreter", sys.executable, "--out", tmp_path]
        subprocess.run([*command, "--target-dir", TARGET], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    install(venv, wheel)
    check_that_it_serves_and_survives_a_kill(venv, spawn)


def test_an_install_from_git_serves_and_reads_without_torch(venv, spawn, tmp_path):
    """This installs the last commit, without the edits since."""
    with lean_build(tmp_path, mark=61) as arguments:
        variables = {"CARGO_TARGET_DIR": str(TARGET), "MATURIN_PEP517_ARGS": shlex.join(arguments)}
        install(venv, f"git+{ROOT.as_uri()}", **variables)
    check_that_it_serves_and_survives_a_kill(venv, spawn)
