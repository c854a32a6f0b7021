"""Samples that always kill their worker."""

import pickle
import signal

import pytest
import shardfeed
from harness import SETS, flat, indices, read_until, source


def line_of(text):
    lines = (SETS / "faulty.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.mark.parametrize(
    ("fault", "number", "exit_code", "code", "text"),
    [
        ("segv", signal.SIGSEGV, None, "ctypes.string_at(0)", "invalid memory access at 0x0"),
        ("bus", signal.SIGBUS, None, "mapped[4096]", "mapped file was truncated"),
        ("abort", signal.SIGABRT, None, "os.abort()", "about to abort"),
        ("fpe", signal.SIGFPE, None, None, "in fpe"),
        ("overflow", signal.SIGSEGV, None, None, "in overflow"),
        ("term", signal.SIGTERM, None, None, "SIGTERM from pid"),
        ("realtime", signal.SIGRTMIN + 1, None, None, "killed by signal"),
        ("exit3", None, 3, None, "exited with code 3"),
        ("exit0", None, 0, None, "exited with code 0"),
    ],
)
def test_the_report_names_sample_cause_and_line(serve, fault, number, exit_code, code, text):
    server = serve("faulty:Faulty", faults={57: fault})
    loader = server.connect(batch_size=4)
    got, death = read_until(shardfeed.WorkerDied, loader)

    assert got == list(range(56))
    assert (death.sample, death.signal, death.exit_code) == (57, number, exit_code)
    assert (death.attempts, death.timed_out, death.out_of_memory) == (3, False, False)
    assert text in str(death)
    assert f"(pid {death.pid} on {death.host})" in str(death)
    assert 'on_error="skip"' in death.hint
    if code:
        assert death.signal_name == number.name
        assert f'faulty.py", line {line_of(code)}, in {fault}' in death.stack
        assert "in __getitem__" in death.stack.splitlines()[0]
    assert [earlier.attempts for earlier in loader.failures] == [1, 2]
    assert len({death.pid, *(earlier.pid for earlier in loader.failures)}) == 3
    server.wait_logged(str(death).replace("\n", "\n  "))

    copy = pickle.loads(pickle.dumps(death))
    assert (type(copy), str(copy), vars(copy)) == (shardfeed.WorkerDied, str(death), vars(death))


def test_other_trainers_carry_on(serve, background):
    server = serve("faulty:Faulty", faults={1: "segv"}, length=2000, delay=0.001)
    other = background(indices, server.connect(rank=0, world_size=2))
    _, death = read_until(shardfeed.WorkerDied, server.connect(rank=1, world_size=2))
    assert death.sample == 1
    assert flat(other.result(60)) == list(range(0, 2000, 2))


def test_only_the_sample_being_loaded_is_charged(serve):
    server = serve("faulty:Faulty", "--retries", 1, faults={4: "segv", 6: "exit3"})
    loader = server.connect(batch_size=4, on_error="skip")
    assert indices(loader)[1] == [5, 7]
    assert [(d.sample, d.attempts) for d in loader.failures] == [(4, 1), (4, 2), (6, 1), (6, 2)]


def test_a_crash_in_getitems_is_traced_to_one_sample(serve):
    loader = serve("faulty:FaultyTogether", faults={13: "segv"}).connect(batch_size=8)
    got, death = read_until(shardfeed.WorkerDied, loader)
    assert (got, death.sample, death.attempts) == (list(range(8)), 13, 3)
    assert "8 samples" in str(loader.failures[0])


def test_a_crash_in_collate_blames_no_sample_and_is_not_skipped(serve):
    server = serve("plain:Numbers", "--collate", source("faulty:crashing_collate"))
    _, death = read_until(shardfeed.WorkerDied, server.connect(batch_size=50, on_error="skip"))
    assert (death.sample, death.attempts) == (None, 3)
    assert "collating 50 samples" in str(death)
    assert "in crashing_collate" in death.stack


def test_a_sample_that_kills_the_template_is_not_tried_for_ever(serve):
    server = serve("faulty:Faulty", "--workers", 1, faults={2: "kill_template"}, length=3)
    with pytest.raises((shardfeed.WorkerDied, shardfeed.DatasetError), match="the template"):
        list(server.connect())


def test_a_worker_that_always_dies_after_its_batch_is_not_replaced_for_ever(serve):
    # It takes too long to count as a failed start.
    server = serve("faulty:Faulty", "--workers", 1, faults={0: "close"}, length=1, delay=2.1)
    with pytest.raises(shardfeed.WorkerDied, match="3 of 3 attempts"):
        list(server.connect())


def test_after_an_error_the_same_batch_is_asked_for_again(serve):
    loader = serve("faulty:Faulty", "--retries", 0, faults={1: "exit3"}).connect()
    batches = iter(loader)
    next(batches)
    for _ in range(2):
        with pytest.raises(shardfeed.WorkerDied, match="sample 1 "):
            next(batches)
    assert loader.state_dict()["position"] == 1
