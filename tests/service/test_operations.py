"""What an orchestrator and a monitor see: probes, metrics, logs, settings and PID 1."""

import json
import os
import signal
import subprocess
import time
from importlib.metadata import version

import psutil
import pytest
import shardfeed
from certificates import Authority
from harness import COMMAND, cli, descendants, held_worker, source, wait_until
from probes import (
    ADMIN,
    DESCRIBE,
    READ,
    admin_address,
    after_shell,
    call,
    channel_to,
    get,
    in_namespaces,
    is_serving,
    metric,
    metrics,
    outcome,
    read_request,
)

ONE_WORKER = "--workers", 1
TEN, BROKEN = source("plain:ten"), source("replicas:broken")


def probes(server):
    """Liveness, readiness, and the exit status of `shardfeed health` on the admin port."""
    health = cli("health", f"http://{admin_address(server)}")
    return get(server, "/healthz")[0], get(server, "/readyz")[0], health.returncode


def test_a_slow_build_is_alive_but_not_ready(start_server, tmp_path):
    (config := tmp_path / "shardfeed.toml").write_text(
        f"""
        [datasets.quick]
        source = "{TEN}"
        [datasets.slow]
        source = "{source("starting:slow")}"
        args = {{ folder = "{tmp_path}" }}
        """
    )
    server = start_server("--config", config, *ONE_WORKER, *ADMIN, wait=False)
    wait_until(lambda: metric(server, "dataset_ready", dataset="quick"), "the quick dataset")
    assert probes(server) == (200, 503, 1)
    assert "slow: starting" in get(server, "/readyz")[1]
    assert metric(server, "dataset_ready", dataset="slow") == 0

    (tmp_path / "open").touch()
    assert server.process.stdout.readline().startswith("listening on ")
    assert server.process.stdout.readline() == f"admin on {admin_address(server)}\n"
    assert probes(server) == (200, 200, 0)


def test_a_failed_dataset_does_not_take_the_other_down(start_server):
    server = start_server(f"good={TEN}", f"bad={BROKEN}", *ONE_WORKER, *ADMIN)
    assert probes(server) == (200, 200, 0)
    body = get(server, "/readyz")[1]
    assert sorted(body.splitlines()) == ["bad: failed", "good: ready"]
    assert [metric(server, "dataset_ready", dataset=name) for name in ("good", "bad")] == [1, 0]
    with channel_to(server) as channel:
        assert [is_serving(channel, name) for name in ("", "good", "bad")] == [True, True, False]
    assert len(list(server.connect("good"))) == 10
    with pytest.raises(shardfeed.DatasetError, match="index is missing"):
        server.connect("bad")


def test_with_only_a_failed_dataset_it_is_alive_but_not_ready(start_server):
    server = start_server(BROKEN, *ONE_WORKER, *ADMIN, wait=False)
    wait_until(lambda: "failed" in get(server, "/readyz")[1], "the build to fail")
    assert probes(server) == (200, 503, 1)


def test_on_sigterm_it_is_alive_but_not_ready_and_ends_its_reads(serve, tmp_path):
    flags = *ONE_WORKER, *ADMIN, "--grace", "50s"
    server = serve("replicas:Stubborn", *flags, folder=tmp_path, at=0)
    with channel_to(server) as channel:
        reading = call(channel, READ, read_request(batch_size=1))
        held_worker(tmp_path)
        server.process.terminate()
        assert outcome(reading) == "UNAVAILABLE"
    assert probes(server) == (200, 503, 1)
    (tmp_path / "open").touch()
    assert server.process.wait(60) == 0
    gone = cli("health", f"http://{admin_address(server)}")
    assert (gone.returncode, "cannot reach" in gone.stderr) == (1, True)


