"""The command line, its settings, and the arguments of `connect`."""

import json
import os
import re
import signal
import socket

import pytest
import shardfeed
from harness import COMMAND, SETS, cli, held_worker, source, wait_until

TEN = source("plain:ten")


def test_the_demo_survives_its_kill():
    done = cli("demo")
    assert done.returncode == 0, done.stderr
    assert "was killed by SIGKILL" in done.stderr
    assert "The epoch is whole" in done.stdout


def test_read_prints_a_checksum_of_the_data_alone(serve):
    def read(server, *flags):
        done = cli("read", server.address, "--batch-size", 8, *flags, check=True)
        return re.fullmatch(
            r"100 samples in 13 batches, .*samples/s.* checksum (\w+)\n", done.stdout
        )[1]

    one, three = serve("plain:Numbers", "--workers", 1), serve("plain:Numbers", "--workers", 3)
    variations = [(), ("--shuffle",), ("--seed", 1), ("--epoch", 1)]
    sums = [read(one, *flags) for flags in variations]
    assert len(set(sums)) == 4
    assert [read(three, "Numbers", *flags) for flags in variations] == sums


def test_read_reports_a_death(serve):
    done = cli("read", serve("faulty:Faulty", faults={7: "segv"}).address)
    assert done.returncode == 1
    assert re.search(r"^error: worker \d .* SIGSEGV while loading sample 7 ", done.stderr, re.M)


def test_health_follows_the_server(serve):
    server = serve("plain:ten")
    assert cli("health", server.address).returncode == 0
    assert server.stop(signal.SIGINT) == 0
    done = cli("health", server.address)
    assert (done.returncode, "Connection refused" in done.stderr) == (1, True)


def test_status_tells_who_is_waiting(serve, background, tmp_path):
    server = serve("plain:Gated", folder=tmp_path, at=0, length=1000, width=1 << 20)

    def dataset():
        return server.status()["datasets"][0]

    assert (dataset()["waiting"], dataset()["samples"]) == (None, 1000)
    loader = server.connect()
    batches = iter(loader)
    first = background(next, batches)
    os.kill(killed := held_worker(tmp_path), signal.SIGKILL)
    held_worker(tmp_path)
    wait_until(lambda: dataset()["waiting"] == "trainers")
    text = cli("status", server.address, check=True).stdout
    assert "trainers are waiting for workers" in text
    assert re.search(r'job ".+": 1 rank, epoch 0, 0 samples/s, \d+% waiting', text)
    assert f"(pid {killed} on" in text
    wait_until(lambda: len(dataset()["workers"]) == 2, "the replacement")
    assert [w["pid"] for w in dataset()["workers"]] == [worker.pid for worker in loader.workers]
    assert [(f["pid"], f["sample"]) for f in dataset()["recent_deaths"]] == [(killed, 0)]

    (tmp_path / "open").touch()
    first.result(60)
    wait_until(lambda: dataset()["waiting"] == "workers")
    assert dataset()["samples_per_second"] > 0


def test_status_watches_through_a_restart(serve, spawn):
    server = serve("plain:ten")
    lines = map(json.loads, spawn([COMMAND, "status", server.address, "--watch", "--json"]).stdout)
    assert next(lines)["pid"] == server.pid
    server.stop()
    assert any("error" in line for line in lines)
    server.start()
    assert any(line.get("pid") == server.pid for line in lines)


def test_flags_beat_variables_which_beat_the_file(start_server, tmp_path):
    (tmp_path / "data.py").write_text("def make(count, name): return [name] * count")
    (config := tmp_path / "shardfeed.toml").write_text(
        """
        config_version = 1
        listen = ["unix:s", "127.0.0.1:0"]
        buffer = "3MiB"
        grace = 2.5

        [datasets.words]
        source = "python:data.py:make"
        args = { count = 3, name = "é" }
        workers = "1"
        sample_timeout = "none"
        """
    )
    variables = {"SHARDFEED_WORKERS": "2", "SHARDFEED_BUFFER": "2MiB", "SHARDFEED_PORT": "tcp://x"}
    cases = [
        ((), {}, 1, 3),
        ((), variables, 2, 2),
        (("--workers", 3, "--buffer", "1MiB"), variables, 3, 1),
    ]
    for flags, env, workers, mebibytes in cases:
        server = start_server("--config", config, *flags, env=env, listen=None)
        assert server.address == f"unix:{tmp_path}/s"
        second = server.process.stdout.readline().split()[-1]
        assert list(shardfeed.connect(second, "words", batch_size=3)) == [["é"] * 3]
        assert len(server.connect().workers) == workers
        assert server.status()["buffer_limit_bytes"] == mebibytes << 20
        server.stop()


