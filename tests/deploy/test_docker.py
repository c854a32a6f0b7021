"""The images and the Compose file, on a real engine.

Every container runs with a read-only root, no capabilities and no init.
"""

import json
import os
import re
import sysconfig
import textwrap
from contextlib import closing

import numpy as np
import pytest
import shardfeed
import tomllib
from containers import Engine, Project, at_once, docker, poll, shared_images
from harness import ROOT, SETS, digests, read_until, wait_until

both_images = pytest.mark.parametrize("kind", ["binary", "python"])


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    with shared_images(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) as ids:
        yield ids


@pytest.fixture
def engine(images, tmp_path):
    with closing(Engine(images, tmp_path)) as engine:
        yield engine


@pytest.fixture
def shared(tmp_path):
    """A folder that the containers' user can read."""
    folder = tmp_path / "shared"
    folder.mkdir()
    folder.chmod(0o755)
    return folder


ROWS = np.arange(4000 * 4096, dtype=np.float32).reshape(4000, 4096)


@pytest.fixture
def serve_files(engine, shared):
    """Serves a mounted folder. Its 64 MB are more than a trainer fetches ahead."""
    for number, part in enumerate(np.split(ROWS, 4)):
        np.save(shared / f"{number}.npy", part)
        (shared / f"{number}.npy").chmod(0o644)

    def start(kind, *flags, options=()):
        return engine.serve(kind, "/data", *flags, options=("-v", f"{shared}:/data:ro", *options))

    return start


def serve_set(engine, name, options=(), **args):
    source = "python:/sets/{}.py:{}".format(*name.split(":"))
    flags = ("--workers", 2, "--args", json.dumps(args))
    return engine.serve("python", source, *flags, options=options)


def test_the_build_context_holds_every_crate():
    members = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["members"]
    assert {f"!{member}" for member in members} <= set((ROOT / ".dockerignore").read_text().split())


def step(trainer):
    return int(re.findall(r"step (\d+) of", trainer.log)[-1])


def wait_for_progress(trainers):
    """Each takes further steps, and is in mid-epoch even then."""
    for trainer, before in [(trainer, step(trainer)) for trainer in trainers]:
        poll(lambda trainer=trainer, before=before: step(trainer) > before, "a trainer to go on")
        assert step(trainer) < 700


def wait_in_use(replica):
    def in_use():
        reads = replica.status()["datasets"][0]["trainers"]
        return len({read["peer"].rpartition(":")[0] for read in reads}) == 2

    poll(in_use, "both trainers to read from a replica")


def checksums(trainers, run):
    found = [trainer.wait_for(r"12800 samples, checksum (\w+)", run) for trainer in trainers]
    assert docker("wait", *(trainer.id for trainer in trainers)).split() == ["0", "0"]
    return found


def test_trainers_get_a_quiet_epoch_while_replicas_are_killed_cut_off_and_restarted(
    images, tmp_path, shared
):
    feed = {
        "volumes": [f"{SETS}:/sets:ro", f"{shared}:/shared:ro"],
        "environment": {
            "SECONDS_PER_SAMPLE": "0",
            "SHARDFEED_TRANSFORM": "python:/sets/brake.py:brake",
            "BRAKE": "/shared/brake",
        },
    }
    with closing(Project(images["python"], tmp_path, {"services": {"feed": feed}})) as project:
        project.up()
        killed, cut_off, restarted = replicas = project.containers("feed")
        trainers = project.containers("trainer-0") + project.containers("trainer-1")
        quiet = checksums(trainers, run=1)
        assert quiet[0] != quiet[1]

        (shared / "brake").touch()
        docker("start", *(trainer.id for trainer in trainers))
        for trainer in trainers:
            trainer.wait_for("step 10 of 800", 2)
        at_once(wait_in_use, replicas)
        docker("kill", killed.id)
        wait_for_progress(trainers)
        wait_in_use(cut_off)
        docker("network", "disconnect", *project.networks(), cut_off.id)
        wait_for_progress(trainers)
        wait_in_use(restarted)
        docker("restart", restarted.id)
        restarted.wait_for("listening on", 2)
        wait_in_use(restarted)
        wait_for_progress(trainers)
        (shared / "brake").unlink()

        assert checksums(trainers, run=2) == quiet
        assert [replica.state["Running"] for replica in replicas] == [False, True, True]


def test_under_compose_torchvision_imports_and_home_is_writable(images, tmp_path):
    feed = {"volumes": [f"{sysconfig.get_path('purelib')}:/packages:ro"], "deploy": {"replicas": 1}}
    with closing(Project(images["python"], tmp_path, {"services": {"feed": feed}})) as project:
        project.up("feed")
        [server] = project.containers("feed")
        server.exec("env", "PYTHONPATH=/packages", "python3", "-c", "import torchvision")
        # Numba and torch.compile run the code that they put there.
        server.exec("sh", "-ec", "mkdir -p ~/.cache; cp /bin/true ~/.cache; ~/.cache/true")


@both_images
def test_home_is_writable_for_any_user_where_tmp_is(serve_files, kind):
    """The chart's pods have such a /tmp."""
    server = serve_files(kind, options=("--tmpfs", "/tmp", "--user", "1234"))
    assert server.exec("sh", "-ec", "mkdir ~/made; stat -c %u ~/made") == "1234"


