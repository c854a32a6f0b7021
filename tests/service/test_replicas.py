"""Several replicas give the batches that one would, whatever becomes of some of them."""

import itertools
import json
import os
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardfeed
from harness import (
    descendants,
    digests,
    flat,
    held_worker,
    in_mount_namespace,
    indices,
    python_command,
    read_until,
    source,
    wait_until,
)
from probes import ADMIN, metric

OPTIONS = {"batch_size": 2, "shuffle": True}


@pytest.fixture
def replica(start_server, tmp_path):
    """Starts one with a single worker. If `gated`, it stops in mid-epoch until its `gate` opens."""
    numbers = itertools.count()

    def start(*flags, gated=False, delay=0, **options):
        (gate := tmp_path / f"gate-{next(numbers)}").mkdir()
        env = {"GATE": str(gate) if gated else "", "DELAY": str(delay)}
        arguments = source("replicas:Replica"), "--workers", 1, *ADMIN, *flags
        server = start_server(*arguments, env=env, **options)
        server.gate = gate
        return server

    return start


def connect(servers, **options):
    return shardfeed.connect([server.address for server in servers], output="numpy", **options)


def wait_held(servers):
    for server in servers:
        held_worker(server.gate)


def release(servers):
    for server in servers:
        (server.gate / "open").touch()


def sent(servers):
    return [metric(server, "sent_samples_total") for server in servers]


def about(server, warned):
    return [str(one.message) for one in warned if server.address in str(one.message)]


