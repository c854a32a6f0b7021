"""Samples that never return."""

import os
import signal
import warnings

import psutil
import pytest
import shardfeed
from harness import alive, digests, flat, held_worker, indices, read_until, wait_until

HANGS = ["sleep", "spin", "stop"]


@pytest.mark.parametrize("fault", HANGS)
def test_a_stuck_worker_is_replaced_and_reported_with_its_stack(serve, fault):
    server = serve("faulty:Faulty", "--sample-timeout", "2s", "--retries", 1, faults={9: fault})
    loader = server.connect(batch_size=4)
    got, death = read_until(shardfeed.WorkerDied, loader)

    assert got == list(range(8))
    assert (death.sample, death.timed_out, death.attempts) == (9, True, 2)
    assert death.stack.endswith(f"in {fault}")
    assert "was stuck for 2s" in str(death)
    assert not alive(death.pid)
    assert [earlier.timed_out for earlier in loader.failures] == [True]


def test_a_warning_with_sample_and_stack_comes_after_20_seconds(serve):
    flags = ["--workers", 3, "--sample-timeout", "23s", "--retries", 0]
    loader = serve("faulty:Faulty", *flags, faults=dict(enumerate(HANGS)), length=4).connect(
        on_error="skip"
    )
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert indices(loader) == [[3]]
    texts = [str(warning.message) for warning in warned]
    for sample, fault in enumerate(HANGS):
        (text,) = [text for text in texts if f"has spent 20s loading sample {sample} " in text]
        assert text.endswith(f"in {fault}")
    # Asking for the stack has not let the stopped one go on.
    assert [(death.sample, death.timed_out) for death in loader.skipped] == [
        (i, True) for i in range(3)
    ]


def test_the_timeout_is_for_each_sample_and_not_for_the_batch(serve):
    loader = serve("plain:Numbers", "--sample-timeout", "2s", delay=0.1, length=40).connect(
        batch_size=40
    )
    assert indices(loader) == [list(range(40))]
    assert loader.failures == []


def test_a_worker_that_was_stopped_while_idle_is_replaced(serve):
    server = serve("plain:Numbers", "--sample-timeout", "2s", "--workers", 1, "--retries", 0)
    loader = server.connect(batch_size=10)
    os.kill(loader.workers[0].pid, signal.SIGSTOP)
    assert flat(indices(loader)) == list(range(100))
    assert [(d.timed_out, d.sample, d.attempts) for d in loader.failures] == [(True, None, 0)]


def test_out_of_order_batches_pass_a_slow_one(serve, tmp_path):
    server = serve("plain:Gated", folder=tmp_path, at=0, delay=0.003)
    loader = server.connect(batch_size=4, in_order=False)
    batches = iter(loader)
    early = [next(batches) for _ in range(24)]
    with pytest.raises(shardfeed.Error, match="only between epochs"):
        loader.state_dict()
    (tmp_path / "open").touch()
    assert digests([*batches, *early]) == digests(server.connect(batch_size=4))
    assert loader.state_dict()["position"] == 100


def test_a_worker_that_outlasts_sigkill_holds_up_nothing(cgroup, serve, background, tmp_path):
    # A frozen process acts on no signal until it is thawed, like one that waits for a lost drive.
    freezer = cgroup("freezer")
    flags = ["--sample-timeout", "3s", "--workers", 1, "--grace", "1s"]
    server = serve("plain:Gated", *flags, folder=tmp_path, at=5)
    loader = server.connect(batch_size=4)
    reading = background(indices, loader)

    def freeze(pid):
        (freezer / "cgroup.procs").write_text(str(pid))
        (freezer / "freezer.state").write_text("FROZEN")
        wait_until(lambda: "FROZEN" in (freezer / "freezer.state").read_text())

    try:
        freeze(stuck := held_worker(tmp_path))
        (tmp_path / "open").touch()
        assert flat(reading.result(60)) == list(range(100))
        (death,) = loader.failures
        assert (death.pid, death.sample, death.timed_out) == (stuck, 5, True)
        assert "SIGKILL has not ended it" in death.hint
        assert alive(stuck)

        (freezer / "freezer.state").write_text("THAWED")
        wait_until(lambda: not psutil.pid_exists(stuck), "it to be reaped")
        server.wait_logged(f"pid {stuck}, a worker that was given up, has ended")

        freeze(stuck := loader.workers[0].pid)
        keeper = server.keeper
        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: not alive(keeper))
        assert alive(stuck)
    finally:
        (freezer / "freezer.state").write_text("THAWED")