@both_images
def test_the_configs_listen_wins_over_the_images(engine, shared, kind):
    np.save(shared / "rows.npy", ROWS[:10])
    config = 'listen = "0.0.0.0:9000"\n[datasets.rows]\nsource = "/data/rows.npy"\n'
    (shared / "shardfeed.toml").write_text(config)
    for file in shared.iterdir():
        file.chmod(0o644)
    flags = "--config", "/data/shardfeed.toml", "--token-file", "/run/token"
    options = "-v", f"{shared}:/data:ro", "--health-interval", "500ms"
    server = engine.run(kind, "serve", *flags, options=options)
    assert server.wait_for(r"listening on (\S+)") == "0.0.0.0:9000"
    poll(lambda: server.state["Health"]["Status"] == "healthy", "health")


@both_images
def test_a_confined_container_turns_healthy_serves_files_and_stops_with_0(serve_files, kind):
    server = serve_files(kind, options=("--health-interval", "500ms"))
    poll(lambda: server.state["Health"]["Status"] == "healthy", "health")
    assert server.inspect()["Config"]["User"] == "65534:65534"
    assert server.exec("cat", "/proc/1/comm") == "shardfeed"
    status = server.exec("cat", "/proc/1/status")
    assert re.search(r"Uid:(\s65534){4}\n", status)
    assert re.search(r"CapBnd:\s0+\n", status)
    assert re.search(r"^\S+ / \S+ ro,", server.exec("cat", "/proc/mounts"), re.MULTILINE)

    with server.connect(batch_size=100) as loader:
        assert np.array_equal(np.concatenate(list(loader)), ROWS)
        with pytest.raises(shardfeed.Unauthenticated):
            shardfeed.connect(server.address)

        stalled = iter(loader)
        next(stalled)
        # After the 5 s of `--grace`, the engine would kill it and the status would be 137.
        docker("stop", "-t", 5, server.id)
    assert server.state["ExitCode"] == 0


@both_images
def test_an_image_does_not_serve_without_a_token(engine, kind):
    server = engine.run(kind, "serve", "python:/sets/plain.py:ten")
    assert docker("wait", server.id) != "0"
    assert "--token-file" in server.log
    assert "listening on" not in server.log


@both_images
def test_no_zombies_gather(serve_files, kind):
    server = serve_files(kind, "--workers", 2)
    script = "for _ in $(seq 20); do sleep 600 >/dev/null 2>&1 & echo $!; done"
    orphans = [int(pid) for pid in server.exec("sh", "-c", script).split()]
    processes = server.processes()
    assert [processes[pid][1] for pid in orphans] == [1] * 20

    with server.connect(batch_size=100) as loader:
        batches = iter(loader)
        got = digests([next(batches)])
        template, keeper = map(int, server.wait_for(r"in template (\d+), under keeper (\d+)"))
        gone = {*orphans, keeper, template, *(worker.pid for worker in loader.workers)}
        server.exec("sh", "-c", 'kill -KILL "$@"', "sh", keeper, *orphans)
        assert got + digests(batches) == digests(np.split(ROWS, 40))

    def swept():
        processes = server.processes()
        return gone.isdisjoint(processes) and all(state != "Z" for state, _ in processes.values())

    poll(swept, "the dead to be reaped", timeout=30)


def test_batches_of_100_mb_pass_with_the_default_dev_shm(engine):
    server = serve_set(engine, "plain:Numbers", length=20, width=10**7)
    script = """
        import shardfeed, shutil, sys
        sys.path.append("/sets")
        from plain import Numbers

        assert shutil.disk_usage("/dev/shm").total == 64 << 20
        served = shardfeed.connect("127.0.0.1:7461", batch_size=10)
        embedded = shardfeed.load(Numbers(20, width=10**7), batch_size=10, workers=2)
        for loader in served, embedded:
            for batch in loader:
                for index, row in zip(batch["index"], batch["data"]):
                    assert row.min() == row.max() == index
                print(batch["data"].nbytes)
    """
    assert server.exec("python3", "-c", textwrap.dedent(script)).split() == ["100000000"] * 4


def test_running_out_of_the_containers_memory_reads_differently_from_a_kill(engine):
    limit = ("--memory", "400m", "--memory-swap", "400m")
    server = serve_set(engine, "faulty:Faulty", limit, faults={5: "hog"})
    with server.connect(batch_size=2) as loader:
        got, death = read_until(shardfeed.WorkerDied, loader)
        assert got == [0, 1, 2, 3]
        assert (death.sample, death.signal, death.out_of_memory) == (5, 9, True)
        assert "ran out of memory" in str(death)
        assert "400.0 MiB" in death.hint
        assert [earlier.out_of_memory for earlier in loader.failures] == [True, True]

        server.exec("sh", "-c", f"kill -KILL {wait_until(lambda: loader.workers)[0].pid}")
        killed = wait_until(lambda: loader.failures[2:])[0]
        assert (killed.signal, killed.out_of_memory) == (9, False)


def test_workers_and_buffer_follow_the_containers_limits(serve_files):
    server = serve_files("binary", options=("--cpus", 1, "--memory", "512m"))
    with server.connect(batch_size=100) as loader:
        assert len(list(loader)) == 40
    status = server.status()
    assert len(status["datasets"][0]["workers"]) == 1
    assert status["buffer_limit_bytes"] == 128 << 20
