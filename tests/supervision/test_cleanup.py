"""Nothing outlives its owner, and what workers start or print is handled well."""

import os
import re
import signal
import struct
import time
from pathlib import Path

import psutil
import pytest
from harness import (
    assert_swept,
    descendants,
    family,
    flat,
    held_worker,
    indices,
    python_command,
    source,
    wait_gone,
    wait_until,
)


@pytest.mark.parametrize("victim", ["owner", "keeper", "template"])
def test_a_kill_ends_the_whole_tree(serve, background, tmp_path, victim):
    server = serve("processes:Parent", "--grace", "4s", folder=tmp_path, at=0)
    loader = server.connect(reconnect_timeout=0)
    background(list, loader)
    held_worker(tmp_path)
    family(tmp_path)
    everything, keeper = descendants(server.pid), server.keeper
    others = [server.template, *(worker.pid for worker in loader.workers)]
    loader.close()
    wait_until(lambda: not server.status()["datasets"][0]["trainers"])

    since = time.monotonic()
    os.kill({"owner": server.pid, "keeper": keeper, "template": others[0]}[victim], signal.SIGKILL)
    assert_swept(tmp_path, others, 4, since)
    wait_gone(everything)


def test_a_dead_workers_process_group_goes_with_it(serve, background, tmp_path):
    server = serve("processes:Parent", "--grace", "3s", "--retries", 0, folder=tmp_path, at=0)
    background(list, server.connect())
    worker, pids = held_worker(tmp_path), family(tmp_path)
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not any(psutil.pid_exists(pids[name]) for name in ("child", "stubborn")))
    assert "TERM" in (tmp_path / "stubborn").read_text()


def test_workers_die_even_if_owner_and_keeper_are_killed_together(serve, background, tmp_path):
    server = serve("plain:Gated", folder=tmp_path, at=0)
    background(list, server.connect(reconnect_timeout=0))
    held_worker(tmp_path)
    everything = descendants(server.pid)
    for how in (signal.SIGSTOP, signal.SIGKILL):
        os.kill(server.keeper, how)
        os.kill(server.pid, how)
    wait_gone(everything)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_socket_file_is_private_and_does_not_stay(start_server, tmp_path, how):
    path = tmp_path / "s"
    server = start_server(source("plain:ten"), listen=f"unix:{path}")
    assert len(list(server.connect())) == 10
    assert path.stat().st_mode & 0o777 == 0o600
    server.stop(how)
    assert not path.exists()


def test_output_arrives_in_whole_labelled_lines_and_in_bounded_memory(serve):
    server = serve("processes:Noisy", "--workers", 1, length=3)
    before = psutil.Process(server.pid).memory_info().rss
    assert len(list(server.connect())) == 3
    status = Path(f"/proc/{server.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 - before < 32 << 20
    server.stop()

    lines = re.findall(r"^\d{4}-\S+Z \[0\]<(stdout|stderr)>: (.*)$", server.log, re.MULTILINE)
    stdout = [text for stream, text in lines if stream == "stdout"]
    assert [text for stream, text in lines if stream == "stderr"] == [" 10%", " 55%", "100%"]
    assert stdout[:2] == ["one whole line", "caf\ufffd \\x1b[2J"]
    assert sum(len(text) for text in stdout if text.startswith("x")) == 64 << 20
    assert stdout.count("flood") == 100_000
    assert stdout[-1] == "unfinished"


def test_samples_can_use_pools_and_subprocesses_for_a_daemonic_trainer(serve, spawn):
    server = serve("processes:Subprocesses", length=4)
    script = """
        import multiprocessing, sys, shardfeed
        def train():
            loader = shardfeed.connect(sys.argv[1], batch_size=4, output="numpy")
            (batch,) = loader
            print({key: value.tolist() for key, value in batch.items()}, loader.failures)
        trainer = multiprocessing.get_context("fork").Process(target=train, daemon=True)
        trainer.start()
        trainer.join()
    """
    expected = {
        "index": [0, 1, 2, 3],
        "total": [1, 2, 3, 4],
        "exited": [0, 1, 2, 3],
        "signal": [-15] * 4,
    }
    assert spawn(python_command(script, server.address)).stdout.read() == f"{expected} []\n"


def test_a_child_that_returns_from_a_sample_does_not_become_a_worker(serve):
    loader = serve("processes:Forks", length=8).connect(batch_size=2)
    assert flat(indices(loader)) == list(range(8))
    assert loader.failures == []


@pytest.mark.parametrize("buffering", [0, 64])
def test_each_worker_has_its_own_offset_in_an_inherited_file(serve, tmp_path, buffering):
    count = 20_000
    (tmp_path / "records").write_bytes(struct.pack(f"<{count + 1}Q", count, *range(count)))
    server = serve(
        "processes:Records", "--workers", 8, path=tmp_path / "records", buffering=buffering
    )
    loader = server.connect(batch_size=50)
    assert flat(batch.tolist() for batch in loader) == list(range(count))
