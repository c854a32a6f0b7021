"""examples/slurm, on a real Slurm with two nodes."""

import json
import re
import stat
from pathlib import Path

import pytest
from harness import EXAMPLES, flat, python_command, source, wait_until
from manual import PAGES
from slurm import NODES, cluster

SCRIPT = EXAMPLES / "slurm" / "train.sbatch"

# It reads one epoch, waits for the file "go", and reads another.
TRAINER = """
    import json, os, pathlib, signal, socket, time, shardfeed

    signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path(f"usr1-{os.environ['RANK']}").touch())
    replicas = os.environ["FEED_ADDRESSES"].split()
    loader = shardfeed.connect(replicas, batch_size=5, output="numpy")

    def read_epoch(number):
        report = {"indices": [index for batch in loader for index in batch["index"].tolist()]}
        report |= {"host": socket.gethostname(), "env": dict(os.environ)}
        draft = pathlib.Path(f"draft-{os.environ['SLURM_PROCID']}")
        draft.write_text(json.dumps(report))
        draft.rename(f"epoch-{number}-task-{os.environ['SLURM_PROCID']}")

    read_epoch(0)
    while not os.path.exists("go"):
        time.sleep(0.02)
    read_epoch(1)
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as made:
        yield made


@pytest.fixture
def submit(slurm):
    """Submits the script from this folder. A job that outlasts its test is cancelled."""
    jobs = []

    def start(folder, command, *options, config="workers = 1"):
        folder.mkdir(exist_ok=True)
        dataset = f'[datasets.train]\nsource = "{source("plain:Numbers")}"\n'
        (folder / "my feed.toml").write_text(dataset + config)
        jobs.append(slurm.submit("sbatch", *options, SCRIPT, "my feed.toml", *command, cwd=folder))
        return jobs[-1]

    yield start
    for job in jobs:
        slurm.run("scancel", job.number)


def epoch(job, folder, number, tasks=2):
    """Waits for each trainer's report, and checks that together they have read each sample once."""
    paths = [folder / f"epoch-{number}-task-{task}" for task in range(tasks)]
    job.wait_for(lambda: all(map(Path.exists, paths)), f"the end of epoch {number}")
    reports = [json.loads(path.read_text()) for path in paths]
    assert sorted(flat(report["indices"] for report in reports)) == list(range(100))
    return reports


def printed(job, label):
    return re.search(rf"^{label}: (.*)", job.log, re.MULTILINE)[1]


def token_files(folder):
    return [*folder.glob(".shardfeed-token-*")]


def assert_quiet(job):
    assert not re.search("error:|Error|WARN |Warning|CANCELLED", job.log)