def test_numbers_in_the_file_may_be_written_as_strings(start_server, tmp_path):
    (tmp_path / "a.csv").write_text("title\nid\n7\n")
    (config := tmp_path / "shardfeed.toml").write_text(
        """
        config_version = "1"

        [datasets.table]
        source = "a.csv"
        workers = "1"
        header_bytes = "6"
        """
    )
    (batch,) = start_server("--config", config).connect()
    assert batch["id"].tolist() == [7]


def test_a_source_can_be_a_module(start_server):
    server = start_server("python:plain:ten", env={"PYTHONPATH": str(SETS)})
    assert server.connect("ten").samples == 10


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "nothing to serve"),
        ([TEN, "--wokers", 2], "'--workers'"),
        ([TEN, "--workers", 0], "--workers"),
        ([TEN, "--workers", 10**6], "limit of 4096"),
        ([TEN, "--buffer", "lots"], "not a size"),
        ([TEN, "--sample-timeout", "soon"], "not a time"),
        ([TEN, "--sample-timeout", 0], "above zero"),
        ([TEN, "--grace", "1e18"], "limit of a year"),
        ([TEN, "--args", "split=train"], "write it like"),
        ([TEN, "--collate", "pad"], "python:path/to/file.py:name"),
        ([TEN, TEN], "two sources"),
        ([f"a b={TEN}"], "a name has"),
        (["python:absent.py:train"], "there is no file"),
        ([TEN, "--listen", "7461"], "HOST:PORT"),
        ([TEN, "--listen", "0.0.0.0:0"], "--insecure"),
        ([TEN, "--listen", "[::]:0"], "--insecure"),
        (["--config", "absent.toml"], "absent.toml"),
    ],
)
def test_a_bad_command_line_names_the_cause(arguments, text):
    done = cli("serve", *arguments)
    assert (done.returncode in (1, 2), done.stdout) == (True, "")
    assert text in done.stderr


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"max_calls = 0", "not a whole number of at least 1"),
        (b"bufer = 1", 'did you mean "buffer"'),
        (b"[dataset.a]", 'did you mean "datasets"'),
        (b"[datasets.a]\nsample-timeout = 1", 'did you mean "sample_timeout"'),
        (b"workers = 1", "belongs under [datasets.NAME]"),
        (b"[datasets.a]\nbuffer = 1", "belongs at the top"),
        (b"[datasets]\nsource = 'x'", "not a table"),
        (b"[datasets.a]\nworkers = 1", "no source"),
        (b"\n[datasets.a]\nworkers = 'two'", "line 3"),
        (b"[datasets.a]\nworkers = 1\nrows = 'first'", "line 3"),
        (b"config_version = '2'", "reads 1"),
        (b"\ngrace = 'soon'", "line 2"),
        (b"config_version = 2", "reads 1"),
        ("buffer = 1".encode("utf-16"), "UTF-8"),
        (b"#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_the_cause(tmp_path, content, text):
    (tmp_path / "bad.toml").write_bytes(content)
    done = cli("serve", "--config", tmp_path / "bad.toml")
    assert done.returncode == 1
    assert "bad.toml" in done.stderr or "no source" in text
    assert text in done.stderr


def test_an_address_in_use_is_an_error_and_its_owner_keeps_it(start_server, tmp_path):
    server = start_server(TEN, listen=f"unix:{tmp_path}/s")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address in (server.address, f"127.0.0.1:{taken.getsockname()[1]}"):
            assert "in use" in cli("serve", TEN, "--listen", address).stderr
    assert server.connect().samples == 10


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 2**40}, ValueError),
        ({"batch_size": 2.0}, TypeError),
        ({"rank": 2, "world_size": 2}, ValueError),
        ({"tail": "wrap"}, ValueError),
        ({"on_error": "ignore"}, ValueError),
        ({"output": "jax"}, ValueError),
        ({"seed": 2**64}, ValueError),
        ({"reconnect_timeout": -1}, ValueError),
        ({"tls_cert": "cert.pem"}, ValueError),
        ({"pin_memory": True, "output": "numpy"}, ValueError),
    ],
    ids=str,
)
def test_a_bad_argument_fails_before_any_connection(tmp_path, options, error):
    with pytest.raises(error, match=next(iter(options))):
        shardfeed.connect(f"unix:{tmp_path}/absent", **options)


def test_a_servers_own_certificate_does_not_bar_its_socket(start_server, tmp_path, monkeypatch):
    server = start_server(TEN, listen=f"unix:{tmp_path}/s")
    monkeypatch.setenv("SHARDFEED_TLS_CERT", "server.pem")
    monkeypatch.setenv("SHARDFEED_TLS_KEY", "server.key")
    assert len(list(server.connect())) == 10


def test_a_progress_bar_counts_the_steps(serve, capsys):
    list(serve("plain:ten").connect(batch_size=2, progress=True))
    assert re.search(r"epoch 0: 100%.* 5/5", capsys.readouterr().err)
