"""A real Slurm with two nodes, in namespaces of its own whose only network is loopback."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest
from harness import ROOT, example_env, python_command, wait_until

SLURM = ROOT / ".venv" / "slurm" / "usr"
NODES = {"node1": "127.0.0.2", "node2": "127.0.0.3"}
UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--uts", "--fork", "--kill-child"]

# The nodes claim more than the machine has, and the timeouts allow for a machine under load.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
PluginDir={plugins}
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/%n.pid
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/completed
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
BatchStartTimeout=120
ReturnToService=2
NodeName=node1 Port=6821 CPUs=16
NodeName=node2 Port=6822 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""

# Slurm resolves no name unless an interface has an address other than 127.0.0.1.
LOOPBACK = """
    import fcntl, socket, struct

    SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
    fcntl.ioctl(socket.socket(), SIOCSIFADDR, alias)
"""

# It is process 1 of the namespaces, so every daemon and job ends when its input does.
BOOT = """
"$@"
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /sys/fs/cgroup
mkdir /run/munge
mungekey --create --keyfile munge.key
munged --force --key-file "$PWD/munge.key" --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld-wlm -D &
for node in node1 node2; do
  unshare --uts sh -c 'hostname $0 && exec slurmd-wlm -D -N $0 -d "$1"' \\
    $node "$(command -v slurmstepd-wlm)" &
done
echo booted
read -r
"""


class Job:
    def __init__(self, number, folder, completed):
        self.number, self._completed = number, completed
        self._log = folder / f"slurm-{number}.out"

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def _outcome(self):
        pattern = rf"^JobId={self.number} .* JobState=(\w+) .* ExitCode=(\d+):"
        return re.search(pattern, self._completed.read_text(), re.MULTILINE)

    def wait_for(self, condition, what):
        """Like `wait_until`, but fails as soon as the job has ended without it."""

        def check():
            ended, value = self._outcome(), condition()
            assert value or not ended, f"the job ended before {what}:\n{self.log}"
            return value

        return wait_until(check, what, timeout=240)

    def wait(self):
        """The state and the exit status that Slurm has recorded."""
        state, status = self.wait_for(self._outcome, "the job's end").groups()
        print(self.log)
        return state, int(status)


class Cluster:
    def __init__(self, folder, init, env):
        self._folder, self._init, self._env = folder, init, env

    def run(self, *command, cwd=ROOT):
        """Runs a command as on a login node."""
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount"]
        command = [*enter, "env", f"--chdir={cwd}", *map(str, command)]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=120)

    def submit(self, *command, cwd):
        """Runs a command that calls `sbatch`."""
        result = self.run(*command, cwd=cwd)
        assert result.returncode == 0, result.stderr
        return Job(int(result.stdout.split()[-1]), cwd, self._folder / "completed")

    def processes_of(self, job):
        """The command lines of those that the job has started and that still run."""
        found = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.environ().get("SLURM_JOB_ID") == str(job.number):
                    found.append(" ".join(process.cmdline()))
        return found


@contextmanager
def cluster(folder):
    """Skips where it cannot run."""
    if not (SLURM / "sbin" / "slurmd-wlm").exists():
        pytest.skip("Slurm is not unpacked; tests/setup does that, with Debian's apt")
    # A user namespace will not do, since Slurm sets the groups of each task.
    if os.getuid() or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("Slurm's daemons need root, and the right to make namespaces")

    [plugins] = SLURM.glob("lib/*/slurm-wlm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, plugins=plugins))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "completed").touch()
    hosts = {"localhost": "127.0.0.1", **NODES}
    (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
    # The tests may themselves be running in a job.
    theirs = ("SLURM", "SBATCH_", "SRUN_")
    env = {name: value for name, value in example_env().items() if not name.startswith(theirs)}
    env["PATH"] = f"{SLURM}/bin:{SLURM}/sbin:{env['PATH']}"
    env["LD_LIBRARY_PATH"] = f"{plugins}:{plugins.parent}"
    env["SLURM_CONF"] = str(folder / "slurm.conf")

    command = [*UNSHARE, "bash", "-ec", BOOT, "boot", *python_command(LOOPBACK)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    log = folder / "daemons.log"
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, cwd=folder, env=env, stderr=stderr, **pipes) as boot,
    ):
        try:
            assert boot.stdout.readline() == "booted\n"
            [init] = psutil.Process(boot.pid).children()
            made = Cluster(folder, init, env)
            idle = ("sinfo", "--noheader", "--format=%t %D")
            wait_until(lambda: made.run(*idle).stdout == "idle 2\n", "two idle nodes", timeout=120)
            yield made
        finally:
            print(log.read_text()[-3000:])
