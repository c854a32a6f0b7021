"""grpcurl and Prometheus's promtool against a live server, and protoc on the protocol."""

import json
import os
import re
import signal
import sys

import pytest
import yaml
from harness import ROOT, flat, held_worker, indices, wait_until
from probes import ADMIN, get, metric
from stock import documented, output, program, run

TOKEN = "a-token-for-stock-tools"
WITH_TOKEN = ("-H", f"authorization: Bearer {TOKEN}")


@pytest.fixture
def grpcurl(serve, tmp_path):
    """Calls a server that has a token."""
    path = program("grpcurl")
    (tmp_path / "token").write_text(TOKEN)
    server = serve("plain:ten", "--token-file", tmp_path / "token")
    return lambda *words, flags=(): run(path, "-plaintext", *flags, server.address, *words)


def test_grpcurl_lists_and_calls_the_service_only_with_the_token(grpcurl):
    services = output(grpcurl("list", flags=WITH_TOKEN)).split()
    assert {"shardfeed.v1.FeedService", "grpc.health.v1.Health"} <= set(services)
    answer = output(grpcurl("shardfeed.v1.FeedService/Describe", flags=WITH_TOKEN))
    assert json.loads(answer)["dataset"]["samples"] == "10"

    for flags in (), ("-H", "authorization: Bearer another"):
        refused = grpcurl("list", flags=flags)
        assert refused.returncode and "Unauthenticated" in refused.stderr
        assert not refused.stdout


def test_grpcurl_checks_health_without_the_token(grpcurl, tmp_path):
    # Reflection needs the token, so the description of the health service has to be at hand.
    saved = tmp_path / "health.protoset"
    flags = (*WITH_TOKEN, "-protoset-out", saved)
    output(grpcurl("describe", "grpc.health.v1.Health", flags=flags))
    for service in "", "ten":
        flags = ("-protoset", saved, "-d", json.dumps({"service": service}))
        answer = output(grpcurl("grpc.health.v1.Health/Check", flags=flags))
        assert json.loads(answer) == {"status": "SERVING"}


def test_protoc_makes_one_go_package_of_the_public_files(tmp_path):
    plugin, folder = program("protoc-gen-go"), ROOT / "proto"
    protoc = sys.executable, "-m", "grpc_tools.protoc", f"--plugin={plugin}", f"-I{folder}"
    output(run(*protoc, f"--go_out={tmp_path}", *folder.glob("shardfeed/v1/*.proto")))
    made = sorted((tmp_path / "shardfeed" / "v1").iterdir())
    assert [path.name for path in made] == ["batch.pb.go", "failure.pb.go", "service.pb.go"]
    assert all("\npackage shardfeedv1\n" in path.read_text() for path in made)


def autoscaling_query():
    """The documented rule, filled in as prometheus-adapter does."""
    [rule] = yaml.safe_load(documented("# prometheus-adapter"))["rules"]["custom"]
    query = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    return query.replace("<<.LabelMatchers>>", 'namespace="data"')


def test_promtool_accepts_the_metrics_after_traffic_and_a_death(serve, background, tmp_path):
    promtool = program("promtool")
    server = serve("plain:Gated", *ADMIN, folder=tmp_path, at=40)
    with server.connect(batch_size=10) as loader:
        epoch = background(indices, loader)
        os.kill(held_worker(tmp_path), signal.SIGKILL)
        held_worker(tmp_path)
        (tmp_path / "open").touch()
        assert flat(epoch.result(60)) == list(range(100))
        wait_until(lambda: metric(server, "trainer_wait_seconds_total"), "the trainer's report")

    _, page = get(server, "/metrics")
    output(run(promtool, "check", "metrics", input=page))
    assert run(promtool, "check", "metrics", input=f"{page}undescribed 1\n").returncode

    values = dict(line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    assert values['shardfeed_sent_samples_total{dataset="Gated"}'] == "100"
    assert values['shardfeed_deaths_total{dataset="Gated",signal="SIGKILL",cause="other"}'] == "1"
    names = re.findall(r"shardfeed_\w+", autoscaling_query())
    waited, spent = (float(values[f'{name}{{dataset="Gated"}}']) for name in names)
    assert 0 < waited <= spent


def test_the_documented_autoscaling_rule_gives_the_share_of_waiting(tmp_path):
    # Seconds gained in each 15 s: in a pass, and waiting.
    gains = {("busy", "train"): (45, 15), ("busy", "val"): (15, 0), ("idle", "train"): (0, 0)}
    series = [
        {
            "series": f'shardfeed_{name}{{namespace="data",pod="{pod}",dataset="{dataset}"}}',
            "values": f"1000+{gain}x40",
        }
        for (pod, dataset), pair in gains.items()
        for name, gain in zip(
            ("trainer_seconds_total", "trainer_wait_seconds_total"), pair, strict=True
        )
    ]
    shares = [{"labels": '{pod="busy"}', "value": 0.25}, {"labels": '{pod="idle"}', "value": 0}]
    check = {"expr": autoscaling_query(), "eval_time": "10m", "exp_samples": shares}
    case = {"interval": "15s", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "rule.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    output(run(program("promtool"), "test", "rules", tmp_path / "rule.yaml"))