def test_the_documented_job_trains_on_two_nodes_and_ends_cleanly(slurm, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    page = PAGES["docs/slurm.md"]
    [block] = page.blocks
    job = slurm.submit("sh", "-c", block.text, cwd=tmp_path)
    assert job.wait() == ("COMPLETED", 0)
    assert re.search("output includes `(.*)`", page.text)[1] in job.log.splitlines()
    assert_quiet(job)
    assert not token_files(tmp_path)


def test_two_jobs_share_the_nodes_but_no_port_or_token(slurm, submit, tmp_path):
    folders = tmp_path / "first job", tmp_path / "second job"
    first = submit(folders[0], python_command(TRAINER), "--ntasks-per-node=2")
    second = submit(folders[1], python_command(TRAINER))
    reports, others = epoch(first, folders[0], 0, tasks=4), epoch(second, folders[1], 0)

    places = [(report["host"], report["env"]["LOCAL_RANK"]) for report in reports]
    assert places == [(node, local) for node in NODES for local in "01"]
    assert reports[0]["env"]["MASTER_PORT"] != others[0]["env"]["MASTER_PORT"]
    replicas = printed(first, "replicas").split()
    assert sorted(address.partition(":")[0] for address in replicas) == [*NODES]
    assert all(report["env"]["FEED_ADDRESSES"].split() == replicas for report in reports)

    [own], [foreign] = map(token_files, folders)
    assert printed(first, "token file") == str(own)
    assert stat.S_IMODE(own.stat().st_mode) == 0o600
    assert own.read_text().strip() not in first.log + " ".join(slurm.processes_of(first))
    for address in replicas:
        status = slurm.run("shardfeed", "status", address, "--json", "--token-file", own)
        assert json.loads(status.stdout)["host"] == address.partition(":")[0]
        refused = slurm.run("shardfeed", "status", address, "--token-file", foreign)
        assert refused.returncode == 1 and "token" in refused.stderr

    # The second job outlives the first.
    for job, folder, tasks in (first, folders[0], 4), (second, folders[1], 2):
        (folder / "go").touch()
        epoch(job, folder, 1, tasks)
        assert job.wait() == ("COMPLETED", 0)
        assert not token_files(folder)
    assert_quiet(second)


def test_tasks_of_a_plain_srun_are_warned_that_they_have_no_rank(slurm):
    script = "import shardfeed; print(len([*shardfeed.load(range(8), output='numpy', workers=1)]))"
    result = slurm.run("srun", "--ntasks=2", *python_command(script))
    assert result.stdout.split() == ["8", "8"], result.stderr
    assert "set RANK=$SLURM_PROCID" in result.stderr


def test_trainers_carry_on_when_one_nodes_replica_is_killed(slurm, submit, tmp_path):
    job = submit(tmp_path, python_command(TRAINER))
    epoch(job, tmp_path, 0)
    address, token = printed(job, "replicas").split()[0], printed(job, "token file")
    status = slurm.run("shardfeed", "status", address, "--json", "--token-file", token)
    pid = json.loads(status.stdout)["pid"]
    assert slurm.run("sh", "-c", f"kill -KILL {pid}").returncode == 0
    (tmp_path / "go").touch()
    epoch(job, tmp_path, 1)
    assert job.wait() == ("COMPLETED", 0)


def test_a_warning_signal_reaches_the_trainers_and_spares_the_replicas(slurm, submit, tmp_path):
    job = submit(tmp_path, python_command(TRAINER))
    epoch(job, tmp_path, 0)
    slurm.run("scancel", "--signal=USR1", job.number)
    job.wait_for(lambda: len([*tmp_path.glob("usr1-*")]) == 2, "the signal's arrival")
    (tmp_path / "go").touch()
    epoch(job, tmp_path, 1)
    assert job.wait() == ("COMPLETED", 0)
    assert_quiet(job)


def test_a_failing_trainer_ends_the_others_and_gives_the_job_its_status(submit, tmp_path):
    script = """
        [ "$RANK" = 0 ] && touch started && exec sleep infinity
        until [ -e started ]; do sleep 0.02; done
        exit 7
    """
    job = submit(tmp_path, ["sh", "-c", script])
    assert job.wait() == ("FAILED", 7)
    assert not token_files(tmp_path)


def test_a_bad_config_fails_the_job_before_any_trainer_starts(submit, tmp_path):
    job = submit(tmp_path, ["touch", "started"], config="wrokers = 1")
    assert job.wait() == ("FAILED", 1)
    assert "wrokers" in job.log and "a replica could not start" in job.log
    assert not (tmp_path / "started").exists() and not token_files(tmp_path)


def test_a_cancelled_job_leaves_no_token_or_process(slurm, submit, tmp_path):
    job = submit(tmp_path, python_command(TRAINER))
    epoch(job, tmp_path, 0)
    assert token_files(tmp_path) and slurm.processes_of(job)
    slurm.run("scancel", job.number)
    assert job.wait()[0] == "CANCELLED"
    wait_until(lambda: not slurm.processes_of(job), "the end of the job's processes")
    assert not token_files(tmp_path)
