"""`RemoteDataset`, alone and under a `DataLoader`."""

import io
import itertools
import os
import pickle
import signal

import numpy as np
import pytest
import shardfeed
import torch
from formats import FORMATS, ids, write
from harness import digests, flat
from torch.utils.data import DistributedSampler, WeightedRandomSampler

LENGTH = 500
DATA = f"""
import numpy as np

class Numbers:
    def __init__(self, bad=None):
        self.bad = bad

    def __len__(self):
        return {LENGTH}

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError("no such photo")
        return {{"index": index, "noise": np.random.rand(2)}}

def join(samples):
    return [sample["index"] for sample in samples]

stream = type("Stream", (), {{"__iter__": lambda self: iter(range(9))}})()
"""
LOCAL = [{"index": index} for index in range(LENGTH)]


@pytest.fixture
def start(start_server, tmp_path):
    path = write(tmp_path / "data.py", DATA)
    return lambda *flags: start_server(f"python:{path}:Numbers", "--workers", 2, *flags)


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


class Growing:
    """A batch sampler whose batches, and their number, depend on the epoch."""

    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(LENGTH).split(7 + 5 * self.epoch))


SAMPLERS = {
    "weighted": lambda data: {
        "sampler": WeightedRandomSampler(torch.arange(LENGTH) + 1.0, 300),
        "batch_size": 8,
    },
    "distributed": lambda data: {
        "sampler": DistributedSampler(data, num_replicas=3, rank=1, seed=4),
        "batch_size": 8,
    },
    "growing": lambda data: {"batch_sampler": Growing()},
}


def run(loader, epochs):
    for epoch in epochs:
        for sampler in loader.sampler, loader.batch_sampler:
            getattr(sampler, "set_epoch", id)(epoch)
        yield from loader


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sampler_gives_the_same_indices_as_locally_and_resumes_exactly(start, sampler, workers):
    remote = shardfeed.RemoteDataset(start().address)

    def make(kind, data, seed=0):
        torch.manual_seed(seed)
        return kind(data, num_workers=workers, **SAMPLERS[sampler](data))

    whole = list(run(make(shardfeed.DataLoader, remote), [0, 1]))
    assert indices(whole) == indices(run(make(torch.utils.data.DataLoader, LOCAL), [0, 1]))
    assert len({tuple(batch["noise"][0].tolist()) for batch in whole}) == len(whole)

    first, taken = make(shardfeed.DataLoader, remote), len(whole) - 9
    batches = run(first, [0, 1])
    assert digests(itertools.islice(batches, taken)) == digests(whole[:taken])
    torch.save(first.state_dict(), saved := io.BytesIO())
    second = make(shardfeed.DataLoader, remote, seed=99)
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert digests(run(second, [1])) == digests(whole[taken:])


def test_the_batches_stay_through_the_death_of_a_worker_and_of_a_replica(start):
    servers = start(), start()
    remote = shardfeed.RemoteDataset([server.address for server in servers])

    def make():
        torch.manual_seed(0)
        sampler = torch.utils.data.RandomSampler(remote, True, 20_000)
        return shardfeed.DataLoader(remote, 16, sampler=sampler)

    quiet, batches = digests(make()), []
    for step, batch in enumerate(make()):
        batches.append(batch)
        if step == 20:
            os.kill(servers[0].status()["datasets"][0]["workers"][0]["pid"], signal.SIGKILL)
        if step == 300:
            servers[1].stop(signal.SIGKILL)
    assert digests(batches) == quiet


def test_the_server_collates_unless_the_loader_has_its_own_way(start, tmp_path):
    remote = shardfeed.RemoteDataset(start("--collate", f"python:{tmp_path}/data.py:join").address)
    assert next(iter(shardfeed.DataLoader(remote, 3))) == [0, 1, 2]
    own = shardfeed.DataLoader(remote, 3, collate_fn=lambda samples: samples)
    assert [sample["index"] for sample in next(iter(own))] == [0, 1, 2]
    single = shardfeed.DataLoader(remote, None, sampler=[-1, np.int64(4)])
    assert [sample["index"] for sample in single] == [LENGTH - 1, 4]


