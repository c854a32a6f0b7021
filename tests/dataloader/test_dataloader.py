"""`DataLoader`'s keywords, errors and warnings. test_differential.py compares it with torch's."""

import inspect
import os
import random
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import shardfeed
import torch
from harness import wait_until
from shardfeed import DataLoader
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Calls(data.Dataset):
    def __init__(self, load, length=8):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        return self.load(key)


def lists(loader):
    return [batch.tolist() for batch in loader]


def first_waits_for(path):
    return Calls(lambda key: key if key or wait_until(path.exists) else None)


def failing(*bad, error=None):
    def load(key):
        if key in bad:
            raise error or ValueError("a bad sample")
        return key

    return Calls(load)


def test_timeout_raises_and_loses_nothing(tmp_path):
    iterator = iter(DataLoader(first_waits_for(tmp_path / "go"), 4, num_workers=1, timeout=3))
    with pytest.raises(RuntimeError, match="timed out after 3 seconds"):
        next(iterator)
    (tmp_path / "go").touch()
    assert lists(iterator) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("worker_init_fn", [None, abs])
def test_out_of_order_batches_pass_a_slow_one(tmp_path, worker_init_fn):
    dataset = first_waits_for(tmp_path / "go")
    loader = DataLoader(dataset, num_workers=2, in_order=False, worker_init_fn=worker_init_fn)
    iterator = iter(loader)
    first = next(iterator).tolist()
    (tmp_path / "go").touch()
    assert first != [0]
    assert sorted([first, *lists(iterator)]) == [[n] for n in range(8)]


SPAWNED = """
import sys, shardfeed

class Mine(Exception): pass
class Item:
    def __init__(self, forked): self.forked = forked
class Set:
    def __len__(self): return 2
    def __getitem__(self, key):
        if key: raise Mine
        return Item(hasattr(__import__("sys"), "trainer"))

sys.trainer = True
batches = iter(shardfeed.DataLoader(Set(), None, num_workers=1, multiprocessing_context="spawn"))
item = next(batches)
try:
    next(batches)
except Mine:
    print(type(item) is Item, item.forked)
"""


def test_spawned_workers_are_no_forks_and_keep_the_classes_of_a_script():
    done = subprocess.run([sys.executable, "-c", SPAWNED], capture_output=True, text=True)
    assert done.stdout == "True False\n", done.stderr


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch does not warn")
@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_warns_without_an_accelerator(workers):
    with pytest.warns(UserWarning, match="no accelerator is found"):
        assert lists(DataLoader(range(2), 2, num_workers=workers, pin_memory=True)) == [[0, 1]]


def test_every_keyword_is_an_attribute():
    given = {
        "dataset": range(4),
        "batch_size": 2,
        "sampler": [3, 1],
        "num_workers": 2,
        "collate_fn": list,
        "pin_memory": True,
        "drop_last": True,
        "timeout": 9,
        "worker_init_fn": abs,
        "multiprocessing_context": torch.multiprocessing.get_context("spawn"),
        "generator": torch.Generator(),
        "prefetch_factor": 5,
        "persistent_workers": True,
        "pin_memory_device": "cuda",
        "in_order": False,
        "retries": 7,
        "sample_timeout": "30s",
        "on_error": "skip",
        "max_skipped": 3,
    }
    loader = DataLoader(**given)
    assert {name: getattr(loader, name) for name in given} == given
    ours, torchs = ([*inspect.signature(c).parameters] for c in (DataLoader, data.DataLoader))
    assert ours[: len(torchs)] == torchs
    assert set(ours) == {*given, "shuffle", "batch_sampler"}
    assert loader.batch_sampler.sampler is given["sampler"]


@pytest.mark.parametrize("bad", [{"retries": -1}, {"on_error": "ignore"}, {"max_skipped": -1}])
def test_a_bad_added_keyword_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        DataLoader(range(4), **bad)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("key", [int, str, lambda n: (n, "crop")])
@pytest.mark.parametrize("error", [ValueError(), StopIteration()], ids=repr)
def test_skips_exactly_the_bad_samples(workers, key, error):
    keys = [key(n) for n in range(8)]
    bad = [keys[1], keys[4], keys[5]]
    options = {"num_workers": workers, "collate_fn": list, "on_error": "skip", "max_skipped": 3}
    loader = DataLoader(failing(*bad, error=error), 2, sampler=keys, **options)
    with pytest.warns(RuntimeWarning, match="skipped"):
        for _ in range(2):
            assert list(loader) == [keys[:1], keys[2:4], keys[6:]]
    assert [skipped.sample for skipped in loader.skipped] == bad
    assert {skipped.type for skipped in loader.skipped} == {type(error).__name__}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("most", [0, 1])
