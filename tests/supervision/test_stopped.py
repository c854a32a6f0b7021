"""A process that SIGSTOP has stopped holds up nothing for good."""

import json
import os
import signal

import psutil
import pytest
from harness import (
    COMMAND,
    descendants,
    family,
    flat,
    held_worker,
    indices,
    source,
    wait_gone,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("own_processes")


def test_a_stopped_keeper_does_not_outlive_its_server(serve):
    server = serve("plain:Numbers")
    everything = descendants(server.pid)
    os.kill(server.keeper, signal.SIGSTOP)
    server.process.kill()
    wait_gone(everything)


def test_a_keeper_that_is_stopped_in_its_sweep_finishes_it(serve, background, tmp_path):
    server = serve("processes:Parent", "--grace", "3s", folder=tmp_path, at=0)
    background(list, server.connect(reconnect_timeout=0))
    pids, keeper = family(tmp_path), server.keeper
    server.process.kill()
    wait_gone([pids["child"]])
    os.kill(keeper, signal.SIGSTOP)
    wait_gone([pids["stubborn"], keeper])


def test_a_stopped_keeper_does_not_hold_up_a_rebuild(start_server, background, tmp_path):
    args = json.dumps({"folder": str(tmp_path)})
    server = start_server(source("building:gated"), "--workers", 1, "--args", args, wait=False)
    template = psutil.Process(held_worker(tmp_path))
    template.parent().suspend()
    template.kill()
    (tmp_path / "open").touch()
    assert background(server.process.stdout.readline).result(30).startswith("listening on ")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_stopped_build_goes_on(start_server, background, tmp_path, start):
    flags = "--workers", 1, "--start", start, "--args", json.dumps({"folder": str(tmp_path)})
    server = start_server(source("building:gated"), *flags, wait=False)
    os.kill(held_worker(tmp_path), signal.SIGSTOP)
    (tmp_path / "open").touch()
    assert background(server.process.stdout.readline).result(30).startswith("listening on ")


def test_a_stopped_worker_goes_on_where_there_is_no_timeout(serve, background, tmp_path):
    server = serve("plain:Gated", "--sample-timeout", "none", folder=tmp_path, at=5)
    loader = server.connect(reconnect_timeout=0)
    reading = background(indices, loader)
    os.kill(held_worker(tmp_path), signal.SIGSTOP)
    (tmp_path / "open").touch()
    assert flat(reading.result(40)) == list(range(100))
    assert loader.failures == []


def test_run_returns_though_its_keeper_was_stopped(spawn):
    process = spawn([COMMAND, "run", "--", "sh", "-c", "kill -STOP $PPID; exit 7"])
    assert process.wait(30) == 7


def test_a_socket_file_goes_though_the_server_is_killed_between_builds(start_server, tmp_path):
    path = tmp_path / "s"
    server = start_server(source("replicas:broken"), listen=f"unix:{path}", wait=False)
    server.wait_logged("again in 3s")
    wait_gone([server.keeper])
    assert path.exists()
    server.process.kill()
    wait_until(lambda: not path.exists(), "the file to go", timeout=30)
