"""The programs in examples/, and what stock gRPC clients can do with a server."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import shardfeed
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import ROOT, digests, example_env, python_command, source, wait_gone, wait_until

FASHION = ROOT / "examples" / "fashion"
CLIENT = ROOT / "examples" / "grpc_client"


def fashion_folder():
    debian = "usr/share/datasets/fashion-mnist"
    for folder in (os.getenv("FASHION_MNIST"), f"/{debian}", ROOT / ".venv" / debian):
        if folder and os.path.isdir(folder):
            return str(folder)
    pytest.fail("Fashion-MNIST is missing: run tests/setup, or set FASHION_MNIST")


@pytest.fixture
def start_training(spawn):
    """Launches examples/fashion. Whatever it has started ends with the test."""
    trainings = []

    def start(server):
        command = [
            ROOT / "examples" / "launch",
            FASHION / "train.py",
            server.address,
            "--epochs",
            "3",
        ]
        trainings.append(spawn(command, env=example_env()))
        return trainings[-1]

    yield start
    for training in trainings:
        if training.poll() is None:
            for process in psutil.Process(training.pid).children(recursive=True):
                process.kill()


def results(training):
    """The rest of its `name: value` lines."""
    lines = training.stdout.read().splitlines()
    assert training.wait() == 0
    return dict(line.split(": ") for line in lines if ": " in line)


def await_line(process, start):
    assert any(line.startswith(start) for line in process.stdout), f"no line starts with {start}"


def hosts_of_sockets(pid):
    processes = psutil.Process(pid).children(recursive=True)
    sockets = [socket for process in processes for socket in process.net_connections()]
    return {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}


def kill_a_worker_in_mid_sample(observer):
    """Kills busy workers until the server reports that one of them was loading a sample."""

    def busy():
        pids = [worker.pid for worker in observer.workers]
        return [pid for pid in pids if psutil.Process(pid).status() == psutil.STATUS_RUNNING]

    def kill_one():
        pid = wait_until(busy, "a busy worker")[0]
        os.kill(pid, signal.SIGKILL)
        (death,) = wait_until(lambda: [d for d in observer.failures if d.pid == pid], "its report")
        assert death.signal == signal.SIGKILL
        return death.sample is not None

    wait_until(kill_one, "a death in mid-sample")


def test_fashion_training_learns_and_ends_with_the_same_weights_when_workers_are_killed(
    start_server, start_training
):
    sources = [f"python:{FASHION / 'data.py'}:{split}" for split in ("train", "test")]
    server = start_server(*sources, "--workers", 2, env={"FASHION_MNIST": fashion_folder()})

    quiet = results(start_training(server))
    assert float(quiet["test accuracy"]) > 0.8
    assert quiet["worker deaths survived"] == "0"

    with server.connect("train") as observer:
        training = start_training(server)
        # The ranks are the only readers, so a worker with a sample in hand is working for them.
        await_line(training, "epoch 0")
        assert hosts_of_sockets(training.pid) == {"127.0.0.1"}
        kill_a_worker_in_mid_sample(observer)
        kill_a_worker_in_mid_sample(observer)
        troubled = results(training)
        assert int(troubled["worker deaths survived"]) == len(observer.failures) >= 2

    assert troubled["weights"] == quiet["weights"]
    assert troubled["test accuracy"] == quiet["test accuracy"]


@pytest.fixture(scope="module")
def stock_env(tmp_path_factory):
    """An environment in which `shardfeed` is the generated stubs, and nothing of our package."""
    stubs = tmp_path_factory.mktemp("stubs")
    subprocess.run([CLIENT / "generate", stubs], env=example_env(), check=True)
    return {**os.environ, "PYTHONPATH": f"{stubs}:{CLIENT}"}


@pytest.fixture
def start_client(spawn, stock_env):
    """Runs a script with the example's `client` and a `channel`. It hands back by `send`."""
    prelude = """if True:
        import pickle, sys, client, grpc
        assert "shardfeed._native" not in sys.modules
        channel = grpc.insecure_channel(sys.argv[1])
        def send(value):
            pickle.dump(value, sys.stdout.buffer)
            sys.stdout.flush()
        exec(sys.argv[2])
    """

    def start(server, script):
        command = python_command(prelude, server.address, python_command(script)[-1])
        return spawn(command, env=stock_env, stdin=subprocess.PIPE, text=False)

    return start


def received(client):
    return pickle.load(client.stdout)


@pytest.mark.parametrize("width", [8, 3_000_000], ids=["small", "over the message limit"])
def test_the_stock_client_reads_the_epoch_that_connect_does(serve, start_client, width):
    server = serve("plain:Numbers", length=10, width=width)
    client = start_client(server, "send(list(client.batches(client.read(channel, 'Numbers', 4))))")

    batches = received(client)
    assert [batch["data"].shape for batch in batches] == [(4, width), (4, width), (2, width)]
    assert digests(batches) == digests(server.connect(batch_size=4))