def test_the_metrics_count_what_each_dataset_has_sent(start_server):
    numbers, args = source("plain:Numbers"), json.dumps({"width": 1000, "delay": 0.002})
    flags = "--workers", 2, "--args", args, "--buffer", "3MiB", *ADMIN
    server = start_server(f"read={numbers}", f"unread={numbers}", *flags)
    with server.connect("read", batch_size=8) as loader:
        assert len([*loader, *loader]) == 26
        assert metric(server, "connections") >= 2
    wait_until(lambda: metric(server, "reads") == metric(server, "buffer_bytes") == 0)
    wait_until(lambda: metric(server, "workers", dataset="read") == 2, "both workers")

    total = metrics(server)
    assert (total("sent_samples_total", dataset="read"), total("sent_batches_total")) == (200, 26)
    assert 200 * 1000 < total("sent_bytes_total", dataset="read") < 200 * 2000
    assert total("worker_busy_seconds_total", dataset="read") >= 200 * 0.002
    for name in ("sent_samples", "sent_bytes", "worker_busy_seconds", "trainer_seconds"):
        assert total(f"{name}_total", dataset="unread") == 0
    assert total("buffer_limit_bytes") == 3 << 20
    assert total("build_info", version=version("shardfeed")) == 1
    assert total("deaths_total") == total("refusals_total") == 0


def test_deaths_are_counted_by_signal_and_cause(serve):
    flags = *ONE_WORKER, *ADMIN, "--retries", 0
    faults = {0: "segv", 2: "segv", 4: "abort", 6: "exit3"}
    server = serve("faulty:Faulty", *flags, faults=faults, length=8)
    assert len(list(server.connect(batch_size=2, on_error="skip"))) == 4
    total, names = metrics(server), ("SIGSEGV", "SIGABRT", "none")
    assert [total("deaths_total", signal=name, cause="other") for name in names] == [2, 1, 1]
    assert total("deaths_total", dataset="Faulty") == 4

    server = serve(
        "faulty:Faulty", *flags, "--sample-timeout", "100ms", faults={0: "sleep"}, length=1
    )
    with pytest.raises(shardfeed.WorkerDied):
        list(server.connect())
    assert metric(server, "deaths_total", cause="timed_out") == metric(server, "deaths_total") == 1


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("slow", ["dataset", "trainer"])
def test_trainer_wait_rises_for_a_slow_dataset_and_not_a_slow_trainer(
    serve, background, slow, replicas
):
    # Its batches are large, so that a trainer soon has all that it may fetch ahead.
    args = {"length": 10**6, "width": 2 << 20} if slow == "trainer" else {"delay": 0.05}
    flags = *ONE_WORKER, *ADMIN, "--buffer", "16MiB"
    servers = [serve("plain:Numbers", *flags, **{"length": 10**6} | args) for _ in range(replicas)]
    start = time.monotonic()

    def times():
        totals = [metrics(server) for server in servers]
        names = "trainer_seconds_total", "trainer_wait_seconds_total"
        return [sum(total(name) for total in totals) for name in names]

    def train(loader):
        for _ in loader:
            time.sleep(0.1 if slow == "trainer" else 0)

    def shows_who_is_slow():
        seconds, waited = times()
        assert waited <= seconds < 1.25 * (time.monotonic() - start)
        # The first batches are waited for in any case, and weigh less as the pass goes on.
        return seconds > 1 and (
            waited / seconds < 0.3 if slow == "trainer" else waited / seconds > 0.7
        )

    with shardfeed.connect([server.address for server in servers], output="numpy") as loader:
        background(train, loader)
        wait_until(shows_who_is_slow, f"the waiting share of a slow {slow}")


def json_lines(log):
    records = [json.loads(line) for line in log.splitlines()]
    assert all({"timestamp", "level", "message"} <= record.keys() for record in records)
    return records


def test_every_line_of_a_json_log_is_an_object(start_server, tmp_path):
    (config := tmp_path / "shardfeed.toml").write_text(
        f"""
        [datasets.talking]
        source = "{source("replicas:Talking")}"
        args = {{ faults = {{ 3 = "abort" }} }}
        [datasets.broken]
        source = "{BROKEN}"
        """
    )
    server = start_server("--config", config, *ONE_WORKER, "--retries", 0, "--log-format", "json")
    with pytest.raises(shardfeed.WorkerDied) as raised:
        list(server.connect("talking"))
    assert server.stop() == 0

    records = json_lines(server.log)
    printed = {record["message"]: record for record in records if "stream" in record}
    streams = {'a "quoted" \\ é': "stdout", "second line": "stdout", "not \ufffd UTF-8": "stderr"}
    for text, stream in streams.items():
        assert printed[text]["stream"] == stream and printed[text]["process"]
    (death,) = [record for record in records if "signal" in record]
    fields = [death[name] for name in ("dataset", "pid", "signal", "sample")]
    assert fields == ["talking", raised.value.pid, "SIGABRT", 3]
    assert any("the index is missing" in record["message"] for record in records)


