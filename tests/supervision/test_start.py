"""Building datasets and starting workers."""

import itertools
import json
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import shardfeed
from harness import cli, flat, indices, source, wait_until
from starting import Unbuildable


@pytest.mark.parametrize(
    ("how", "start", "texts"),
    [
        ("import", "auto", ["ModuleNotFoundError", "import no_such_module"]),
        ("raise", "auto", ["FileNotFoundError: the index is missing", "Traceback", "in failing"]),
        ("raise", "spawn", ["FileNotFoundError: the index is missing", "in failing"]),
        ("crash", "auto", ["the template", "SIGSEGV", "in failing"]),
        ("crash", "spawn", ["worker", "SIGSEGV", "in failing"]),
        ("workers", "auto", ["SIGABRT", "starting to serve"]),
        ("number", "auto", ["gave a int, which has no __getitem__"]),
    ],
)
def test_a_dataset_that_cannot_start_says_why_and_is_not_ready(serve, tmp_path, how, start, texts):
    server = serve("starting:failing", "--start", start, how=how, log=tmp_path / "builds")
    with pytest.raises(shardfeed.DatasetError) as raised:
        server.connect()
    assert all(text in str(raised.value) for text in texts), raised.value
    assert "shardfeed/_" not in str(raised.value)
    assert cli("health", server.address).returncode == 1
    assert server.status()["datasets"][0]["state"] == "failed"


def test_builds_are_tried_at_growing_intervals_until_one_works(serve, tmp_path):
    log, mended = tmp_path / "builds", tmp_path / "mended"
    server = serve("starting:failing", how="raise", log=log, mended=mended)
    wait_until(lambda: len(log.read_text().split()) >= 3)
    mended.touch()
    wait_until(lambda: cli("health", server.address).returncode == 0)
    assert len(list(server.connect())) == 100
    times = map(float, log.read_text().split())
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert all(gap > 0.8 * 2**number for number, gap in enumerate(gaps))


def coordinator_threads():
    found = set()
    for thread in psutil.Process().threads():
        with suppress(OSError):
            if Path(f"/proc/self/task/{thread.id}/comm").read_text() == "shardfeed\n":
                found.add(thread.id)
    return found


@pytest.mark.parametrize("kind", ["named", "files", "DataLoader"])
def test_a_loader_that_cannot_start_does_not_try_again_while_its_error_is_kept(kind, tmp_path):
    (damaged := tmp_path / "a.npy").write_text("no array")
    starts = {
        "named": lambda: shardfeed.load(source("plain:absent"), workers=1),
        "files": lambda: shardfeed.load(damaged, workers=1),
        "DataLoader": lambda: iter(
            shardfeed.DataLoader(Unbuildable(), num_workers=1, multiprocessing_context="spawn")
        ),
    }
    before = coordinator_threads()
    with pytest.raises(shardfeed.DatasetError) as kept:
        starts[kind]()
    wait_until(lambda: coordinator_threads() <= before, f"the end of what raised {kept.value}")


def test_a_failed_dataset_does_not_take_the_others_down(start_server):
    server = start_server(f"good={source('plain:ten')}", f"bad={source('plain:absent')}")
    assert cli("health", server.address).returncode == 0
    assert len(list(server.connect("good"))) == 10
    with pytest.raises(shardfeed.DatasetError, match=r"has no absent; it has .*Numbers"):
        server.connect("bad")


def test_a_slow_build_is_waited_for_beyond_the_reconnect_timeout(
    start_server, background, tmp_path
):
    args = json.dumps({"folder": str(tmp_path)})
    address = f"unix:{tmp_path}/s"
    server = start_server(source("starting:slow"), "--args", args, listen=address, wait=False)
    server.wait_logged("building")
    connecting = background(server.connect, reconnect_timeout=0)
    assert "not serving" in cli("health", address).stderr
    assert server.status()["datasets"][0]["state"] == "starting"
    assert not connecting.done()
    (tmp_path / "open").touch()
    assert connecting.result(60).samples == 100


@pytest.mark.parametrize(
    ("python", "text"),
    [
        ("/absent/python", "cannot run /absent/python"),
        (sys._base_executable, "No module named 'shardfeed'"),
    ],
)
def test_an_interpreter_that_will_not_do_is_named(serve, python, text):
    with pytest.raises(shardfeed.DatasetError, match=text):
        serve("plain:Numbers", "--python", python).connect()


def test_a_dataset_with_threads_is_built_in_each_worker(serve, tmp_path):
    server = serve("starting:EventLoop", log=tmp_path / "builders")
    loader = server.connect(batch_size=2)
    assert flat(indices(loader)) == list(range(20))
    builders = set(map(int, (tmp_path / "builders").read_text().split()))
    assert {worker.pid for worker in loader.workers} <= builders
    server.wait_logged("each worker builds its own copy")


def test_a_forked_worker_that_hangs_hints_at_spawn(serve):
    server = serve("starting:EventLoop", "--start", "fork", "--sample-timeout", 2, "--retries", 0)
    with pytest.raises(shardfeed.WorkerDied, match='set start="spawn"'):
        next(iter(server.connect()))


@pytest.mark.parametrize(("start", "own"), [("auto", False), ("fork", False), ("spawn", True)])
def test_start_decides_who_builds(serve, start, own):
    assert set(serve("starting:Built", "--start", start).connect(batch_size=None)) == {own}
