"""Changing a running server: SIGHUP, `required` and `--check`."""

import itertools
import signal

import pytest
import shardfeed
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from harness import cli, descendants, digests, source, wait_gone, wait_until
from probes import ADMIN, channel_to, get, metric

OPTIONS = {"batch_size": 4, "shuffle": True}
# Far more than a trainer fetches ahead.
LONG = "args = { length = 1000, width = 100000 }"


def table(name, dataset="plain:Numbers", more="", workers=1):
    return f'[datasets.{name}]\nsource = "{source(dataset)}"\nworkers = {workers}\n{more}\n'


@pytest.fixture
def served(start_server, tmp_path):
    """Starts a server of these tables, with a method `reload` that takes others."""
    path = tmp_path / "feed.toml"

    def start(*tables, flags=(), **options):
        path.write_text("".join(tables))
        server = start_server("--config", path, *ADMIN, *flags, **options)

        def reload(*tables, until="read the config again"):
            path.write_text("".join(tables))
            before = server.log.count(until)
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: server.log.count(until) > before, until)

        server.reload = reload
        return server

    return start


def pids(loader):
    return [worker.pid for worker in loader.workers]


def test_a_reload_adds_a_dataset_and_leaves_the_others_alone(served, tmp_path):
    server = served(train := table("train", more=LONG))
    expected, loader = digests(server.connect(**OPTIONS)), server.connect(**OPTIONS)
    batches, workers = iter(loader), pids(loader)
    got = digests(itertools.islice(batches, 5))

    server.reload(
        train, table("new", "starting:slow", f'required = true\nargs = {{ folder = "{tmp_path}" }}')
    )
    assert get(server, "/readyz") == (200, "new: starting\ntrain: ready\n")
    (tmp_path / "open").touch()
    assert list(server.connect("new"))
    assert got + digests(batches) == expected
    assert pids(loader) == workers


def test_a_trainer_goes_on_through_a_change_of_its_datasets_workers(served):
    server = served(table("train", more=LONG))
    expected, loader = digests(server.connect(**OPTIONS)), server.connect(**OPTIONS)
    batches, old = iter(loader), descendants(server.pid)
    got = digests(itertools.islice(batches, 5))
    server.reload(table("train", more=LONG, workers=3), until='"train" is ready')
    assert got + digests(batches) == expected
    assert len(loader.workers) == 3
    wait_gone(old)


@pytest.mark.parametrize(
    ("change", "logged"),
    [
        ("[datasets.train", "keeping the old config"),
        (table("train", more="wokers = 2"), 'did you mean "workers"'),
        ("", "there is nothing to serve"),
        (table("train", "plain:Nmbers"), 'the reload of "train" has failed, so it stays as it was'),
        (table("train", "replicas:broken"), "so it stays as it was"),
    ],
)
def test_a_bad_config_or_a_failed_build_keeps_the_old_dataset(served, change, logged):
    server = served(good := table("train"))
    loader = server.connect()
    workers, processes = pids(loader), descendants(server.pid)
    server.reload(change, until=logged)
    assert metric(server, "reload_failures_total") == 1
    assert get(server, "/readyz") == (200, "train: ready\n")
    wait_until(lambda: descendants(server.pid) == processes, "the failed build to go")
    server.reload(good)
    assert (len(list(loader)), pids(loader)) == (100, workers)


def test_the_old_dataset_serves_while_the_new_is_built_and_a_later_reload_wins(served, tmp_path):
    server = served(table("train"))
    server.reload(table("train", "starting:slow", f'args = {{ folder = "{tmp_path}" }}'))
    assert len(list(server.connect())) == 100
    server.reload(table("train", "plain:ten"), until='"train" is ready')
    assert len(list(server.connect())) == 10
    wait_until(lambda: len(descendants(server.pid)) == 3, "one keeper, template and worker")


@pytest.mark.parametrize(
    ("tables", "error"),
    [
        ([table("train", more=f'{LONG}\nversion = "2"')], shardfeed.StateMismatch),
        ([table("other", "plain:ten")], shardfeed.DatasetError),
    ],
)
def test_a_trainer_never_gets_other_data_from_a_reload(served, tables, error):
    server = served(table("train", more=LONG))
    next(batches := iter(server.connect("train", **OPTIONS)))
    server.reload(*tables, until=" is ready")
    with pytest.raises(error):
        list(batches)


def test_a_server_option_needs_a_restart_and_no_config_is_no_harm(served, serve):
    server = served(train := table("train"))
    server.reload('buffer = "1MiB"\n', train)
    server.wait_logged("the change to buffer needs a restart")

    plain = serve("plain:ten")
    plain.process.send_signal(signal.SIGHUP)
    plain.wait_logged("read the config again")
    assert len(list(plain.connect())) == 10


def test_health_watch_follows_a_name_that_comes_and_goes(served):
    server = served(train := table("train"))
    with channel_to(server) as channel:
        answers = HealthStub(channel).Watch(HealthCheckRequest(service="new"), timeout=120)
        statuses = (answer.status for answer in answers)
        assert next(statuses) == HealthCheckResponse.SERVICE_UNKNOWN
        server.reload(train, table("new"))
        assert HealthCheckResponse.SERVING in itertools.islice(statuses, 2)
        server.reload(train)
        assert next(statuses) == HealthCheckResponse.SERVICE_UNKNOWN


@pytest.mark.parametrize(
    ("key", "flags", "code"),
    [
        ("", (), 200),
        ("required = true", (), 503),
        ("", ["--required"], 503),
        ("required = false", ["--required"], 200),
    ],
)
def test_a_required_dataset_with_a_typo_keeps_the_server_unready(served, key, flags, code):
    server = served(good := table("good"), table("typo", "plain:Nmbers", key), flags=flags)
    assert get(server, "/readyz") == (code, "good: ready\ntypo: failed\n")
    assert cli("health", server.address).returncode == (code != 200)
    server.reload(good, table("typo", more=key), until='"typo" is ready')
    assert get(server, "/readyz")[0] == 200


def test_check_builds_and_loads_each_dataset_and_binds_nothing(served, tmp_path):
    (tmp_path / "rows.csv").write_text("a\n1\n2\n")
    good = [
        table("map"),
        table("stream", "streams:Stream"),
        '[datasets.rows]\nsource = "rows.csv"\n',
    ]
    server = served(*good)
    path = tmp_path / "feed.toml"
    passed = cli("serve", "--config", path, "--check", "--listen", server.address)
    assert (passed.returncode, passed.stdout) == (
        0,
        "map: ok, 100 samples\nrows: ok, 2 samples\nstream: ok, iterable in 1 lanes\n",
    )

    (tmp_path / "open").touch()
    raising = table("raising", "replicas:Logged", f'args = {{ folder = "{tmp_path}", bad = 0 }}')
    path.write_text("".join([*good, table("typo", "plain:Nmbers"), raising]))
    failed = cli("serve", "--config", path, "--check")
    assert failed.returncode == 1
    assert 'raising: failed: sample 0 of "raising" raised ValueError: a bad sample' in failed.stdout
    assert "typo: failed: " in failed.stdout and "map: ok" in failed.stdout
    assert 'error: cannot serve "raising", "typo"' in failed.stderr
