"""Servers that restart, are absent, or are not what the client expects."""

import signal
import socket
import warnings

import pytest
import shardfeed
from certificates import Authority
from harness import digests, held_worker, python_command, source

OPTIONS = {"batch_size": 4, "shuffle": True}
LARGE = {"length": 400, "width": 256 << 10}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("in_order", [True, False])
def test_a_restart_in_mid_stream_changes_nothing(serve, how, in_order):
    server = serve("plain:Numbers", **LARGE)
    expected, got = digests(server.connect(**OPTIONS)), []
    for step, batch in enumerate(server.connect(in_order=in_order, **OPTIONS)):
        got += digests([batch])
        if step in (3, 50):
            assert server.stop(how) == (0 if how == signal.SIGTERM else -9)
            server.start()
    assert got == expected if in_order else sorted(got) == sorted(expected)


def test_on_sigterm_it_turns_not_ready_and_exits_though_a_trainer_has_stalled(serve):
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    server = serve("plain:Numbers", **LARGE)
    stalled = iter(server.connect(**OPTIONS))
    next(stalled)
    with grpc.insecure_channel(server.address) as channel:
        answers = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(answers).status == health_pb2.HealthCheckResponse.SERVING
        server.process.terminate()
        while (status := next(answers).status) == health_pb2.HealthCheckResponse.SERVING:
            pass
        assert status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.process.wait(5) == 0


def test_a_restart_with_other_data_is_refused(serve):
    server = serve("plain:Numbers", **LARGE)
    batches = iter(server.connect(**OPTIONS))
    next(batches)
    server.stop()
    server.arguments += ["--version", "2"]
    server.start()
    with pytest.raises(shardfeed.StateMismatch, match="has changed"):
        list(batches)


def test_the_next_address_takes_over(serve):
    first, second = serve("plain:Numbers", **LARGE), serve("plain:Numbers", **LARGE)
    batches = iter(shardfeed.connect([first.address, second.address], output="numpy", **OPTIONS))
    got = digests([next(batches)])
    first.stop(signal.SIGKILL)
    assert got + digests(batches) == digests(second.connect(**OPTIONS))


@pytest.fixture
def unused():
    """A socket that holds a port and does not listen yet."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def address_of(server):
    return "{}:{}".format(*server.getsockname())


@pytest.mark.parametrize(("listens", "cause"), [(False, "Connection refused"), (True, "no answer")])
def test_an_absent_or_silent_server_gives_a_warning_and_then_the_cause(unused, listens, cause):
    if listens:
        unused.listen()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with pytest.raises(shardfeed.Unavailable, match=f"{address_of(unused)}: {cause}"):
            shardfeed.connect(address_of(unused), reconnect_timeout=7)
    assert [cause in str(warning.message) for warning in warned] == [True]


def test_a_server_that_starts_late_is_waited_for(start_server, background, tmp_path):
    connecting = background(shardfeed.connect, f"unix:{tmp_path}/s")
    start_server(source("plain:ten"), listen=f"unix:{tmp_path}/s")
    assert connecting.result(60).samples == 10


def test_a_wrong_or_missing_name_lists_those_that_exist(start_server):
    server = start_server(
        f"train={source('plain:ten')}", f"val={source('plain:ten')}", "--workers", 1
    )
    for name in ("trian", None):
        with pytest.raises(shardfeed.DatasetError, match='"train", "val"'):
            server.connect(name, reconnect_timeout=3600)


@pytest.mark.parametrize("address", ["localhost", "", "http://localhost:1", "a:1/b", "unix:", []])
def test_a_malformed_address_is_refused_at_once(address):
    with pytest.raises(ValueError, match="address"):
        shardfeed.connect(address)


def test_tls_and_plaintext_tell_each_other_apart_at_once(serve, tmp_path):
    authority = Authority(tmp_path)
    secured, plain = serve("plain:ten", *authority.issue("server").flags), serve("plain:ten")
    assert len(list(secured.connect(tls_ca=authority.pem))) == 10
    with pytest.raises(shardfeed.Unavailable, match="speaks TLS, and this client does not"):
        secured.connect(reconnect_timeout=3600)
    with pytest.raises(shardfeed.Unavailable, match="does not speak TLS"):
        plain.connect(tls_ca=authority.pem, reconnect_timeout=3600)
    with pytest.raises(shardfeed.Unauthenticated, match="certificate"):
        secured.connect(tls_ca=Authority(tmp_path, "other").pem)
    with pytest.raises(ValueError, match="absent"):
        secured.connect(tls_ca=tmp_path / "absent.pem")


def test_ctrl_c_interrupts_a_wait_and_loses_nothing(serve, spawn, tmp_path):
    server = serve("plain:Gated", folder=tmp_path, at=0, length=3)
    script = """
        import pathlib, shardfeed, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        batches = iter(shardfeed.connect(sys.argv[1], batch_size=None, output="numpy"))
        try:
            next(batches)
        except KeyboardInterrupt:
            pathlib.Path(sys.argv[2], "open").touch()
            print([sample["index"] for sample in batches])
    """
    trainer = spawn(python_command(script, server.address, tmp_path))
    held_worker(tmp_path)
    trainer.send_signal(signal.SIGINT)
    assert trainer.stdout.read() == "[0, 1, 2]\n"


def test_closing_ends_a_wait_on_another_thread(serve, background, tmp_path):
    with serve("plain:Gated", folder=tmp_path, at=0).connect() as loader:
        reading = background(list, loader)
        held_worker(tmp_path)
    with pytest.raises(shardfeed.Error, match="closed"):
        reading.result(60)
    assert loader.state_dict()["position"] == 0