@pytest.mark.parametrize(
    ("how", "in_order"),
    [
        (signal.SIGKILL, True),
        (signal.SIGKILL, False),
        (signal.SIGTERM, True),
        (signal.SIGSTOP, True),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_others_stand_in_for_a_lost_replica_until_it_is_back(
    replica, background, recwarn, how, in_order
):
    lost, *others = servers = [replica(gated=True) for _ in range(3)]
    loader = connect(servers, in_order=in_order, **OPTIONS)
    reading = background(digests, loader)
    wait_held(servers)
    if how == signal.SIGSTOP:
        lost.process.send_signal(how)
    else:
        assert lost.stop(how) == (0 if how == signal.SIGTERM else -how)
        wait_until(lambda: about(lost, recwarn), "a warning")
    release(servers)

    alone, arrange = others[0].connect(**OPTIONS), list if in_order else sorted
    assert arrange(reading.result(60)) == arrange(digests(alone))
    assert len(about(lost, recwarn)) <= 1

    expected = digests(alone)
    if how == signal.SIGSTOP:
        lost.process.send_signal(signal.SIGCONT)
    else:
        lost.start()
    for server in others:
        server.stop()
    assert arrange(digests(loader)) == arrange(expected)


def test_a_replica_that_is_frozen_from_the_start_is_passed_over(replica):
    frozen, other = servers = [replica(), replica()]
    frozen.process.send_signal(signal.SIGSTOP)
    assert digests(connect(servers, **OPTIONS)) == digests(other.connect(**OPTIONS))


def test_a_listed_replica_that_starts_late_joins_in_mid_epoch(replica, background, tmp_path):
    stuck, address = replica(gated=True), f"unix:{tmp_path}/s"
    loader = shardfeed.connect([stuck.address, address], output="numpy", **OPTIONS)
    reading = background(digests, loader)
    wait_held([stuck])
    late = replica(listen=address)
    assert reading.result(60) == digests(late.connect(**OPTIONS))


def test_a_name_is_followed_to_other_addresses_in_mid_epoch(replica, spawn, tmp_path):
    (hosts := tmp_path / "hosts").write_text("127.0.0.2 feed.test\n")
    (sources := tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    mounts = f"mount --bind {hosts} /etc/hosts; mount --bind {sources} /etc/nsswitch.conf"
    prefix = in_mount_namespace(mounts)
    stuck = replica(gated=True, listen="127.0.0.2:0")
    port = stuck.address.split(":")[1]
    script = """
        import json, shardfeed, sys
        loader = shardfeed.connect(sys.argv[1], output="numpy", **json.loads(sys.argv[2]))
        draws = [batch["draws"].tolist() for batch in loader]
        print(json.dumps([draws, [worker.pid for worker in loader.workers]]))
    """
    command = python_command(script, f"feed.test:{port}", json.dumps(OPTIONS))
    # Without this, glibc gives only a name's first line.
    trainer = spawn([*prefix, *command], env={**os.environ, "RESOLV_MULTI": "on"})
    wait_held([stuck])
    new = [replica(listen=f"127.0.0.{host}:{port}", gated=True) for host in (3, 4)]
    hosts.write_text("127.0.0.3 feed.test\n127.0.0.4 feed.test\n")
    wait_held(new)
    release(new)

    draws, workers = json.loads(trainer.communicate(timeout=60)[0])
    assert all(sent(new))
    assert sorted(workers) == sorted(server.connect().workers[0].pid for server in new)
    assert draws == [batch["draws"].tolist() for batch in new[0].connect(**OPTIONS)]


def test_a_replica_that_is_ten_times_slower_gets_a_small_share(replica):
    # The pass is long, so that a quick replica keeps its share even if it is rested for a second.
    flags = "--args", '{"length": 1000}'
    servers = [replica(*flags, delay=delay) for delay in (0.1, 0.01, 0.01)]
    got = digests(connect(servers, **OPTIONS))
    slow, *quick = shares = [count / 1000 for count in sent(servers)]
    assert slow < 0.2 < min(quick), shares
    assert sum(shares) < 1.5, "many samples were sent twice"
    assert got == digests(replica(*flags).connect(**OPTIONS))


def test_ranks_and_resumed_runs_get_what_one_replica_gives(replica):
    servers = [replica(delay=0.001) for _ in range(3)]
    options = {"batch_size": 7, "shuffle": True, "seed": 5, "world_size": 2}
    got = []
    for rank in range(2):
        with connect(servers, rank=rank, **options) as loader:
            head, state = digests(itertools.islice(loader, 4)), loader.state_dict()
        with connect(servers[::-1], rank=rank, **options) as loader:
            loader.load_state_dict(state)
            got.append(head + digests(loader) + digests(loader))
    assert all(sent(servers))

    for rank, own in enumerate(got):
        alone = servers[0].connect(rank=rank, **options)
        assert own == digests(alone) + digests(alone)


def test_bad_samples_are_raised_in_order_and_counted_over_all_replicas(serve):
    faults = dict.fromkeys(range(9, 120, 6), "value") | {15: "exit3"}
    flags = "--workers", 1, "--retries", 0
    servers = [serve("replicas:SlowToFail", *flags, faults=faults, length=120) for _ in range(3)]
    bad, good = sorted(faults), [index for index in range(120) if index not in faults]

    got, error = read_until(shardfeed.SampleError, connect(servers, batch_size=2))
    assert (got, error.sample) == (list(range(8)), 9)

    loader = connect(servers, batch_size=2, on_error="skip", max_skipped=12)
    got, error = read_until(shardfeed.SampleError, loader)
    assert (error.sample, "max_skipped" in str(error)) == (bad[12], True)
    assert got == [index for index in good if index < bad[12] - 1]
    assert [error.sample for error in loader.skipped] == bad[:12]

    loader = connect(servers, batch_size=2, on_error="skip", max_skipped=len(bad))
    assert flat(indices(loader)) == good
    assert [error.sample for error in loader.skipped] == bad


def test_workers_and_failures_cover_all_replicas(replica, background):
    servers = [replica(gated=True) for _ in range(3)]
    loader = connect(servers, **OPTIONS)
    reading = background(digests, loader)
    busy = sorted(held_worker(server.gate) for server in servers)
    assert sorted(worker.pid for worker in loader.workers) == busy
    for pid in busy:
        os.kill(pid, signal.SIGKILL)
    release(servers)
    assert reading.result(60) == digests(servers[0].connect(**OPTIONS))

    def replacements():
        pids = {worker.pid for worker in loader.workers} - {*busy}
        return len(pids) == 3 and sorted(pids)

    idle = wait_until(replacements, "new workers")
    for pid in idle:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(loader.failures) >= 6, "the deaths between passes")
    assert sorted(death.pid for death in loader.failures) == sorted(busy + idle)


def test_an_iterable_dataset_moves_to_another_replica(serve, background, tmp_path):
    servers = [serve("streams:Stream", *ADMIN, length=60, folder=tmp_path, at=30) for _ in range(2)]
    batches = iter(connect(servers, batch_size=4))
    got = digests(itertools.islice(batches, 3))
    worker = held_worker(tmp_path)
    other, serving = sorted(servers, key=lambda server: worker in descendants(server.pid))
    assert sent([other]) == [0]
    serving.stop(signal.SIGKILL)
    (tmp_path / "open").touch()
    assert got + digests(batches) == digests(other.connect(batch_size=4))


def test_a_queue_with_several_replicas_is_refused(replica):
    with pytest.raises(ValueError, match="queue is kept on one server"):
        next(iter(connect([replica(), replica()], queue="jobs")))


def test_the_majority_decides_the_fingerprint_and_a_tie_the_first_address(replica, recwarn):
    odd, *most = [replica("--version", version) for version in ("old", "new", "new")]
    assert len(list(connect([odd, *most], **OPTIONS))) == 100
    assert sent([odd]) == [0]
    (warning,) = about(odd, recwarn)
    assert "leaving out" in warning

    def state(*servers):
        return connect(servers).state_dict()

    assert state(odd, most[0]) == state(odd) != state(most[0]) == state(most[0], odd)


def test_a_replica_with_other_files_of_the_same_length_is_left_out(start_server, recwarn, tmp_path):
    rows, servers = np.arange(400).reshape(100, 4), []
    for name, parts in {"a": [-rows[:30], -rows[30:]], "b": [rows], "c": [rows]}.items():
        (folder := tmp_path / name).mkdir()
        for index, part in enumerate(parts):
            np.save(folder / f"{index}.npy", part)
        servers.append(start_server(f"rows={folder}", "--workers", 1))
    assert np.array_equal(np.concatenate(list(connect(servers, batch_size=2))), rows)
    assert [len(about(server, recwarn)) for server in servers] == [1, 0, 0]


def update(server):
    server.stop()
    server.arguments += ["--version", "2"]
    server.start()


def test_a_rolling_update_is_outlasted_until_no_old_replica_is_left(replica, background, recwarn):
    first, last = servers = [replica(gated=True), replica(gated=True)]
    loader = connect(servers, reconnect_timeout=3600, **OPTIONS)
    reading = background(digests, loader)
    wait_held(servers)
    update(first)
    wait_until(lambda: any("leaving out" in text for text in about(first, recwarn)), "a warning")
    release(servers)
    assert reading.result(60) == digests(last.connect(**OPTIONS))
    assert sent([first]) == [0]

    update(last)
    with pytest.raises(shardfeed.StateMismatch, match="changed"):
        background(list, loader).result(60)
    with pytest.raises(shardfeed.StateMismatch):
        connect(servers, **OPTIONS).load_state_dict(loader.state_dict())


def test_an_absent_replica_is_waited_for_before_a_mismatch_is_raised(replica, background, recwarn):
    updated, absent = servers = [replica(), replica()]
    patient, hasty = (connect(servers, reconnect_timeout=time, **OPTIONS) for time in (3600, 1))
    absent.stop()
    update(updated)
    reading = background(digests, patient)
    with pytest.raises(shardfeed.StateMismatch, match="changed"):
        list(hasty)
    absent.start()
    assert reading.result(60) == digests(absent.connect(**OPTIONS))


@pytest.mark.parametrize("batch_size", [64, 1024])
def test_replicas_share_out_the_decoding_of_files(start_server, tmp_path, batch_size):
    # Twelve windows of about six steps each, with rows of 16 bytes.
    window, rows = 12 * batch_size, 12 * 12 * batch_size
    (folder := tmp_path / "table").mkdir()
    for index, numbers in enumerate(np.arange(rows).reshape(6, -1)):
        table = pa.table({"index": numbers, "other": -numbers})
        pq.write_table(table, folder / f"{index}.parquet", row_group_size=window // 12)
    flags = "--shuffle-window", 16 * window, "--workers", 1, *ADMIN
    servers = [start_server(folder, *flags) for _ in range(3)]

    def in_step(servers):
        options = {"batch_size": batch_size, "shuffle": True, "world_size": 2}
        ranks = [connect(servers, rank=rank, **options) for rank in range(2)]
        return flat(zip(*ranks, strict=True))

    got = in_step(servers)
    decoded = [metric(server, "decoded_bytes_total") for server in servers]
    ratio = sum(decoded) / metric(servers[0], "epoch_bytes")
    print(f"batch size {batch_size}: three replicas decoded {ratio:.2f} times an epoch's bytes")
    assert sorted(flat(indices(got))) == list(range(rows))
    assert digests(got) == digests(in_step(servers[:1]))
    assert all(decoded)
    assert 0.9 < ratio < 2.25
