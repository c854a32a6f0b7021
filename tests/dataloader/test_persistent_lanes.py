"""Persistent workers carry an iterable dataset from one epoch to the next, whatever dies."""

import itertools
import os
import random
import signal

import pytest
import shardfeed
import torch
from harness import digests, wait_gone


class Drawing(torch.utils.data.IterableDataset):
    """Everything in an item depends on the epochs before."""

    def __init__(self, length=12):
        self.epochs = 0
        self.order = list(range(length))
        self.own = random.Random(1)
        self.handle = None

    def __iter__(self):
        self.handle = self.handle or iter(())
        self.epochs += 1
        self.own.shuffle(self.order)
        info = torch.utils.data.get_worker_info()
        for index in self.order[info.id :: info.num_workers]:
            yield index, self.epochs, random.random(), torch.rand(1)


class Stateful(Drawing):
    """Its `load_state_dict` is for the next `__iter__` alone."""

    resume = 0

    def __iter__(self):
        self.taken, self.resume = self.resume, 0
        while self.taken < 6:
            self.taken += 1
            yield self.taken, torch.utils.data.get_worker_info().id, random.random()

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.resume = state["taken"]


def make(dataset, kind=shardfeed.DataLoader):
    seeded = torch.Generator().manual_seed(0)
    return kind(dataset, 2, num_workers=2, persistent_workers=True, generator=seeded)


def kill_workers(loader):
    pids = [worker.pid for worker in loader.workers]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_gone(pids)


def epochs(loader, steps=None, kill_at=None):
    """Three of them. `kill_at` is a step of the second, where -1 is before it and 6 after it."""
    got = []
    for epoch in range(3):
        if (epoch, kill_at) in [(1, -1), (2, 6)]:
            kill_workers(loader)
        for step, batch in enumerate(itertools.islice(loader, steps)):
            got.append(batch)
            if (epoch, step) == (1, kill_at):
                kill_workers(loader)
    return digests(got)


@pytest.mark.parametrize("dataset", [Drawing, Stateful])
@pytest.mark.parametrize("kill_at", [-1, 0, 5, 6])
@pytest.mark.parametrize("steps", [None, 6], ids=["to the end", "to the last batch"])
def test_later_epochs_are_torchs_whenever_workers_are_killed(dataset, kill_at, steps):
    expected = epochs(make(dataset(), torch.utils.data.DataLoader), steps)
    assert epochs(make(dataset()), steps, kill_at) == expected


def test_epochs_that_are_left_early_do_not_depend_on_kills_or_timing():
    runs = [epochs(make(Drawing(20_000)), 3, kill_at) for kill_at in (None, None, -1, 1)]
    assert runs[1:] == runs[:1] * 3
    assert len(set(runs[0])) == 9


@pytest.mark.parametrize("steps", [3, 6, None])
def test_a_state_carries_into_the_epochs_after_it(steps, tmp_path):
    expected = epochs(make(Drawing()))
    first = make(Drawing())
    got = [*first, *itertools.islice(first, steps)]
    torch.save(first.state_dict(), tmp_path / "state")
    second = make(Drawing())
    second.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    while len(got) < 18:
        got += second
    assert digests(got) == expected


def test_what_cannot_be_carried_is_warned_of():
    class Cycling(Drawing):
        def __iter__(self):
            self.source = itertools.islice(self.source, 1, None)
            return super().__iter__()

    dataset = Cycling()
    dataset.source = itertools.count()
    with pytest.warns(
        RuntimeWarning, match="lacks what earlier epochs did to the dataset's source"
    ):
        epochs(make(dataset), kill_at=-1)


def test_generators_that_are_equal_in_all_lanes_stay_so_when_only_some_lanes_have_ended():
    class Shards(Drawing):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            for shard in self.own.sample(range(3), 3)[info.id :: info.num_workers]:
                yield from range(20 * shard, 20 * shard + 20)

    loader = make(Shards())
    assert len(list(itertools.islice(loader, 22))) == 22
    for _ in range(5):
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(60))


@pytest.mark.filterwarnings("ignore:Endless does not ask")
def test_a_stream_that_goes_on_across_epochs_loses_only_what_torch_prefetches():
    class Endless(Drawing):
        def __iter__(self):
            while True:
                self.epochs += 1
                yield self.epochs

    def run(kind):
        loader = kind(Endless(), num_workers=2, persistent_workers=True, prefetch_factor=2)
        return [[int(item) for item in itertools.islice(loader, 3)] for _ in range(4)]

    assert run(shardfeed.DataLoader) == run(torch.utils.data.DataLoader)


def test_a_stage_of_a_webdataset_pipeline_keeps_its_count_of_epochs():
    import webdataset

    def pipeline():
        shards = webdataset.SimpleShardList([f"{number}.tar" for number in range(24)])
        return webdataset.DataPipeline(
            shards, webdataset.detshuffle(24, 24), webdataset.split_by_worker
        )

    assert epochs(make(pipeline()), kill_at=-1) == epochs(
        make(pipeline(), torch.utils.data.DataLoader)
    )