def test_raises_past_max_skipped(workers, most):
    loader = DataLoader(failing(2, 5), 2, num_workers=workers, on_error="skip", max_skipped=most)
    seen = []
    with pytest.raises(ValueError, match="a bad sample"):
        for batch in loader:
            seen.append(batch.tolist())
    assert seen == [[0, 1], [3]][: most + 1]
    assert [skipped.sample for skipped in loader.skipped] == [2][:most]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_changed_attribute_is_seen_unless_persistent(persistent):
    dataset = Calls(lambda key: dataset.scale, length=1)
    dataset.scale = 1
    loader = DataLoader(dataset, num_workers=1, persistent_workers=persistent)
    assert lists(loader) == [[1]]
    dataset.scale = 2
    assert lists(loader) == [[1 if persistent else 2]]


class Plain:
    def __iter__(self):
        return iter(range(4))


class Repeats(Plain, data.IterableDataset):
    pass


class Splits(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, 4, info.num_workers))


def test_an_unsplit_iterable_dataset_repeats_with_a_warning():
    with pytest.warns(UserWarning, match="each of the 2 workers gives all"):
        assert lists(DataLoader(Repeats(), 2, num_workers=2)) == [[0, 1], [0, 1], [2, 3], [2, 3]]


@pytest.mark.parametrize(("dataset", "workers"), [(Splits(), 2), (Plain(), 0), (Plain(), 1)])
def test_each_item_once_and_no_warning(dataset, workers):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(DataLoader(dataset, None, num_workers=workers)) == [0, 1, 2, 3]
    assert not [warning for warning in caught if "gives all" in str(warning.message)]


class NeedsFour(Exception):
    def __init__(self, a, b, c, d):
        super().__init__(a, b, c, d)


class HoldsLock(Exception):
    def __init__(self, text):
        super().__init__(text)
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("error", "arrives_as"),
    [
        (NeedsFour(1, 2, 3, 4), RuntimeError),
        (HoldsLock("locked"), HoldsLock),
        (ValueError("é" * 2**20), ValueError),
        (IndexError("beyond"), IndexError),
        (KeyError("absent"), KeyError),
        (StopIteration("early"), RuntimeError),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_awkward_exception_arrives_in_its_turn(error, arrives_as):
    iterator = iter(DataLoader(failing(3, error=error), 2, num_workers=2))
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(arrives_as) as caught:
        next(iterator)
    assert caught.type is arrives_as
    for part in (f"Caught {type(error).__name__}", "sample 3", "in load\n", str(error)):
        assert part in str(caught.value)
    assert lists(iterator) == [[4, 5], [6, 7]]


def test_stop_iteration_from_a_sample_does_not_end_an_epoch_without_workers():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(failing(3, error=StopIteration())))


def test_a_value_that_cannot_be_sent_is_an_error():
    dataset = Calls(lambda key: {"handle": threading.Lock() if key == 1 else key}, length=3)
    iterator = iter(DataLoader(dataset, None, num_workers=1))
    assert next(iterator) == {"handle": 0}
    with pytest.raises(TypeError, match=r"(?s)sample 1.*lock"):
        next(iterator)
    assert list(iterator) == [{"handle": 2}]


def test_an_error_of_worker_init_fn_keeps_its_type():
    iterator = iter(DataLoader(range(4), num_workers=1, worker_init_fn=lambda worker: 1 / worker))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(iterator)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_of_the_sampler_comes_in_its_turn(workers):
    iterator = iter(
        DataLoader(range(7), sampler=(6 // n for n in (3, 2, 1, 0)), num_workers=workers)
    )
    assert [next(iterator).item() for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(iterator)


def test_a_dataset_with_a_sampler_needs_no_length():
    assert lists(DataLoader(Calls(abs, length=None), sampler=[5], num_workers=1)) == [[5]]


@pytest.mark.parametrize("collate_fn", [None, lambda samples: data.default_collate(samples)])
def test_nothing_is_put_in_dev_shm(collate_fn):
    def mapped(pid):
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split(None, 5)[-1] for line in maps if "/dev/shm/" in line}

    def collate(samples):
        batch = collate_fn(samples)
        assert not batch.is_shared()
        return batch

    before = mapped(os.getpid())
    dataset = Calls(lambda key: torch.full((2**18,), key))
    options = {"collate_fn": collate_fn and collate, "persistent_workers": True}
    loader = DataLoader(dataset, 2, num_workers=2, **options)
    batches = list(loader)
    assert [batch[0, 0].item() for batch in batches] == [0, 2, 4, 6]
    for pid in (os.getpid(), *(worker.pid for worker in loader.workers)):
        assert mapped(pid) <= before


def test_draws_are_the_same_for_any_number_of_workers():
    dataset = Calls(lambda _: np.array([random.random(), np.random.rand(), torch.rand(()).item()]))

    def two_epochs(workers):
        torch.manual_seed(0)
        loader = shardfeed.DataLoader(dataset, 2, num_workers=workers)
        return torch.cat([*loader, *loader]).flatten().tolist()

    draws = two_epochs(1)
    assert len(set(draws)) == 48
    assert two_epochs(2) == two_epochs(3) == draws
