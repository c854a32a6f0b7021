"""The images of docker/ on a real engine, made without pulling or compiling anything."""

import compileall
import fcntl
import importlib.util
import json
import os
import re
import secrets
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import shardfeed
from harness import COMMAND, ROOT, SETS, wait_until

DOCKER = ROOT / "docker"
BINARY = ROOT / os.getenv("CARGO_TARGET_DIR", "target") / "debug" / "shardfeed"
CONFINED = ("--read-only", "--cap-drop", "ALL", "--security-opt", "no-new-privileges")


def output(*command, **options):
    command = [str(part) for part in command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def docker(*arguments):
    return output("docker", *arguments)


def works(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


def poll(condition, what, timeout=90):
    """`wait_until`, for conditions that cost a call to the engine."""
    return wait_until(lambda: condition() or time.sleep(0.1), what, timeout)


def unique_name():
    return f"shardfeed-test-{secrets.token_hex(6)}"


def at_once(function, items):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, items))


def base_archive():
    made = subprocess.run([ROOT / "tests" / "base-image"], capture_output=True, text=True)
    if made.returncode == 77:
        pytest.skip(made.stderr.strip())
    assert made.returncode == 0, made.stdout + made.stderr
    archive = ROOT / ".venv" / "base-image.tar"
    python = f"python3.{sys.version_info.minor}"
    if not works("tar", "-tf", archive, f"./usr/bin/{python}"):
        pytest.skip(f"the base image lacks {python}, which the packages in .venv are for")
    return archive


def install_binary(out):
    assert BINARY.exists(), "run `cargo build --workspace --bin shardfeed` first"
    (out / "usr/local/bin").mkdir(parents=True)
    (out / "etc/ssl/certs").mkdir(parents=True)
    shutil.copy(BINARY, out / "usr/local/bin")
    shutil.copy(ssl.get_default_verify_paths().cafile, out / "etc/ssl/certs/ca-certificates.crt")


def install_package(out):
    packages = out / f"usr/local/lib/python3.{sys.version_info.minor}/dist-packages"
    for name in ("shardfeed", "numpy", "tqdm", "cloudpickle"):
        folder = Path(importlib.util.find_spec(name).origin).parent
        for part in filter(Path.exists, [folder, folder.with_suffix(".libs")]):
            shutil.copytree(part, packages / part.name, ignore=shutil.ignore_patterns("tests"))
    compileall.compile_dir(packages, quiet=1)
    script = out / "usr/local/bin/shardfeed"
    script.parent.mkdir()
    script.write_text("#!/usr/bin/python3\n" + Path(COMMAND).read_text().split("\n", 1)[1])
    script.chmod(0o755)


RECIPES = {
    "binary": ("Dockerfile", install_binary),
    "python": ("python.Dockerfile", install_package),
}


def build(kind, base):
    """Builds a Dockerfile's last stage, with the development build for the `/out` of the others.

    They have to be cut off, because the legacy builder runs even stages that nothing uses.
    """
    name, install = RECIPES[kind]
    last = "FROM " + (DOCKER / name).read_text().rpartition("\nFROM ")[2]
    with tempfile.TemporaryDirectory() as folder:
        context = Path(folder)
        (context / "Dockerfile").write_text("ARG BASE_IMAGE\n" + last.replace("--from=build ", ""))
        install(context / "out")
        output("chmod", "-R", "a+rX", context)
        return docker(
            "build", "--quiet", "--force-rm", "--build-arg", f"BASE_IMAGE={base}", context
        )


def build_all(made):
    # BuildKit takes a name where the legacy builder also takes an id.
    base = unique_name()
    made["base"] = docker("import", base_archive(), base)
    at_once(lambda kind: made.update({kind: build(kind, base)}), RECIPES)


@contextmanager
def shared_images(folder):
    """The images' ids by kind. Of the processes that share `folder`, the first builds them and the
    last removes them."""
    if not works("docker", "info"):
        pytest.skip("no Docker engine answers here")
    record, made = folder / "images.json", {}
    with (folder / "images.users").open("w") as users, (folder / "images.lock").open("w") as lock:
        fcntl.flock(users, fcntl.LOCK_SH)
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not record.exists():
                build_all(made)
                record.write_text(json.dumps(made))
            made = json.loads(record.read_text())
            fcntl.flock(lock, fcntl.LOCK_UN)
            yield made
        finally:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if made and (not record.exists() or is_last(users)):
                record.unlink(missing_ok=True)
                docker("rmi", *reversed(made.values()))
            fcntl.flock(users, fcntl.LOCK_UN)


