"""Ranks are grouped into jobs: their true waiting time, their totals, and their disagreements."""

import json
import os
import socket
import subprocess
import time
import warnings

import pytest
import shardfeed
from harness import SETS, cli, python_command, reserved_port, wait_until
from probes import ADMIN, get, metric, metrics


def jobs(status):
    return {job["name"]: job for job in status["jobs"]}


def train_until(condition, batches, step_seconds):
    def step():
        next(batches)
        time.sleep(step_seconds)
        return condition()

    return wait_until(step)


@pytest.mark.parametrize("count", [1, 2])
def test_a_trainer_that_never_waits_is_not_said_to(serve, count):
    """Its batches are so small that its read-ahead never fills, and the workers are always busy."""
    servers = [serve("plain:Numbers", *ADMIN, length=10**6, delay=0.01) for _ in range(count)]
    loader = shardfeed.connect([server.address for server in servers], job="slow")
    start, batches = time.monotonic(), iter(loader)

    def total(name):
        return sum(metric(server, name) for server in servers)

    # The first batch is waited for, and that wait must have been reported before the count begins.
    next(batches)
    start_up = time.monotonic() - start
    train_until(lambda: total("trainer_seconds_total") > start_up + 2, batches, 0.1)
    before = total("trainer_seconds_total"), total("trainer_wait_seconds_total")
    train_until(lambda: total("trainer_seconds_total") > before[0] + 2, batches, 0.1)
    assert total("trainer_wait_seconds_total") - before[1] < 0.2
    train_until(lambda: servers[0].status()["datasets"][0]["waiting"] == "workers", batches, 0.1)
    assert jobs(servers[0].status())["slow"]["waiting_share"] < 0.1


def test_a_trainer_that_is_stuck_in_next_is_said_to_wait(serve, tmp_path, background):
    server = serve("plain:Gated", *ADMIN, folder=tmp_path, at=0)
    epoch = background(list, server.connect(job="stuck"))
    wait_until(lambda: metric(server, "trainer_wait_seconds_total") > 1)
    status = server.status()
    assert status["datasets"][0]["waiting"] == "trainers"
    assert jobs(status)["stuck"]["waiting_share"] > 0.8
    (tmp_path / "open").touch()
    assert len(epoch.result(60)) == 100
    wait_until(lambda: server.status()["jobs"] == [], "the job to go")


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_pass_shorter_than_the_time_between_reports_is_counted(serve, is_closed):
    server = serve("plain:Numbers", *ADMIN, length=1, delay=0.3)

    def times():
        total = metrics(server)
        return total("trainer_seconds_total"), total("trainer_wait_seconds_total")

    def is_counted():
        before, loader = times(), server.connect(output="numpy")
        assert len(list(loader)) == 1
        if is_closed:
            loader.close()
        del loader
        seconds, waited = times()
        return seconds - before[0] >= 0.3 and waited - before[1] > 0.1

    # A loader gives up its last report if the machine stalls for half a second.
    assert any(is_counted() for _ in range(3))


def test_a_pass_is_over_with_its_last_batch_even_if_its_iterator_is_kept(serve, tmp_path):
    server = serve("plain:Gated", folder=tmp_path, at=99)
    batches = iter(server.connect(job="kept"))
    next(batches)
    wait_until(lambda: "kept" in jobs(server.status()), "the job to come")
    (tmp_path / "open").touch()
    assert len([next(batches) for _ in range(99)]) == 99
    wait_until(lambda: server.status()["jobs"] == [], "the job to go")


