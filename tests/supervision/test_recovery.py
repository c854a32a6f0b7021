"""Deaths that are survived: the epoch stays the same, and each death is told once."""

import os
import random
import signal
import warnings

import psutil
import pytest
import shardfeed
from harness import alive, digests, held_worker, wait_gone, wait_until

OPTIONS = {"batch_size": 4, "shuffle": True, "seed": 3}


def quiet_epoch(server, **options):
    with server.connect(**{**OPTIONS, **options}) as loader:
        return digests(loader)


def full_pool(loader, size=2, without=()):
    def pids():
        found = {worker.pid for worker in loader.workers} - set(without)
        return len(found) == size and sorted(found)

    return wait_until(pids, "a full pool")


def test_workers_killed_at_random_moments_change_nothing(serve):
    # Batches of 8 MB, so that many kills land in the middle of a write.
    server = serve("plain:Numbers", "--retries", 50, "--buffer", "64MiB", length=400, width=2 << 20)
    expected, chance, killed, got = quiet_epoch(server), random.Random(1), [], []
    with server.connect(**OPTIONS) as loader, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for batch in loader:
            got += digests([batch])
            if chance.random() < 0.3:
                killed.append(chance.choice(full_pool(loader, without=killed)))
                os.kill(killed[-1], signal.SIGKILL)
        wait_until(lambda: len(loader.failures) == len(killed))
        failures = loader.failures
    assert got == expected
    assert len(killed) > 15
    assert sorted(death.pid for death in failures) == sorted(killed)
    assert {(death.signal, death.out_of_memory) for death in failures} == {(9, False)}
    assert sorted(str(warning.message) for warning in warned) == sorted(map(str, failures))


@pytest.mark.parametrize("victims", ["worker", "all workers", "template", "keeper"])
@pytest.mark.parametrize("dataset", ["plain:Gated", "plain:Together"])
def test_a_kill_in_mid_batch_is_survived(serve, background, tmp_path, victims, dataset):
    server = serve(dataset, folder=tmp_path, at=42)
    loader = server.connect(**OPTIONS)
    reading = background(digests, loader)
    worker = held_worker(tmp_path)
    pids = {
        "worker": [worker],
        "all workers": full_pool(loader),
        "template": [server.template],
        "keeper": [server.keeper],
    }[victims]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_gone([worker])
    (tmp_path / "open").touch()

    assert reading.result(60) == quiet_epoch(server)
    wait_until(lambda: len(loader.failures) >= len(pids))
    assert sorted(death.pid for death in loader.failures) == pids
    assert {death.signal_name for death in loader.failures} == {"SIGKILL"}
    # The old tree is reaped, and exactly one new one is there.
    wait_until(lambda: len(psutil.Process(server.pid).children(recursive=True)) == 4)


def test_a_death_names_the_sample_and_the_shard(serve, background, tmp_path):
    loader = serve("plain:Gated", folder=tmp_path, at=42).connect(**OPTIONS)
    reading = background(list, loader)
    pid = held_worker(tmp_path)
    index = next(worker.index for worker in loader.workers if worker.pid == pid)
    os.kill(pid, signal.SIGKILL)
    held_worker(tmp_path)
    (tmp_path / "open").touch()
    reading.result(60)

    (death,) = loader.failures
    assert (death.pid, death.worker, death.sample, death.attempts) == (pid, index, 42, 1)
    assert death.host == os.uname().nodename
    assert isinstance(death.shard, int)


def test_a_death_between_epochs_is_listed_and_an_earlier_one_is_not(serve):
    server = serve("plain:Numbers")
    first = server.connect()
    earlier, later = full_pool(first)
    os.kill(earlier, signal.SIGKILL)
    wait_until(lambda: first.failures)
    second = server.connect()
    os.kill(later, signal.SIGKILL)
    full_pool(first, without=[earlier, later])

    assert [death.pid for death in first.failures] == [earlier, later]
    assert [(death.pid, death.sample) for death in second.failures] == [(later, None)]


def test_sigterm_from_a_stranger_names_the_sender_and_costs_no_retry(serve, background, tmp_path):
    server = serve("plain:Gated", "--retries", 0, folder=tmp_path, at=42)
    loader = server.connect(**OPTIONS)
    reading = background(digests, loader)
    for _ in range(4):
        os.kill(held_worker(tmp_path), signal.SIGTERM)
    held_worker(tmp_path)
    (tmp_path / "open").touch()

    assert reading.result(60) == quiet_epoch(server)
    assert [(d.signal_name, d.sample, d.attempts) for d in loader.failures] == [
        ("SIGTERM", 42, 0)
    ] * 4
    assert f"SIGTERM from pid {os.getpid()} " in str(loader.failures[0])


def test_sigterm_from_the_supervisor_is_a_quiet_exit(serve, background, tmp_path):
    server = serve("plain:Gated", folder=tmp_path, at=0)
    background(list, server.connect(reconnect_timeout=0))
    worker = held_worker(tmp_path)
    assert server.stop() == 0
    assert not alive(worker)
    assert "WARN" not in server.log
    assert "<stderr>" not in server.log


def test_the_template_and_the_keeper_disregard_a_strangers_sigterm(serve):
    server = serve("plain:Numbers")
    loader = server.connect(**OPTIONS)
    supervisors = [server.template, server.keeper]
    for pid in [*supervisors, *full_pool(loader)]:
        os.kill(pid, signal.SIGTERM)
    assert len(list(loader)) == 25
    wait_until(lambda: len(loader.failures) == 2)
    assert all(map(alive, supervisors))


def test_a_stopped_template_is_replaced(serve):
    server = serve("plain:Numbers", "--workers", 1)
    expected, loader = quiet_epoch(server), server.connect(**OPTIONS)
    os.kill(server.template, signal.SIGSTOP)
    os.kill(loader.workers[0].pid, signal.SIGKILL)
    assert digests(loader) == expected
    server.wait_logged("does not answer")


def test_a_dataset_that_is_rebuilt_differently_ends_the_read(serve, tmp_path):
    (tmp_path / "length").write_text("1000")
    server = serve("plain:sized_by", "--buffer", "16MiB", file=tmp_path / "length")
    batches = iter(server.connect())
    next(batches)
    (tmp_path / "length").write_text("999")
    os.kill(server.template, signal.SIGKILL)
    with pytest.raises(shardfeed.StateMismatch, match="has changed"):
        list(batches)
