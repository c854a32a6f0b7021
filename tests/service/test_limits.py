"""Clients that ask for too much are refused, and the others carry on."""

import math
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

import psutil
import pytest
import shardfeed
from certificates import Authority
from harness import flat, indices, source, wait_until
from probes import (
    ADMIN,
    DESCRIBE,
    READ,
    admin_address,
    after_shell,
    call,
    channel_to,
    get,
    is_serving,
    metric,
    metrics,
    outcome,
    read_request,
)

ONE_WORKER = "--workers", 1
WATCH = "/grpc.health.v1.Health/Watch"
MOST = 2**64 - 1


@pytest.fixture
def stack():
    with ExitStack() as exits:
        yield exits


@pytest.fixture
def dial(stack):
    """Opens a bare connection, and sends it these bytes."""

    def start(address, data=b""):
        connection = stack.enter_context(socket.create_connection(address.split(":"), timeout=60))
        connection.sendall(data)
        return connection

    return start


def wait_closed(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass


@contextmanager
def mostly_idle(server):
    """A listener that spins takes a whole processor."""
    process = psutil.Process(server.pid)
    used, start = sum(process.cpu_times()[:2]), time.monotonic()
    yield
    assert sum(process.cpu_times()[:2]) - used < 0.1 + 0.3 * (time.monotonic() - start)


def reads_an_epoch(loader):
    return flat(indices(loader)) == list(range(loader.samples))


def test_failed_and_silent_handshakes_are_closed_and_hold_nobody_up(serve, dial, tmp_path, recwarn):
    authority = Authority(tmp_path)
    secured = serve("plain:ten", *ONE_WORKER, *ADMIN, *authority.issue("server").flags)
    plain = serve("plain:ten", *ONE_WORKER)
    trainers = [secured.connect(tls_ca=authority.pem), plain.connect()]
    half_a_hello, half_a_preface = b"\x16\x03\x01\x02\x00\x01", b"PRI * HTTP/2.0\r\n"
    silent = [
        *(dial(secured.address, data) for data in [b"", half_a_hello] * 10),
        *(dial(plain.address, data) for data in (b"", half_a_preface)),
        *(dial(admin_address(secured), data) for data in (b"", b"GET /healthz HT")),
    ]
    for garbage in [b"GET / HTTP/1.1\r\nHost: feed\r\n\r\n", bytes(range(256))] * 10:
        wait_closed(dial(secured.address, garbage))
        wait_closed(dial(plain.address, garbage))
    assert metric(secured, "refusals_total", reason="handshake") >= 20
    assert all(map(reads_an_epoch, [*trainers, secured.connect(tls_ca=authority.pem)]))
    with channel_to(secured, authority.pem) as channel:
        assert is_serving(channel)

    with mostly_idle(secured), mostly_idle(plain):
        for connection in silent:
            wait_closed(connection)
    assert all(map(reads_an_epoch, trainers))
    assert [one.message for one in recwarn if one.category is RuntimeWarning] == []
    assert 0 < secured.log.count("refused") < 20, "each refusal has a line of the log"


@pytest.fixture
def cramped(start_server):
    """A server with descriptors for 16 connections."""
    prefix = after_shell(f"ulimit -n {16 + 32 + 2 * 8}")
    return start_server(source("plain:ten"), *ONE_WORKER, *ADMIN, prefix=prefix)


def test_idle_connections_cannot_crowd_out_trainers_probes_or_new_workers(cramped, dial):
    running = cramped.connect()
    (worker,) = running.workers
    for address in [cramped.address, admin_address(cramped)] * 75:
        dial(address)
    wait_until(lambda: metric(cramped, "refusals_total", reason="connections") >= 150 - 16)
    assert metric(cramped, "connections") < 32

    os.kill(worker.pid, signal.SIGKILL)
    assert reads_an_epoch(running) and reads_an_epoch(cramped.connect())
    assert get(cramped, "/readyz")[0] == 200
    with channel_to(cramped) as channel:
        assert is_serving(channel)
    assert "Too many open files" not in cramped.log


def test_a_server_that_is_full_of_trainers_has_the_next_one_wait(cramped, background):
    trainers = [cramped.connect() for _ in range(12)]
    waiting = background(cramped.connect)
    cramped.wait_logged("ulimit -n")
    assert all(map(reads_an_epoch, trainers))
    assert not waiting.done()
    # Were it to fail its liveness probe, it would be restarted for being in demand.
    assert get(cramped, "/healthz")[0] == 200
    trainers.pop().close()
    assert reads_an_epoch(waiting.result(60))


def test_the_listener_does_not_spin_while_it_cannot_accept(serve):
    server = serve("plain:ten", *ONE_WORKER)
    running, process = server.connect(), psutil.Process(server.pid)
    assert reads_an_epoch(running)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    with mostly_idle(server), pytest.raises(shardfeed.Unavailable, match="no answer"):
        server.connect(reconnect_timeout=0)
    assert server.log.count("cannot accept") == 1
    assert len(running.workers) == 1
    process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert reads_an_epoch(running) and reads_an_epoch(server.connect())


def test_max_calls_holds_while_bodies_stream(serve, background, stack):
    flags = *ADMIN, "--max-calls", 4, "--buffer", "16MiB"
    server = serve("plain:Numbers", *flags, length=10**9, width=1 << 20)
    running = iter(stack.enter_context(server.connect()))
    next(running)
    channels = [stack.enter_context(channel_to(server)) for _ in range(5)]
    flood = [call(channel, READ, read_request(batch_size=1)) for channel in channels * 20]
    assert sorted(map(outcome, flood)) == ["OK"] * 3 + ["RESOURCE_EXHAUSTED"] * 97
    assert outcome(call(channels[0], DESCRIBE)) == "RESOURCE_EXHAUSTED"
    assert metric(server, "refusals_total", reason="calls") == 98

    # More than it can have fetched ahead.
    assert flat(indices(islice(running, 64))) == list(range(1, 65))
    assert metric(server, "reads") == 4
    assert all(map(is_serving, channels))
    waiting = background(server.connect)
    with pytest.raises(shardfeed.Unavailable, match="max_calls"):
        server.connect(reconnect_timeout=0.2)
    for responses in flood:
        responses.cancel()
    assert indices(islice(stack.enter_context(waiting.result(60)), 2)) == [[0], [1]]


def test_one_connection_has_256_calls_and_8_for_health(serve, stack, tmp_path):
    server = serve("plain:Gated", *ONE_WORKER, *ADMIN, folder=tmp_path, at=0, length=1)
    greedy, other = (stack.enter_context(channel_to(server)) for _ in range(2))
    reads = [call(greedy, READ, read_request(batch_size=1)) for _ in range(300)]
    wait_until(lambda: sum(responses.done() for responses in reads) == 44, "the refusals")
    watches = [call(greedy, WATCH) for _ in range(10)]
    assert sorted(map(outcome, watches)) == ["OK"] * 8 + ["RESOURCE_EXHAUSTED"] * 2
    assert is_serving(other) and outcome(call(other, DESCRIBE)) == "OK"
    (tmp_path / "open").touch()
    assert sorted(map(outcome, reads)) == ["OK"] * 256 + ["RESOURCE_EXHAUSTED"] * 44


def test_absurd_requests_are_refused_and_harm_nothing(serve, stack):
    server = serve("plain:ten", *ONE_WORKER, *ADMIN)
    running, channel = server.connect(), stack.enter_context(channel_to(server))
    run = {"first": 0, "size": 1, "stride": 1, "count": 1}
    invalid = [
        {},
        {"batch_size": MOST},
        {"batch_size": 4_194_305},
        {"batch_size": 1, "runs": [run]},
        {"batch_size": 2, "uncollated": True},
        {"batch_size": 1, "shuffled": {"version": 2**32 - 1}},
        {"batch_size": 1, "queue": {"name": "q" * 257}},
        {"runs": [run] * 1025},
        {"runs": [run | {"size": 0}]},
        {"runs": [run | {"size": MOST}]},
        {"runs": [run | {"first": MOST, "size": 2}]},
        {"runs": [run | {"stride": MOST, "count": MOST}]},
        {"runs": [run | {"stride": 0, "count": MOST}] * 2},
    ]
    for fields in invalid:
        assert outcome(call(channel, READ, read_request(**fields))) == "INVALID_ARGUMENT", fields
    for size, code in {60_000: "NOT_FOUND", 70_000: "OUT_OF_RANGE", 2**23: "OUT_OF_RANGE"}.items():
        assert outcome(call(channel, READ, read_request(dataset="d" * size))) == code, size
    assert outcome(call(channel, "/shardfeed.v1.FeedService/Write")) == "UNIMPLEMENTED"
    assert outcome(call(channel, DESCRIBE, padding="p" * 20_000)) != "OK"

    # gRPC's own status for a request that cannot be parsed is INTERNAL.
    draw = random.Random(0)
    garbage = {outcome(call(channel, READ, draw.randbytes(size))) for size in range(1, 200)}
    assert garbage <= {"INTERNAL", "INVALID_ARGUMENT", "NOT_FOUND"}

    for value in (math.nan, math.inf, -1, 1e300):
        times = {"seconds": value, "waited_seconds": value}
        request = read_request(batch_size=10, seed=MOST, epoch=MOST, trainer=times)
        assert outcome(call(channel, READ, request)) == "OK"
    total = metrics(server)
    assert 0 <= total("trainer_wait_seconds_total") <= total("trainer_seconds_total") < 1000

    assert is_serving(channel) and reads_an_epoch(running)
    assert running.failures == []


def test_an_absurd_deal_is_refused(serve, stack):
    channel = stack.enter_context(channel_to(serve("streams:Stream", *ONE_WORKER)))
    deals = [{"world_size": 2**32 - 1}, {"rank": 2, "world_size": 2}, {"rank": 1, "world_size": 2}]
    outcomes = [outcome(call(channel, READ, read_request(batch_size=1, deal=one))) for one in deals]
    assert outcomes == ["INVALID_ARGUMENT", "INVALID_ARGUMENT", "OK"]


def test_the_admin_port_refuses_what_is_no_probe(serve, dial):
    server = serve("plain:ten", *ONE_WORKER, *ADMIN)
    requests = {
        b"GET /absent HTTP/1.1\r\n\r\n": b"404",
        b"POST /metrics HTTP/1.1\r\nContent-Length: 1000000000000\r\n\r\n": b"405",
        b"GET /healthz HTTP/1.1\r\nPadding: " + b"p" * 20_000: b"431",
        bytes(range(256)): b"400",
    }
    for request, status in requests.items():
        assert dial(admin_address(server), request).recv(1024).split()[1] == status
    assert get(server, "/healthz")[0] == 200


def test_a_batch_above_max_batch_size_or_the_memory_is_refused(serve, stack, tmp_path):
    # If such a batch were begun, the gate would stop it before it took any memory.
    flags = *ONE_WORKER, "--max-batch-size", 4_000_000
    server = serve("plain:Gated", *flags, folder=tmp_path, at=1, length=10**7, width=8 << 20)
    channel = stack.enter_context(channel_to(server))
    assert list(call(channel, READ, read_request(runs=[{"size": 1, "count": 1}])))
    for size, cause in {4_000_001: "max_batch_size", 4_000_000: "memory"}.items():
        with pytest.raises(ValueError, match=cause):
            next(iter(server.connect(batch_size=size)))


def test_256_trainers_share_a_small_buffer_while_health_is_answered(serve, stack):
    trainers, length = 256, 256 * 8
    server = serve("plain:Numbers", *ADMIN, "--buffer", "2MiB", length=length, width=16 << 10)
    channel, together = stack.enter_context(channel_to(server)), threading.Barrier(trainers)

    def train(rank):
        with server.connect(batch_size=2, shuffle=True, rank=rank, world_size=trainers) as loader:
            together.wait(120)
            return flat(indices(loader))

    with ThreadPoolExecutor(trainers) as threads:
        passes, buffered = [threads.submit(train, rank) for rank in range(trainers)], []
        while not all(one.done() for one in passes):
            assert is_serving(channel)
            buffered.append(metric(server, "buffer_bytes"))
    assert sorted(flat(one.result() for one in passes)) == list(range(length))
    assert max(buffered) <= 2 << 20