def test_status_gives_totals_over_replicas_and_one_row_for_each_job(serve):
    servers = [serve("plain:Numbers", length=10**6, delay=0.005) for _ in range(3)]
    addresses = [server.address for server in servers]
    ranks = [{"job": "wide", "rank": rank, "world_size": 4} for rank in range(4)]
    passes = [iter(shardfeed.connect(addresses, **own)) for own in [*ranks, {"job": "narrow"}]]
    for batches in passes:
        next(batches)
    wait_until(lambda: all(len(one.status()["datasets"][0]["trainers"]) == 5 for one in servers))

    with reserved_port() as port:
        listed = ",".join([*addresses, addresses[0], f"127.0.0.1:{port}"])
        status = json.loads(cli("status", listed, "--json", check=True).stdout)
        text = cli("status", listed, check=True).stdout
    assert [one["pid"] for one in status["replicas"]] == [*(one.pid for one in servers), None]
    assert "cannot reach" in status["replicas"][3]["error"]
    assert sorted((job["name"], job["ranks"]) for job in status["jobs"]) == [
        ("narrow", 1),
        ("wide", 4),
    ]
    [dataset] = status["datasets"]
    assert (len(dataset["workers"]), len(dataset["trainers"])) == (6, 5)
    assert status["buffer_limit_bytes"] == 3 * servers[0].status()["buffer_limit_bytes"]
    assert text.startswith("totals over 3 of 4 replicas")
    assert text.count('job "wide": 4 ranks, epoch 0') == 1


def test_the_slowest_sample_is_named_and_all_are_in_the_histogram(serve):
    server = serve("replicas:Straggling", *ADMIN, at=37, seconds=3.1)
    list(server.connect(batch_size=8))
    slowest = server.status()["datasets"][0]["slowest"]
    assert slowest[0]["sample"] == 37 and slowest[0]["seconds"] >= 3.1
    assert "slowest samples: 37 (" in cli("status", server.address).stdout
    page = get(server, "/metrics")[1]
    assert 'shardfeed_sample_seconds_bucket{dataset="Straggling",le="3"} 99\n' in page
    assert 'shardfeed_sample_seconds_bucket{dataset="Straggling",le="+Inf"} 100\n' in page
    assert 'shardfeed_sample_seconds_count{dataset="Straggling"} 100\n' in page


def test_samples_of_files_are_in_the_histogram_too(start_server, tmp_path):
    (tmp_path / "rows.csv").write_text("a\n" + "1\n" * 50)
    server = start_server(tmp_path / "rows.csv", *ADMIN, "--workers", 1)
    list(server.connect(batch_size=8))
    assert metrics(server)("sent_samples_total") == 50
    assert 'shardfeed_sample_seconds_count{dataset="rows"} 50\n' in get(server, "/metrics")[1]


HOST = socket.gethostname()
MASTER = {"MASTER_ADDR": "node-3", "MASTER_PORT": "29500"}
SLURM = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "2"}


def test_a_jobs_name_comes_from_its_launcher(serve, monkeypatch):
    server = serve("plain:Numbers")
    cases = {
        "run-5": {"TORCHELASTIC_RUN_ID": "run-5", **MASTER, **SLURM},
        "node-3:29500": {"TORCHELASTIC_RUN_ID": "none", **MASTER, **SLURM},
        f"{HOST}:29500"[-64:]: MASTER | {"MASTER_ADDR": "127.0.0.1"},
        "slurm-77.2": SLURM,
        f"{HOST}/{os.getpid()}": {},
    }
    passes, early = [], [server.connect() for _ in cases]
    for variables in cases.values():
        for name in "TORCHELASTIC_RUN_ID", *MASTER, *SLURM:
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        # A loader that was made before its launcher had set these is named by them too.
        passes.append(iter(early.pop()))
        next(passes[-1])
    wait_until(lambda: jobs(server.status()).keys() == cases.keys(), "each job")
    with pytest.raises(ValueError, match="1 to 256 bytes"):
        server.connect(job="x" * 257)


RANK = """
    import json, sys, time, warnings, shardfeed

    warnings.showwarning = lambda text, *_: print(text, flush=True)
    options = {"batch_size": 4, "shuffle": True, "world_size": 2} | json.loads(sys.argv[2])
    epoch, step = options.pop("epoch", 0), options.pop("step", 0)
    loader = shardfeed.connect(sys.argv[1], output="numpy", **options)
    if options["rank"] == 0:
        next(iter(loader))
    loader.set_epoch(epoch, step)
    for batch in loader:
        time.sleep(0.02)
"""


