"""The thread of `pin_memory`, with batches that pin themselves, and so need no accelerator."""

import itertools
import subprocess
import threading
import time

import pytest
import shardfeed
import torch
from harness import python_command, wait_until

PINNED = []


class Pinnable:
    def __init__(self, samples):
        self.first, self.thread = samples[0], None

    def pin_memory(self):
        if self.first == -1:
            raise MemoryError("no pinned memory")
        self.thread = threading.current_thread()
        PINNED.append(self.first)
        return self


class Keys:
    def __init__(self, keys):
        self.keys = keys

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        time.sleep(0.02)
        if self.keys[index] is None:
            raise ValueError("a bad sample")
        return self.keys[index]


@pytest.fixture(params=["DataLoader", "load"])
def make(request, monkeypatch):
    PINNED.clear()
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    if torch.__version__ < "2.7":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)

    def make(keys):
        if request.param == "load":
            return shardfeed.load(Keys(keys), collate=Pinnable, workers=1, pin_memory=True)
        return shardfeed.DataLoader(Keys(keys), collate_fn=Pinnable, num_workers=1, pin_memory=True)

    return make


def test_each_batch_is_pinned_once_on_another_thread_while_the_trainer_works(make):
    loader = make(range(6))
    for step, batch in enumerate(loader):
        assert batch.first == step
        assert batch.thread not in (None, threading.current_thread())
        wait_until(lambda step=step: list(range(min(step + 2, 6))) == PINNED, "the next batch")
    assert list(range(6)) == PINNED
    wait_until(lambda: not batch.thread.is_alive(), "the thread's end")


def test_a_batch_that_is_only_pinned_does_not_count_in_the_state(make):
    loader, resumed = make(range(6)), make(range(6))
    batches = iter(loader)
    list(itertools.islice(batches, 2))
    wait_until(lambda: len(PINNED) == 3)
    resumed.load_state_dict(loader.state_dict())
    assert [batch.first for batch in resumed] == [2, 3, 4, 5]


@pytest.mark.parametrize("key, message", [(-1, "no pinned memory"), (None, "a bad sample")])
def test_an_error_waits_for_its_turn(make, key, message):
    batches = iter(make([0, 1, key, 3]))
    assert [next(batches).first for _ in range(2)] == [0, 1]
    with pytest.raises(Exception, match=message):
        next(batches)


def test_a_thread_that_waits_for_a_batch_does_not_keep_the_trainer_from_ending():
    script = """
        import time, shardfeed, torch
        torch.accelerator.is_available = lambda: True

        class Stuck:
            def __len__(self): return 2
            def __getitem__(self, key): return str(time.sleep(1000 * key))

        batches = iter(shardfeed.load(Stuck(), workers=1, pin_memory=True))
        print(next(batches))
    """
    done = subprocess.run(python_command(script), capture_output=True, text=True, timeout=100)
    assert (done.stdout, done.stderr, done.returncode) == ("['None']\n", "", 0)