def test_the_stock_client_decodes_every_kind_of_value(start_server, start_client, tmp_path):
    (tmp_path / "kinds.py").write_text(
        """if True:
        import collections, numpy as np
        Point = collections.namedtuple("Point", "x y")
        def collate(samples):
            return {
                "arrays": [np.array(1.5, "f2"), np.zeros((0, 3), "i2"), np.eye(3, dtype=bool)],
                "plain": (None, True, -7, 0.25, "text", "file-\\udcff", b"\\x00bytes"),
                "named": Point(1, np.arange(3)),
                5: [],
            }
        """
    )
    server = start_server(source("plain:ten"), "--collate", f"python:{tmp_path}/kinds.py:collate")
    client = start_client(server, "send(list(client.batches(client.read(channel, 'ten', 10))))")

    (expected,) = server.connect(batch_size=10)
    expected["named"] = expected["named"]._asdict()
    assert digests(received(client)) == digests([expected])


def test_the_stock_client_drops_a_batch_that_starts_over(serve, start_client):
    # The buffer has room for one batch, and a batch is far more than the connection takes unread.
    server = serve("plain:Numbers", "--buffer", "80MiB", length=2, width=64 << 20)
    client = start_client(
        server,
        """
        starts = []
        def stalling(responses):
            for response in responses:
                if response.HasField("batch"):
                    starts.append(response.batch.index)
                    if len(starts) == 1:
                        send("stalled")
                        sys.stdin.read()
                yield response
        send((list(client.batches(stalling(client.read(channel, "Numbers", 1)))), starts))
        """,
    )
    assert received(client) == "stalled"
    expected = digests(server.connect(batch_size=1))
    client.stdin.close()

    batches, starts = received(client)
    assert starts == [0, 0, 1]
    assert digests(batches) == expected


def kill_the_held_worker(folder):
    held = folder / "held"
    wait_until(held.exists, "a worker to reach the gate")
    pid = int(held.read_text())
    held.unlink()
    os.kill(pid, signal.SIGKILL)
    wait_gone([pid])
    return pid


def test_the_stock_client_finds_a_death_in_the_status_details(serve, start_client, tmp_path):
    server = serve("plain:Gated", "--retries", 0, folder=tmp_path, at=9, length=20)
    client = start_client(
        server,
        """
        batches = []
        try:
            for batch in client.batches(client.read(channel, "Gated", 4)):
                batches.append(batch)
        except grpc.RpcError as error:
            fields = client.death_in(error).ListFields()
            death = {field.name: value for field, value in fields if field.name != "id"}
            send((batches, error.code().name, death))
        """,
    )
    pid = kill_the_held_worker(tmp_path)
    batches, code, death = received(client)
    assert code == "ABORTED"
    assert (death["pid"], death["signal_name"], death["sample"]) == (pid, "SIGKILL", 9)

    expected = []
    with ThreadPoolExecutor() as threads, pytest.raises(shardfeed.WorkerDied) as raised:
        threads.submit(kill_the_held_worker, tmp_path)
        expected.extend(server.connect(batch_size=4))
    assert len(batches) == 2
    assert digests(batches) == digests(expected)
    for name in ("host", "signal", "signal_name", "sample", "attempts", "hint"):
        assert death[name] == getattr(raised.value, name)


def test_the_stock_clients_command_prints_batches_and_errors(serve, stock_env):
    server = serve("plain:ten")

    def run(dataset):
        command = [sys.executable, CLIENT / "client.py", server.address, dataset, "6"]
        return subprocess.run(command, env=stock_env, capture_output=True, text=True, timeout=60)

    assert run("ten").stdout.splitlines() == [
        "{'index': int64[6], 'draws': float64[6, 2], 'data': uint8[6, 8]}",
        "{'index': int64[4], 'draws': float64[4, 2], 'data': uint8[4, 8]}",
    ]
    unknown = run("eleven")
    assert unknown.returncode == 1
    assert "NOT_FOUND: " in unknown.stderr


def test_stock_health_checks_know_the_server_and_each_dataset(serve):
    with grpc.insecure_channel(serve("plain:ten").address) as channel:

        def check(name):
            return HealthStub(channel).Check(HealthCheckRequest(service=name), timeout=60).status

        wait_until(lambda: check("") == HealthCheckResponse.SERVING, "the server to be healthy")
        assert check("ten") == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as raised:
            check("eleven")
        assert raised.value.code() == grpc.StatusCode.NOT_FOUND


def test_reflection_is_enough_to_read_a_batch(serve):
    with grpc.insecure_channel(serve("plain:ten").address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"shardfeed.v1.FeedService", "grpc.health.v1.Health"} <= {*database.get_services()}

        pool = DescriptorPool(database)
        method = pool.FindServiceByName("shardfeed.v1.FeedService").FindMethodByName("Read")
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        node = GetMessageClass(pool.FindMessageTypeByName("shardfeed.v1.Node"))
        read = channel.unary_stream(
            "/shardfeed.v1.FeedService/Read", request.SerializeToString, response.FromString
        )
        first, last = read(request(dataset="ten", batch_size=10), timeout=60)

    root = node.FromString(first.batch.data[first.batch.layout_offset :])
    assert [key.text for key in root.mapping.keys] == ["index", "draws", "data"]
    assert last.end.batches == 1
