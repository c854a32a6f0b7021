"""A real one-node Kubernetes, from the outside: what it needs, its start, commands, and its end."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import node_init
import psutil
import pytest
from certificates import Authority
from containers import base_archive, build, docker, output, poll, unique_name, works
from harness import ROOT
from stock import program, run

TOOLS = ROOT / ".venv" / "cluster"
PACKAGES = "cni-plugins==1.3.0", "coredns==1.8.4", "kubernetes-client==1.34.3"
NAMESPACES = "--net", "--mount", "--pid", "--cgroup", "--ipc", "--uts"
PATH = f"{TOOLS}/bin:{ROOT}/.venv/tools/bin:{os.environ['PATH']}:/usr/sbin:/sbin"


def skip_unless_possible(folder):
    def need(condition, what):
        if not condition:
            pytest.skip(f"a Kubernetes node needs {what}")

    need(os.getuid() == 0, "root")
    need(works("unshare", *NAMESPACES, "--fork", "true"), "the right to make namespaces")
    memory = "/sys/fs/cgroup/memory"
    need(memory in node_init.cgroup_mounts() and os.access(memory, os.W_OK), "writable cgroups v1")
    for name in "containerd", "ctr", "runc", "ip", "openssl", "setpriv":
        need(shutil.which(name, path=PATH), name)
    need(works("docker", "info"), "a Docker engine, to build its images")
    for hidden in node_init.HIDDEN:
        for path in ROOT, folder:
            need(not path.is_relative_to(hidden), f"{hidden} for itself, but {path} is there")
    for name in "etcd", "helm", "kubelet":
        program(name)

    installed = (any(TOOLS.glob(f"conda-meta/{p.replace('==', '-')}-*")) for p in PACKAGES)
    if not all(installed):
        need(shutil.which("micromamba"), f"micromamba, to install {', '.join(PACKAGES)}")
        channel = "--override-channels", "--channel=conda-forge"
        output("micromamba", "create", "--quiet", "--yes", f"--prefix={TOOLS}", *channel, *PACKAGES)


def save_images(folder):
    """Returns the name of the Python image. It is only in the archive, with the sandbox's image."""
    sandbox, image = (f"{unique_name()}:1" for _ in range(2))
    with ExitStack() as stack:
        pause = "--change", 'CMD ["/bin/sleep", "infinity"]'
        docker("import", *pause, base_archive(), sandbox)
        stack.callback(docker, "rmi", sandbox)
        docker("tag", build("python", sandbox), image)
        stack.callback(docker, "rmi", image)
        docker("save", "--output", folder / "images.tar", sandbox, image)
    (folder / "sandbox-image").write_text(sandbox)
    return image


@contextmanager
def child_cgroups():
    """One below our own in each hierarchy, so that our limits hold for the node as well."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().split()]
    own = {name: path for _, names, path in entries for name in names.split(",")}
    name, made = unique_name(), []
    try:
        for point, options in node_init.cgroup_mounts().items():
            parent = Path(point + next(own[one] for one in options.split(",") if one in own))
            (parent / name).mkdir()
            made.append(parent / name)
            for setting in "cpuset.cpus", "cpuset.mems":
                if (parent / setting).exists():
                    (parent / name / setting).write_text((parent / setting).read_text())
        yield made
    finally:
        for top in made:
            for group in (Path(path) for path, _, _ in os.walk(top, topdown=False)):
                poll(lambda group=group: not (group / "tasks").read_text(), f"{group} to empty")
                group.rmdir()


class Node:
    """Its commands run in its network, where they can reach nothing else."""

    def __init__(self, image, pid, environment):
        self.image, self._environment = image, environment
        self._prefix = "nsenter", f"--target={pid}", "--net"

    def run(self, *command, **options):
        return run(*self._prefix, *command, env=self._environment, timeout=400, **options)


@contextmanager
def started_node(folder):
    """Skips where it cannot run. It leaves nothing behind but the logs in `folder`."""
    skip_unless_possible(folder)
    # pytest cleans up after an interrupt, but not after SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    image = save_images(folder)
    Authority(folder).issue("api")
    environment = {"PATH": PATH, "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    # If this process is killed, unshare is too, and with it the node.
    unshare = "setpriv", "--pdeathsig=KILL", "unshare", *NAMESPACES, "--mount-proc", "--kill-child"
    init = sys.executable, node_init.__file__, TOOLS / "lib" / "cni"
    log = folder / "node.log"

    with ExitStack() as stack:
        stack.callback(remove_all_but_logs, folder)
        groups = stack.enter_context(child_cgroups())

        def join_cgroups():
            for group in groups:
                (group / "cgroup.procs").write_text("0")

        process = subprocess.Popen(
            [*unshare, *init],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=join_cgroups,
        )
        stack.callback(stop, process)

        def is_ready():
            assert process.poll() is None, log.read_text()
            return (folder / "ready").exists()

        poll(is_ready, f"the node (see {folder})", timeout=400)
        yield Node(image, process.pid, environment)


def stop(unshare):
    """PID 1 is the last process of its namespace to end, and unshare waits for it."""
    if unshare.poll() is None:
        for init in psutil.Process(unshare.pid).children():
            init.kill()
    unshare.wait(120)


def remove_all_but_logs(folder):
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.suffix != ".log":
            path.unlink()
