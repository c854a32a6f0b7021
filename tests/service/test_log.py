"""Serving never waits for the log, and no text from outside can forge a line of it."""

import fcntl
import http.client
import json
import os
import re
import signal
import subprocess
from contextlib import closing

import numpy as np
import psutil
import pytest
import shardfeed
from harness import COMMAND, SETS, cli, python_command, source, wait_gone, wait_until

FORGED = "2031-01-01T00:00:00.000000Z ERROR forged"
BREAKS = ["\n", "\r", "\r\n", "\v", "\f", "\x1c", "\x85", "\u2028", "\u2029", "\x1b[1G"]
HOSTILE = "".join(f"a{one}{FORGED}" for one in BREAKS)


@pytest.fixture
def full_pipe():
    """Its ends for reading and for writing. It is full of line feeds."""
    reading, writing = os.pipe()
    os.write(writing, b"\n" * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ))
    with open(reading) as reader, open(writing, "w") as writer:
        yield reader, writer


@pytest.fixture
def unread_server(full_pipe, spawn, tmp_path):
    """Starts a server whose stdout and stderr are full. Gives it, its address and admin port."""

    def start(*flags):
        address = f"unix:{tmp_path}/s"
        command = [COMMAND, "serve", source("processes:Noisy"), "--workers", "1", *flags]
        command += ["--listen", address, "--admin", "127.0.0.1:0"]
        process = spawn(command, stdout=full_pipe[1], stderr=full_pipe[1])
        (admin,) = wait_until(psutil.Process(process.pid).net_connections, "the admin port")
        return process, address, admin.laddr.port

    return start


def read_epoch(address):
    with shardfeed.connect(address, batch_size=50, output="numpy", reconnect_timeout=20) as loader:
        return sum(len(batch["index"]) for batch in loader), loader.workers[0].pid


def dropped_lines(port):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    return int(re.search(r"^shardfeed_log_dropped_lines_total (\d+)$", page, re.MULTILINE)[1])


def test_a_server_whose_output_nobody_reads_serves_recovers_and_stops(unread_server):
    process, address, port = unread_server()
    samples, worker = read_epoch(address)
    os.kill(worker, signal.SIGKILL)
    wait_gone([worker])
    assert samples == read_epoch(address)[0] == 100
    wait_until(lambda: dropped_lines(port) > 200_000, "the count of both epochs' lines")
    process.terminate()
    assert process.wait(30) == 0


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_log_that_is_read_again_says_what_it_has_dropped(
    unread_server, full_pipe, background, log_format
):
    _, address, port = unread_server("--log-format", log_format)
    assert read_epoch(address)[0] == 100
    wait_until(lambda: dropped_lines(port) > 100_000, "the count of the epoch's lines")
    least = dropped_lines(port)
    notice = background(next, (line for line in full_pipe[0] if "dropped" in line)).result(60)
    # The address, on stdout, may have cut into the line.
    notice = notice[re.search(r"\{|\d{4}-", notice).start() :]
    if log_format == "json":
        notice = json.loads(notice)["message"]
    assert least <= int(re.search(r"dropped (\d+) lines", notice)[1])


def test_a_trainer_whose_output_nobody_reads_gets_its_batches(full_pipe, spawn):
    script = """
        import sys, processes, shardfeed
        with shardfeed.load(processes.Noisy(), workers=1, output="numpy") as loader:
            sys.exit(len(list(loader)))
    """
    command = python_command(script)
    process = spawn(command, stdout=full_pipe[1], stderr=full_pipe[1], cwd=SETS)
    assert process.wait(60) == 100


def assert_nothing_is_forged(log):
    assert log.count("ERROR forged") >= 1
    assert "\x1b" not in log
    assert [line for line in log.splitlines() if line.startswith(FORGED)] == []


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_an_exception_or_a_print_cannot_forge_a_line(start_server, log_format):
    flags = "--args", json.dumps({"message": HOSTILE}), "--log-format", log_format
    server = start_server(source("building:raising"), *flags, wait=False)
    server.wait_logged("again in")
    server.stop()
    assert_nothing_is_forged(server.log)
    assert "cannot be served" in server.log and "stdout" in server.log


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_files_name_cannot_forge_a_line(start_server, tmp_path, log_format):
    (folder := tmp_path / "data").mkdir()
    # The error names both files, since their rows differ in shape.
    np.save(folder / "good.npy", np.zeros((1, 2)))
    np.save(folder / f"z\n{FORGED}\u2028{FORGED}.npy", np.zeros((1, 3)))
    server = start_server(f"rows={folder}", "--log-format", log_format)
    server.stop()
    assert_nothing_is_forged(server.log)


def test_a_fatal_error_cannot_forge_a_line(tmp_path):
    (config := tmp_path / "shardfeed.toml").write_text(f"{json.dumps(HOSTILE)} = 1")
    for arguments in (["--config", config], ["--config", tmp_path / f"a\n{FORGED}"]):
        done = cli("serve", *arguments)
        assert (done.returncode, done.stderr[:7]) == (1, "error: ")
        assert_nothing_is_forged(done.stderr)


def test_a_commands_output_cannot_escape_its_label():
    done = subprocess.run([COMMAND, "run", "--", "echo", HOSTILE], capture_output=True, text=True)
    assert_nothing_is_forged(done.stdout)
