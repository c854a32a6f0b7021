"""`stats`, `repr`, and the hints for torch's keywords."""

import inspect
import itertools
import time

import pytest
import shardfeed
from plain import Numbers
from streams import Stream
from torch.utils import data


class Stragglers:
    def __len__(self):
        return 24

    def __getitem__(self, key):
        time.sleep({5: 0.6, 6: 0.3}.get(int(key), 0))
        return int(key)


LOADERS = {
    "load": lambda: shardfeed.load(Stragglers(), batch_size=4, workers=1),
    "workers": lambda: shardfeed.DataLoader(Stragglers(), 4, num_workers=1),
    "no workers": lambda: shardfeed.DataLoader(Stragglers(), 4),
    "subset": lambda: shardfeed.DataLoader(data.Subset(Stragglers(), range(24)), 4, num_workers=1),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_figures_are_those_that_the_trainer_can_measure(name):
    loader = LOADERS[name]()
    assert loader.stats() == {"waiting_share": 0, "samples_per_second": 0, "slowest": []}
    batches, waited, start = iter(loader), 0, time.perf_counter()
    for step in range(6):
        time.sleep(0.1 * bool(step))
        began = time.perf_counter()
        next(batches)
        waited += (now := time.perf_counter()) - began
    stats = loader.stats()
    assert stats["waiting_share"] == pytest.approx(waited / (now - start), abs=0.1)
    assert stats["samples_per_second"] == pytest.approx(24 / (now - start), rel=0.2)
    slowest = dict(stats["slowest"])
    assert slowest[5] >= 0.6 and slowest[6] >= 0.3
    assert [*slowest.values()] == sorted(slowest.values(), reverse=True)

    next(iter(loader))
    assert 5 not in dict(loader.stats()["slowest"])


def test_the_slowest_samples_go_by_the_samplers_keys():
    loader = shardfeed.DataLoader(Stragglers(), 2, sampler=["1", "6", "2"], num_workers=1)
    list(loader)
    assert dict(loader.stats()["slowest"])["6"] >= 0.3


def test_a_server_tells_its_slowest_samples(serve):
    with serve("plain:Numbers", length=4, delay=0.05).connect(batch_size=2) as loader:
        list(loader)
        slowest = dict(loader.stats()["slowest"])
    assert sorted(slowest) == [0, 1, 2, 3] and min(slowest.values()) >= 0.05


def test_a_mix_tells_how_often_each_part_has_been_read():
    parts = {"small": Numbers(10), "large": Numbers(100)}
    options = {"weights": {"small": 1, "large": 1}, "epoch_size": 40, "batch_size": 4, "workers": 1}
    with shardfeed.load(parts, **options) as loader:
        assert loader.stats()["passes"] == {"small": 0, "large": 0}
        list(loader)
        list(itertools.islice(loader, 5))
        assert loader.stats()["passes"] == {"small": 3, "large": 0.3}


def test_a_loader_shows_what_was_decided(serve):
    options = {"batch_size": 4, "shuffle": True, "rank": 1, "world_size": 2}
    with shardfeed.load(Numbers(43), workers=2, **options) as loader:
        facts = "43 samples, batch_size=4, shuffle=True, seed=0, rank 1 of 2, epoch 0"
        assert repr(loader) == f"<shardfeed.Loader of 'Numbers': {facts}, workers=2, start=fork>"
    assert repr(loader) == f"<shardfeed.Loader of 'Numbers': {facts}>"
    with shardfeed.load(Stream, workers=1, start="spawn") as loader:
        assert "iterable, lanes=1," in repr(loader) and "start=spawn" in repr(loader)
    with serve("plain:ten").connect(world_size=2) as loader:
        assert repr(loader).endswith("seed=0, served>")


@pytest.mark.parametrize(
    "options, shown",
    [
        ({}, "in this process since num_workers is 0"),
        ({"num_workers": 1}, "num_workers=1, start=fork, no lanes"),
        (
            {"num_workers": 1, "worker_init_fn": abs, "multiprocessing_context": "spawn"},
            "num_workers=1, start=spawn, in lanes since there is a worker_init_fn",
        ),
    ],
)
def test_a_dataloader_shows_what_was_decided(options, shown):
    loader = shardfeed.DataLoader(Numbers(), 4, **options)
    assert repr(loader) == f"<shardfeed.DataLoader of Numbers: batch_size=4, {shown}>"


@pytest.mark.parametrize(
    "function, keyword, hint",
    [
        (shardfeed.load, "num_workers", "; pass workers=$"),
        (shardfeed.load, "collate_fn", "; pass collate=$"),
        (shardfeed.load, "sampler", "shardfeed.DataLoader"),
        (shardfeed.load, "colour", "keyword argument 'colour'$"),
        (shardfeed.connect, "num_workers", "start the server with --workers"),
        (shardfeed.connect, "collate", "start the server with --collate"),
    ],
)
def test_torchs_keywords_are_pointed_to_ours(function, keyword, hint):
    assert "**" not in str(inspect.signature(function))
    with pytest.raises(TypeError, match=hint):
        function("127.0.0.1:1", **{keyword: 2})