def test_it_is_an_ordinary_dataset(start):
    remote = shardfeed.RemoteDataset(start().address)
    assert (len(remote), remote[-1]["index"], remote.__getitems__([])) == (LENGTH, LENGTH - 1, [])
    assert pickle.loads(pickle.dumps(remote))[7]["index"] == 7
    many = [index % LENGTH for index in range(30_000)]
    assert [sample["index"] for sample in remote.__getitems__(many)] == many
    # Each is a call, and the server would hang up on a client that broke many off.
    assert [remote[index]["index"] for index in many[:1500]] == many[:1500]

    def noise(seed):
        torch.manual_seed(seed)
        return [remote[0]["noise"].tolist() for _ in range(2)]

    assert noise(0) == noise(0) != noise(1) and noise(0)[0] != noise(0)[1]
    subset = torch.utils.data.Subset(remote, range(10, 20))
    loader = torch.utils.data.DataLoader(subset, 5, num_workers=2, multiprocessing_context="fork")
    assert flat(indices(loader)) == list(range(10, 20))


@pytest.mark.parametrize("name", ["npy", "parquet", "jsonl-gz"])
def test_files_are_read_at_any_indices(start_server, tmp_path, name):
    folder, _ = FORMATS[name](tmp_path / "set", [300, 1, 199])
    flags = ["--block-bytes=1KiB"] * (name == "jsonl-gz")
    server = start_server(folder, "--workers", 2, "--split=[100:]", *flags)
    remote, wanted = shardfeed.RemoteDataset(server.address), torch.randint(400, (900,)).tolist()
    for options in {}, {"collate_fn": lambda samples: torch.utils.data.default_collate(samples)}:
        loader = shardfeed.DataLoader(remote, 64, sampler=wanted, **options)
        assert flat(map(ids, loader)) == [100 + index for index in wanted]


def test_bad_indices_and_bad_samples_are_named(start, start_server, tmp_path):
    remote = shardfeed.RemoteDataset(start("--args", '{"bad": 5}').address)
    for batch, error, words in [
        ([1, LENGTH], IndexError, "500 is out of range for 500"),
        (["a"], TypeError, "integer"),
        ([], ValueError, "no indices"),
        ([200] * 40_000, ValueError, "smaller batches"),
        ([4, 5], KeyError, "no such photo"),
    ]:
        batches = iter(shardfeed.DataLoader(remote, batch_sampler=[[0], batch]))
        assert indices([next(batches)]) == [[0]]
        with pytest.raises(error, match=words):
            next(batches)
    with pytest.raises(shardfeed.SampleError, match="no such photo"):
        remote[5]
    loader = shardfeed.DataLoader(remote, 4, sampler=range(8), on_error="skip")
    assert indices(loader) == [[0, 1, 2, 3], [4, 6, 7]]
    assert [error.sample for error in loader.skipped] == [5]

    stream = start_server(f"python:{tmp_path}/data.py:stream", "--workers", 1)
    with pytest.raises(shardfeed.DatasetError, match="iterable"):
        shardfeed.RemoteDataset(stream.address)


def test_after_a_bad_sample_the_epoch_goes_on_as_in_torch(start):
    remote = shardfeed.RemoteDataset(start("--args", '{"bad": 5}').address)
    loader = shardfeed.DataLoader(remote, sampler=[1, 5, 5, *range(10, 40)])
    batches = iter(loader)
    assert indices([next(batches)]) == [[1]]
    for _ in range(2):
        with pytest.raises(KeyError):
            next(batches)
    assert loader.state_dict()["batches"] == 3
    assert flat(indices(batches)) == list(range(10, 40))
