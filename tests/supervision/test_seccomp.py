"""A system call that seccomp blocks is named."""

import sys

import pytest
import shardfeed
from harness import COMMAND, SETS, source
from stock import run

NEEDED = [
    "epoll_create1",
    "eventfd2",
    "memfd_create",
    "prctl",
    "recvmsg",
    "sendmsg",
    "setpgid",
    "setsid",
    "signalfd4",
    "socketpair",
]


def blocking(calls, action):
    return [sys.executable, SETS / "seccomp.py", action, calls]


def death_of_a_worker(start_server, action):
    server = start_server(
        source("seccomp:Calling"), "--workers", 1, "--retries", 0, prefix=blocking("getcpu", action)
    )
    with server.connect(batch_size=1) as loader, pytest.raises(shardfeed.WorkerDied) as raised:
        list(loader)
    assert (raised.value.signal_name, raised.value.sample) == ("SIGSYS", 3)
    return raised.value


def test_a_trapped_call_of_a_sample_is_named_with_its_stack(start_server):
    death = death_of_a_worker(start_server, "TRAP")
    assert "for the system call getcpu while loading sample 3" in str(death)
    assert "allow getcpu" in death.hint
    assert death.stack.endswith("in __getitem__")


def test_a_profile_that_kills_leaves_a_hint_of_where_the_call_is_logged(start_server):
    death = death_of_a_worker(start_server, "KILL")
    assert "seccomp" in death.hint and f"syscall= beside pid={death.pid}" in death.hint


def test_a_trapped_call_of_a_build_is_named(start_server):
    flags = "--args", '{"in_build": true}'
    server = start_server(source("seccomp:Calling"), *flags, prefix=blocking("getcpu", "TRAP"))
    error = server.status()["datasets"][0]["error"]
    assert "the template" in error and "for the system call getcpu while building" in error
    assert "in __init__" in error and "shardfeed needs" not in error


@pytest.mark.parametrize("action", ["FAIL", "TRAP", "KILL"])
def test_a_server_names_all_blocked_calls_that_it_needs(action):
    prefix = blocking("memfd_create,getcpu,pidfd_open", action)
    result = run(*prefix, COMMAND, "serve", source("plain:ten"), "--listen", "127.0.0.1:0")
    assert result.returncode == 1
    assert "seccomp blocks the system calls memfd_create, pidfd_open, which" in result.stderr


@pytest.mark.parametrize(
    ("call", "action"), [*((call, "FAIL") for call in NEEDED), ("signalfd4", "KILL")]
)
def test_a_loader_that_cannot_start_names_the_blocked_call(script, call, action):
    text = """
        import sys, seccomp, shardfeed
        seccomp.block(*sys.argv[1:3])
        try:
            shardfeed.load(sys.argv[3], workers=1, output="numpy")
        except shardfeed.Error as error:
            print(error)
    """
    output, _ = script(text, call, action, source("plain:ten")).communicate(timeout=60)
    assert f"seccomp blocks the system call {call}, which shardfeed needs" in output
