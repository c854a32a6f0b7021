"""Trainers survive and scale behind nginx and Traefik."""

import itertools
import json
import signal
import warnings

import pytest
import shardfeed
from certificates import Authority
from harness import cli, digests, held_worker, python_command, source, wait_until
from probes import ADMIN, metric
from proxies import nginx, traefik

OPTIONS = {"batch_size": 2, "shuffle": True, "output": "numpy"}
both = pytest.mark.parametrize("proxy", [nginx, traefik])


@pytest.fixture
def replica(start_server):
    def start(**env):
        arguments = source("replicas:Replica"), "--args", '{"length": 600}', "--workers", 1
        return start_server(*arguments, *ADMIN, env={"DELAY": "0.005", **env})

    return start


@both
def test_one_trainer_uses_every_backend_and_status_counts_them(replica, proxy, tmp_path):
    servers = [replica() for _ in range(3)]
    with proxy(tmp_path, [server.address for server in servers]) as address:
        loader = shardfeed.connect(address, **OPTIONS)
        epoch = digests(loader)
        assert all(metric(server, "sent_samples_total") > 60 for server in servers)
        assert len(loader.workers) == 3
        status = json.loads(cli("status", address, "--json", check=True).stdout)
        assert {one["pid"] for one in status["replicas"]} == {server.pid for server in servers}
        with pytest.raises(ValueError, match="a queue is kept on one server"):
            shardfeed.connect(address, queue="q")
    assert epoch == digests(servers[0].connect(**OPTIONS))


@both
def test_a_trainer_survives_a_replicas_death(replica, proxy, tmp_path, background):
    (gate := tmp_path / "gate").mkdir()
    doomed, other = replica(GATE=str(gate)), replica()
    with proxy(tmp_path, [doomed.address, other.address]) as address:
        epoch = background(digests, shardfeed.connect(address, **OPTIONS))
        held_worker(gate)
        doomed.stop(signal.SIGKILL)
        assert epoch.result(120) == digests(other.connect(**OPTIONS))


@both
def test_a_proxys_errors_are_an_outage_and_not_the_batchs_fault(
    replica, proxy, tmp_path, background
):
    server = replica(GATE=str(tmp_path), DELAY="0")
    with proxy(tmp_path, [server.address]) as address, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        epoch = background(digests, shardfeed.connect(address, **OPTIONS))
        held_worker(tmp_path)
        server.stop(signal.SIGKILL)
        # The warning comes after a second, and many more than twelve tries.
        wait_until(lambda: seen or epoch.done(), "the warning")
        (tmp_path / "open").touch()
        server.start()
        assert epoch.result(120) == digests(server.connect(**OPTIONS))
    assert "a proxy has answered 50" in str(seen[0].message)


@both
def test_a_replica_that_joins_is_used_in_mid_epoch(start_server, proxy, tmp_path):
    arguments = source("plain:Numbers"), "--args", '{"length": 1000000, "delay": 0.01}', *ADMIN
    first, late = (start_server(*arguments, "--workers", 1) for _ in range(2))
    late.stop()
    with proxy(tmp_path, [first.address, late.address]) as address:
        next(batches := iter(shardfeed.connect(address, **OPTIONS)))
        late.start()
        wait_until(lambda: next(batches) and metric(late, "sent_samples_total") > 0, "its use")


def test_a_slow_sample_outlasts_nginxs_idle_timeout(serve, tmp_path):
    server = serve("replicas:Straggling", *ADMIN, at=50, seconds=12)
    with nginx(tmp_path, [server.address], "grpc_read_timeout 9s;") as address:
        assert len(list(shardfeed.connect(address, **OPTIONS))) == 50
    assert server.status()["datasets"][0]["deaths"] == 0
    assert metric(server, "worker_busy_seconds_total") < 24


def test_a_consumer_that_dies_behind_a_proxy_loses_nothing(serve, tmp_path):
    queue = {"queue": "q", "ack": True, "output": "numpy"}
    with traefik(tmp_path, [serve("plain:ten").address]) as address:
        with pytest.raises(KeyError), shardfeed.connect(address, **queue) as loader:
            list(itertools.islice(loader, 3))
            raise KeyError
        rest = [batch["index"].item() for batch in shardfeed.connect(address, **queue)]
    assert sorted(rest) == list(range(2, 10))


def test_the_certificate_may_be_for_another_name_than_the_address(serve, tmp_path):
    authority = Authority(tmp_path)
    server = serve("plain:ten", *authority.issue("server", host="10.1.2.3").flags)
    with pytest.raises(shardfeed.Unauthenticated, match="or else pass tls_server_name"):
        server.connect(tls_ca=authority.pem)
    assert len(list(server.connect(tls_ca=authority.pem, tls_server_name="10.1.2.3"))) == 10
    for command in "status", "health", "read":
        flags = command, server.address, "--tls-ca", authority.pem, "--tls-server-name"
        assert [cli(*flags, name).returncode for name in ("10.1.2.3", "10.1.2.4")] == [0, 1]
    with pytest.raises(ValueError, match="tls_server_name needs tls_ca"):
        server.connect(tls_server_name="10.1.2.3")


def test_a_run_is_not_compared_with_an_ended_one_of_the_same_name(replica, spawn, tmp_path):
    rank = """
        import sys, warnings, shardfeed

        warnings.simplefilter("error", RuntimeWarning)
        job = {"job": "again", "rank": 0, "world_size": 2, "output": "numpy"}
        loader = shardfeed.connect(sys.argv[1], shuffle=True, seed=int(sys.argv[2]), **job)
        print(len(list(loader)))
    """
    with nginx(tmp_path, [replica().address]) as address:
        for seed in 1, 2:
            assert spawn(python_command(rank, address, seed)).communicate(timeout=60)[0] == "300\n"