def is_last(users):
    try:
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Container:
    def __init__(self, id, token):
        self.id, self.token = id, token

    def inspect(self):
        return json.loads(docker("inspect", self.id))[0]

    @property
    def state(self):
        return self.inspect()["State"]

    @property
    def log(self):
        command = ["docker", "logs", self.id]
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
        ).stdout

    @property
    def address(self):
        (network,) = self.inspect()["NetworkSettings"]["Networks"].values()
        return f"{network['IPAddress']}:7461"

    def exec(self, *command):
        return docker("exec", self.id, *command)

    def wait_for(self, pattern, count=1):
        """The `count`th match in its log."""

        def found():
            running, log = self.state["Running"], self.log
            matches = re.findall(pattern, log)[count - 1 :]
            assert matches or running, f"it ended without {pattern!r}:\n{log}"
            return matches

        return poll(found, f"{pattern!r} from {self.id[:12]}")[0]

    def connect(self, **options):
        return shardfeed.connect(self.address, token=self.token, output="numpy", **options)

    def status(self):
        environment = {**os.environ, "SHARDFEED_TOKEN": self.token}
        return json.loads(output(COMMAND, "status", self.address, "--json", env=environment))

    def processes(self):
        """The state and parent of each pid. `docker top` leaves zombies out."""
        lines = self.exec("sh", "-c", "cat /proc/[0-9]*/stat 2>/dev/null; true")
        found = re.findall(r"^(\d+) \(.*\) (\S) (\d+) ", lines, re.MULTILINE)
        return {int(pid): (state, int(parent)) for pid, state, parent in found}


def write_token(folder):
    file = folder / "token"
    file.write_text(secrets.token_hex(16))
    file.chmod(0o644)
    return file


def remove(containers, networks):
    for container in containers:
        print(f"== {container.id[:12]}\n{container.log[-4000:]}")
    panicked = any("panicked" in container.log for container in containers)
    if containers:
        docker("rm", "--force", *(container.id for container in containers))
    if networks:
        docker("network", "rm", *networks)
    assert not panicked


class Engine:
    """Runs confined containers on a network of their own, with tests/sets at /sets."""

    def __init__(self, images, folder):
        self._images, self._token = images, write_token(folder)
        self._network = docker("network", "create", "--internal", unique_name())
        self._containers = []

    def run(self, kind, *arguments, options=()):
        mounts = ("-v", f"{SETS}:/sets:ro", "-v", f"{self._token}:/run/token:ro")
        options = ("--network", self._network, *CONFINED, *mounts, *options)
        id = docker("create", *options, self._images[kind], *arguments)
        self._containers.append(Container(id, self._token.read_text()))
        docker("start", id)
        return self._containers[-1]

    def serve(self, kind, *arguments, options=()):
        options = ("--env", "SHARDFEED_TOKEN_FILE=/run/token", *options)
        server = self.run(kind, "serve", *arguments, options=options)
        server.wait_for("listening on 0.0.0.0:7461")
        return server

    def close(self):
        remove(self._containers, [self._network])


class Project:
    """docker/compose.yaml under a name of its own, with `override` merged in."""

    def __init__(self, image, folder, override):
        tools = [("docker", "compose"), ("docker-compose",)]
        self._tool = next((tool for tool in tools if works(*tool, "version")), None)
        if not self._tool:
            pytest.skip("Docker Compose is not installed")
        self._name, self._token = unique_name(), write_token(folder)
        self._environment = {**os.environ, "IMAGE": image, "TOKEN_FILE": str(self._token)}
        self._override = folder / "override.yaml"
        self._override.write_text(json.dumps(override))
        self._ours = ("--quiet", "--filter", f"label=com.docker.compose.project={self._name}")

    def up(self, *services):
        files = ("-f", DOCKER / "compose.yaml", "-f", self._override)
        command = (*self._tool, "-p", self._name, *files, "up", "--detach", "--no-build")
        output(*command, *services, env=self._environment)

    def containers(self, service=None):
        only = ("--filter", f"label=com.docker.compose.service={service}") if service else ()
        ids = docker("ps", "--all", *self._ours, *only).split()
        return [Container(id, self._token.read_text()) for id in ids]

    def networks(self):
        return docker("network", "ls", *self._ours).split()

    def close(self):
        try:
            remove(self.containers(), self.networks())
        finally:
            if volumes := docker("volume", "ls", *self._ours).split():
                docker("volume", "rm", *volumes)