def test_ranks_that_disagree_are_warned_and_those_that_agree_are_not(serve, spawn):
    server = serve("plain:Numbers", length=10**6, delay=0.01)
    faults = {
        "seed (5 and 0)": {"seed": 5},
        "epoch (1 and 0)": {"epoch": 1},
        "batch_size (8 and 4)": {"batch_size": 8},
        "world_size (3 and 2)": {"world_size": 3},
        "starting position (80 and 0)": {"step": 10},
    }

    def start(job, rank, **options):
        return spawn(
            python_command(RANK, server.address, json.dumps({"job": job, "rank": rank, **options}))
        )

    calm = [start("calm", 0), start("calm", 1), start("other", 1, seed=9)]
    calm += [start("unshuffled", rank, shuffle=False, seed=rank) for rank in (0, 1)]
    wait_until(lambda: len(server.status()["datasets"][0]["trainers"]) == 5, "the calm ranks")
    for difference, options in faults.items():
        first, second = start(difference, 0), start(difference, 1, **options)
        assert second.stdout.readline().startswith(f"ranks 1 and 0 differ in {difference}, so ")
        assert first.stdout.readline().startswith("ranks 0 and 1 differ in ")
        first.kill(), second.kill()
    for process in calm:
        process.kill()
        assert process.stdout.read() == ""


IN_A_GROUP = """
    import os, sys, warnings, shardfeed, torch.distributed as distributed
    from plain import Numbers

    rank = int(sys.argv[2])
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    warnings.showwarning = lambda text, *_: print(text, flush=True)
    for seed in 0, rank:
        with shardfeed.load(Numbers(), batch_size=4, shuffle=True, seed=seed, workers=1) as loader:
            # Rank 0 has its whole epoch before rank 1 starts.
            rank == 1 and distributed.barrier()
            print(len(list(loader)), flush=True)
            rank == 0 and distributed.barrier()
    distributed.barrier()
"""


def test_load_compares_ranks_through_the_process_group_and_waits_for_none(spawn, tmp_path):
    env = os.environ | {"PYTHONPATH": str(SETS), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        spawn(python_command(IN_A_GROUP, tmp_path / "store", rank), env=env) for rank in (0, 1)
    ]
    first, second = (rank.communicate(timeout=120)[0].splitlines() for rank in ranks)
    assert first == ["13", "13"]
    assert [line[:43] for line in second] == [
        "13",
        "ranks 1 and 0 differ in seed (1 and 0), so ",
        "13",
    ]


WITH_A_LOOK = """
    import itertools, sys, warnings, shardfeed, torch.distributed as distributed
    from plain import Numbers

    rank = int(sys.argv[2])
    served = shardfeed.connect(sys.argv[3])
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    warnings.simplefilter("error", RuntimeWarning)
    with shardfeed.load(Numbers(), batch_size=4, shuffle=True, workers=1) as loader:
        rank == 0 and list(itertools.islice(loader, 3))
        for epoch in range(3):
            loader.set_epoch(epoch)
            list(loader)
            distributed.barrier()
    next(batches := iter(served))
    print("reading", flush=True)
    sys.stdin.read()
"""


def test_a_process_group_is_one_job_and_one_ranks_look_at_an_epoch_is_no_disagreement(
    serve, spawn, tmp_path
):
    server = serve("plain:Numbers")
    env = os.environ | {"PYTHONPATH": str(SETS), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        spawn(
            python_command(WITH_A_LOOK, tmp_path / "store", rank, server.address),
            env=env,
            stdin=subprocess.PIPE,
        )
        for rank in (0, 1)
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["reading\n"] * 2
    wait_until(lambda: [job["ranks"] for job in server.status()["jobs"]] == [2], "one job")


def test_tasks_of_srun_that_have_no_rank_are_warned(serve, monkeypatch):
    server = serve("plain:ten")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.warns(RuntimeWarning, match="srun has started 4 tasks") as warned:
        assert len(list(server.connect())) == 10
    assert warned[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(server.connect(world_size=1))
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "4")
        assert len(list(server.connect(tail="drop"))) == 2
