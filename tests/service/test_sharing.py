"""Trainers that ask for the same batches cost one preparation, and get what they would alone."""

import itertools
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import shardfeed
from harness import digests, flat, held_worker, indices, read_until, source, wait_until
from probes import ADMIN, metric

OPTIONS = {"batch_size": 4, "shuffle": True, "output": "numpy"}


@pytest.fixture
def gated(serve, tmp_path):
    """Starts a server whose workers load nothing until `open` is there, and log what they load."""

    def start(*flags, **args):
        return serve("replicas:Logged", *ADMIN, *flags, folder=tmp_path, **args)

    return start


def loads(folder):
    return Counter((folder / "loaded").read_text().split())


def together(servers, folder, each):
    """Each loader's batches. No sample is loaded before all loaders have asked every server."""
    addresses = [server.address for server in servers]
    loaders = [shardfeed.connect(addresses, **OPTIONS | options) for options in each]
    calls = len(each) * (1 if len(servers) == 1 else 3)
    with ThreadPoolExecutor(len(each)) as threads:
        epochs = threads.map(digests, loaders)
        try:
            wait_until(lambda: all(metric(one, "reads") >= calls for one in servers), "the reads")
        finally:
            (folder / "open").touch()
        return list(epochs)


def test_four_jobs_load_each_sample_once(gated, tmp_path):
    server = gated(length=202)
    epochs = together([server], tmp_path, [{"job": name} for name in "abcd"])
    assert loads(tmp_path) == Counter(map(str, range(202)))
    assert metric(server, "shared_batches_total") == 3 * 51
    assert epochs == [digests(server.connect(**OPTIONS))] * 4


def test_tensor_parallel_ranks_load_each_sample_once(gated, tmp_path):
    ranks = [{"rank": rank // 2, "world_size": 2} for rank in range(4)]
    epochs = together([gated(length=203)], tmp_path, ranks)
    assert loads(tmp_path) == Counter(map(str, range(203)))
    assert epochs[0] == epochs[1] != epochs[2] == epochs[3]


def test_reads_that_differ_in_anything_share_nothing(gated, tmp_path):
    server = gated(length=96)
    each = [
        {},
        {"seed": 1},
        {"shuffle": False},
        {"batch_size": 8},
        {"batch_size": 1},
        {"batch_size": None},
        {"rank": 0, "world_size": 2},
        {"epoch_size": 50},
        {"epoch_size": 60},
    ]
    epochs = together([server], tmp_path, each)
    assert metric(server, "shared_batches_total") == 0
    assert epochs == [digests(server.connect(**OPTIONS | options)) for options in each]


def test_jobs_ask_the_same_replica_for_a_batch(gated, serve, tmp_path):
    # The pass is long, since jobs disagree for a second whenever one of them rests a replica.
    servers = [gated("--workers", 1, length=4800, delay=0.002) for _ in range(3)]
    epochs = together(servers, tmp_path, [{"job": name} for name in "abcd"])
    assert epochs == [digests(serve("plain:Numbers", length=4800).connect(**OPTIONS))] * 4
    assert loads(tmp_path).total() < 1.5 * 4800


def test_a_stalled_trainer_holds_nobody_up_and_loses_nothing(serve):
    server = serve("plain:Numbers", "--buffer", "4MiB", *ADMIN, length=1200, width=1 << 16)
    stalled = iter(server.connect(**OPTIONS))
    first, epoch = digests(itertools.islice(stalled, 3)), []
    wait_until(lambda: metric(server, "buffer_bytes"), "its batches to be held")
    for step, batch in enumerate(server.connect(**OPTIONS)):
        epoch += digests([batch])
        if step % 20 == 0:
            assert metric(server, "buffer_bytes") <= 4 << 20
    assert first + digests(stalled) == epoch


def test_a_death_in_a_shared_batch_changes_nobodys_epoch(serve, tmp_path, background):
    server = serve("plain:Gated", *ADMIN, folder=tmp_path, at=40)
    loaders = [server.connect(**OPTIONS) for _ in range(3)]
    passes = [background(digests, loader) for loader in loaders]
    wait_until(lambda: metric(server, "reads") == 3, "the reads")
    os.kill(held_worker(tmp_path), signal.SIGKILL)
    (tmp_path / "open").touch()
    assert [one.result(120) for one in passes] == [digests(server.connect(**OPTIONS))] * 3


def test_each_trainer_keeps_its_own_on_error(gated, tmp_path, background):
    server = gated(length=40, bad=21)
    strict = background(read_until, shardfeed.SampleError, server.connect(batch_size=4))
    lenient = background(list, server.connect(batch_size=4, on_error="skip"))
    wait_until(lambda: metric(server, "reads") == 2, "the reads")
    (tmp_path / "open").touch()
    assert strict.result(120)[0] == list(range(20))
    assert flat(indices(lenient.result(120))) == [*range(21), *range(22, 40)]


def test_a_reloaded_dataset_shares_nothing_with_the_old_one(start_server, tmp_path):
    def configure(width):
        table = f'source = "{source("plain:Numbers")}"\nargs = {{ length = 4000, width = {width} }}'
        (tmp_path / "feed.toml").write_text(f"[datasets.train]\n{table}")

    configure(1 << 14)
    server = start_server("--config", tmp_path / "feed.toml", "--workers", 2)
    behind = iter(server.connect(**OPTIONS))
    next(behind)
    list(server.connect(**OPTIONS))
    configure(3)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log.count('"train" is ready') == 2, "the new dataset")
    assert {batch["data"].shape for batch in server.connect(**OPTIONS)} == {(4, 3)}
