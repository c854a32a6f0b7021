"""Each team has its own token, datasets, limits and share of the workers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import shardfeed
from harness import cli, flat, indices, source, wait_until
from probes import ADMIN, READ, call, channel_to, metric, outcome, read_request

DATASETS = f"""
[datasets.vision-train]
source = "{source("plain:ten")}"
[datasets.speech-train]
source = "{source("plain:ten")}"
[datasets.common]
source = "{source("plain:Numbers")}"
args = {{ length = 1000000, delay = 0.005 }}
"""


def client(name, more=""):
    keys = f'token_file = "{name}.token"\ndatasets = ["{name}-*", "common"]\n{more}'
    return f"[clients.{name}]\n{keys}\n"


@pytest.fixture
def config(tmp_path):
    for name in "vision", "speech", "operator":
        (tmp_path / f"{name}.token").write_text(f"{name}-secret\n")

    def write(*tables, top=""):
        (tmp_path / "teams.toml").write_text(top + DATASETS + "".join(tables))
        return "--config", tmp_path / "teams.toml", "--workers", 2

    return write


def status(server, token):
    environment = {"SHARDFEED_TOKEN": token}
    return json.loads(cli("status", server.address, "--json", env=environment, check=True).stdout)


def test_a_client_sees_only_its_datasets_and_a_refusal_is_logged(start_server, config):
    flags = config(client("vision"), client("speech"), top='token_file = "operator.token"')
    server = start_server(*flags, *ADMIN)
    assert len(list(server.connect("vision-train", token="vision-secret"))) == 10

    def refusal(name):
        with pytest.raises(shardfeed.DatasetError) as raised:
            server.connect(name, token="vision-secret")
        return str(raised.value).replace(name, "NAME")

    assert refusal("speech-train") == refusal("speech-other")
    assert "speech" not in refusal("speech-train") and '"vision-train"' in refusal("speech-train")
    server.wait_logged('it is the client "vision", and there is no dataset "speech-train"')
    assert metric(server, "refusals_total", reason="dataset") > 0
    with channel_to(server) as channel:
        request = read_request(dataset="speech-train", batch_size=1)
        assert (
            outcome(call(channel, READ, request, authorization="Bearer vision-secret"))
            == "NOT_FOUND"
        )
    profile = cli(
        "profile", server.address, "speech-train", env={"SHARDFEED_TOKEN": "vision-secret"}
    )
    assert profile.returncode == 1 and "there is no dataset" in profile.stderr

    def names(token):
        return [dataset["name"] for dataset in status(server, token)["datasets"]]

    assert names("vision-secret") == ["common", "vision-train"]
    assert names("operator-secret") == ["common", "speech-train", "vision-train"]
    with pytest.raises(shardfeed.Unauthenticated):
        server.connect("common")


def test_a_client_at_its_limit_locks_out_neither_another_nor_status(start_server, config):
    server = start_server(
        *config(client("vision", "max_calls = 3"), client("speech")), "--max-calls", 5
    )
    request = read_request(dataset="common", batch_size=1)
    with channel_to(server) as channel:
        calls, outcomes = [], []
        for _ in range(5):
            calls.append(call(channel, READ, request, authorization="Bearer vision-secret"))
            outcomes.append(outcome(calls[-1]))
        assert outcomes == ["OK"] * 3 + ["RESOURCE_EXHAUSTED"] * 2
        assert len(list(server.connect("speech-train", token="speech-secret"))) == 10
        assert len(status(server, "vision-secret")["datasets"][0]["trainers"]) == 3
    server.wait_logged('limit of 3 open calls (max_calls) for the client "vision"')


@pytest.mark.parametrize(
    ("weight", "small_token", "fair"),
    [(1, "speech", 1 / 2), (3, "speech", 3 / 4), (3, "vision", 1 / 2)],
)
def test_sixteen_ranks_take_no_more_than_their_jobs_share(
    start_server, config, weight, small_token, fair
):
    server = start_server(*config(client("vision"), client("speech", f"weight = {weight}")))
    taken, goes_on = [0] * 17, [True]

    def read(slot, **options):
        with server.connect("common", **options) as loader:
            for _ in loader:
                taken[slot] += 1
                if not goes_on:
                    return

    with ThreadPoolExecutor(17) as threads:
        readers = [threads.submit(read, 16, token=f"{small_token}-secret", job="small", seed=1)]
        for rank in range(16):
            options = {"token": "vision-secret", "job": "wide", "rank": rank, "world_size": 16}
            readers.append(threads.submit(read, rank, **options))
        try:
            wait_until(lambda: all(taken), "every rank's first batch")
            small, total = taken[16], sum(taken)
            wait_until(lambda: sum(taken) > total + 600)
            share = (taken[16] - small) / (sum(taken) - total)
        finally:
            goes_on.clear()
    assert [reader.result(60) for reader in readers] == [None] * 17
    # By ranks, it would be 1/17.
    assert abs(share - fair) < 0.12


def test_two_clients_queues_of_one_name_are_apart(start_server, config):
    everything = client("speech").replace('"speech-*"', '"*"')
    server = start_server(*config(client("vision"), everything))
    for token in "vision-secret", "speech-secret":
        batches = server.connect("vision-train", token=token, queue="eval")
        assert flat(indices(batches)) == list(range(10))


def test_a_reload_adds_and_removes_clients(start_server, config):
    server = start_server(*config(client("vision")))
    config(client("speech"))
    server.process.send_signal(signal.SIGHUP)
    server.wait_logged("read the config again")
    assert len(list(server.connect("speech-train", token="speech-secret"))) == 10
    with pytest.raises(shardfeed.Unauthenticated):
        server.connect("vision-train", token="vision-secret")

    config()
    server.process.send_signal(signal.SIGHUP)
    server.wait_logged("would open the server to anybody")
    with pytest.raises(shardfeed.Unauthenticated):
        server.connect("vision-train")


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        (
            client("vision", "wieght = 2"),
            'client "vision": unknown key "wieght"; did you mean "weight"?',
        ),
        (client("vision", "weight = 0"), "weight = 0"),
        (client("vision", "weight = 1001"), "weight is above the limit of 1000"),
        (
            client("vision", "max_calls = 9000"),
            "need 9000 calls together, and the server's max_calls is 8192",
        ),
        (
            client("vision").replace('"common"', '"[a"'),
            "client \"vision\": error parsing glob '[a'",
        ),
        (client("absent"), 'client "absent": cannot read '),
        ('[clients.vision]\ntoken_file = "vision.token"', "it has no datasets"),
        ('[clients.vision]\ndatasets = ["*"]', "it has no token_file"),
        (
            client("vision") + client("speech").replace("speech.token", "vision.token"),
            'client "speech" and client "vision" have a token in common',
        ),
    ],
)
def test_a_mistake_in_a_client_is_named(config, table, complaint):
    result = cli("serve", *config(table), "--check")
    assert result.returncode == 1
    assert complaint in result.stderr