def test_an_error_at_start_is_logged_as_json_too(tmp_path):
    (tmp_path / "unknown.toml").write_text("bufer = 1")
    (tmp_path / "json.toml").write_text('log_format = "json"\ntoken_file = "absent"')
    cases = [
        ((TEN, "--log-format", "json", "--admin", "nowhere"), "nowhere"),
        (("--log-format", "json", "--config", "unknown.toml"), "bufer"),
        ((TEN, "--config", "json.toml"), "absent"),
    ]
    for arguments, cause in cases:
        done = cli("serve", *arguments, "--listen", "127.0.0.1:0", cwd=tmp_path)
        (record,) = json_lines(done.stderr)
        assert (done.returncode, record["level"]) == (1, "ERROR")
        assert cause in record["message"]


@pytest.mark.parametrize("given_in", ["file", "variables"])
def test_the_servers_options_are_keys_and_variables_too(start_server, tmp_path, given_in):
    authority, numbers = Authority(tmp_path), source("plain:Numbers")
    own = authority.issue("server")
    (token := tmp_path / "token").write_text("sesame")
    files = {"token_file": token, "tls_client_ca": authority.pem, **own.keywords}
    values = {"admin": "127.0.0.1:0", "log_format": "json", "max_calls": 2, "max_batch_size": 5}
    arguments = numbers, *ONE_WORKER, "--args", '{"length": 1000000, "delay": 0.01}'
    if given_in == "file":
        keys = values | {key: file.name for key, file in files.items()}
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in keys.items()]
        (config := tmp_path / "shardfeed.toml").write_text("".join(lines))
        server = start_server(*arguments, "--config", config)
    else:
        env = {f"SHARDFEED_{key.upper()}": str(value) for key, value in (values | files).items()}
        server = start_server(*arguments, env=env)

    assert get(server, "/readyz")[0] == 200 and json_lines(server.log)
    bearer, identity = {"authorization": "Bearer sesame"}, authority.issue("trainer").keywords
    with channel_to(server, authority.pem) as channel:
        assert outcome(call(channel, DESCRIBE, **bearer)) == "UNAUTHENTICATED"
    with channel_to(server, authority.pem, **identity) as channel:
        assert outcome(call(channel, DESCRIBE)) == "UNAUTHENTICATED"
        reads, outcomes = [], []
        for size in (6, 5, 5, 5):
            reads.append(call(channel, READ, read_request(batch_size=size), **bearer))
            outcomes.append(outcome(reads[-1]))
        assert outcomes == ["INVALID_ARGUMENT", "OK", "OK", "RESOURCE_EXHAUSTED"]


def as_pid_1():
    return in_namespaces("--pid", "--fork", "--mount-proc", "--kill-child")


def test_as_pid_1_it_reaps_orphans_and_exits_with_0_on_sigterm(start_server):
    orphaning = after_shell("(sleep 600 & sleep 600 & sleep 600 &)")
    server = start_server(TEN, *ONE_WORKER, prefix=[*as_pid_1(), *orphaning])
    try:
        (init,) = psutil.Process(server.pid).children()
        orphans = [child.pid for child in init.children() if child.name() == "sleep"]
        assert len(orphans) == 3
        # All have died before it wakes, so it gets one signal for the three.
        init.suspend()
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: {psutil.Process(pid).status() for pid in orphans} == {"zombie"})
        init.resume()
        wait_until(lambda: not {*orphans} & {*descendants(init.pid)}, "the orphans to be reaped")

        assert len(list(server.connect())) == 10
        init.terminate()
        assert server.process.wait(60) == 0
        assert "SIGTERM" in server.log
    finally:
        # `unshare` disregards SIGTERM.
        server.stop(signal.SIGKILL)


def test_as_pid_1_it_passes_on_a_commands_exit_status():
    command = [*as_pid_1(), COMMAND, "run", "--", "sh", "-c", "exit 7"]
    assert subprocess.run(command, timeout=60).returncode == 7
