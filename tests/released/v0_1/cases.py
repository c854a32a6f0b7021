"""What a user of this release has written. `data` is the folder that data.zip is unpacked in."""

import collections
import json
import random
import zlib
from functools import partial

import numpy as np
import pytest
import shardfeed
import torch
from harness import wait_until
from probes import get
from released.states import Saved
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info


def shared_draws():
    return [random.randrange(1000), np.random.randint(1000), int(torch.randint(1000, ()))]


class Indexed:
    """A sample is its index, and a draw from each global generator."""

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.tensor([index, *shared_draws()])


class Owning(Indexed):
    """It also draws from a generator of each kind, each reached in another way."""

    def __init__(self):
        python = random.Random(1)
        self.closure = lambda: python.randrange(1000)
        self.legacy = np.random.RandomState(2)
        self.parts = {"numpy": [np.random.default_rng(3)]}
        self.torch = partial(torch.randint, 1000, (), generator=torch.Generator().manual_seed(4))

    def __getitem__(self, index):
        # Unlike a Generator's methods, its raw bits are the same in every version of NumPy.
        bits = self.parts["numpy"][0].bit_generator.random_raw() % 1000
        own = [self.closure(), self.legacy.randint(1000), bits, int(self.torch())]
        return torch.tensor([index, *shared_draws(), *own])


class Epochs(Indexed):
    def set_epoch(self, epoch):
        self.drawn = [epoch, *shared_draws()]

    def __getitem__(self, index):
        return torch.tensor([index, *self.drawn])


def own_keys():
    info = get_worker_info()
    return list(range(info.id, 11, info.num_workers) if info else range(11))


class Stream(IterableDataset):
    def __iter__(self):
        keys = own_keys()
        for place in torch.randperm(len(keys)):
            yield torch.tensor([keys[place], *shared_draws()])


class Stateful(IterableDataset):
    position = 0

    def __iter__(self):
        for key in own_keys()[self.position :]:
            self.position += 1
            yield torch.tensor([key, *shared_draws()])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def loaded(kind, **options):
    options = {"batch_size": 2, "seed": 5, "workers": 1, **options}
    return lambda data, rank: shardfeed.load(kind(), rank=rank, **options)


def from_files(data, rank):
    windows = {"dtype": "int64", "seq_len": 1, "stride": 400, "shuffle_window": "16KiB"}
    return shardfeed.load(data / "bin", batch_size=3, shuffle=True, seed=5, workers=1, **windows)


def from_a_table(data, rank):
    options = {"batch_size": 1500, "shuffle": True, "seed": 5, "shuffle_window": "16KiB"}
    return shardfeed.load(data / "parquet", collate=ends, workers=1, **options)


def ends(rows):
    return torch.tensor([row["a"] for row in rows[:3] + rows[-3:]])


LOADER_STATES = {
    "mid-epoch": Saved(loaded(Owning, shuffle=True), step=2),
    "epoch-end": Saved(loaded(Indexed, shuffle=True), step=None),
    "in-order": Saved(loaded(Epochs, batch_size=None), step=8),
    "ranks": Saved(loaded(Indexed, shuffle=True, world_size=3), step=1, ranks=3),
    "token-files": Saved(from_files, step=2),
    "table-files": Saved(from_a_table, step=1),
    "iterable": Saved(loaded(Stream, lanes=2), step=3),
    "iterable-end": Saved(loaded(Stream, lanes=2), step=None),
    "iterable-ranks": Saved(loaded(Stream, lanes=2, world_size=2, tail="drop"), step=1, ranks=2),
    "iterable-with-state": Saved(loaded(Stateful, lanes=2), step=3),
}


def like_torch(kind, **options):
    return lambda data, rank: shardfeed.DataLoader(kind(), 2, **options)


def with_a_generator(data, rank):
    return shardfeed.DataLoader(Indexed(), 2, True, generator=torch.Generator().manual_seed(6))


def distributed(data, rank):
    sampler = DistributedSampler(Indexed(), 2, 1, seed=7)
    return shardfeed.DataLoader(Indexed(), 2, sampler=sampler, num_workers=1)


SHUFFLED = {"shuffle": True, "num_workers": 2}
LANES = {**SHUFFLED, "worker_init_fn": abs, "persistent_workers": True}

DATALOADER_STATES = {
    "no-workers": Saved(like_torch(Indexed, shuffle=True), step=2),
    "no-workers-generator": Saved(with_a_generator, step=2),
    "no-workers-iterable": Saved(like_torch(Stream), step=2),
    "no-workers-iterable-with-state": Saved(like_torch(Stateful), step=2),
    "workers": Saved(like_torch(Owning, **SHUFFLED), step=2),
    "workers-end": Saved(like_torch(Indexed, **SHUFFLED), step=None),
    "workers-lanes": Saved(like_torch(Owning, **LANES), step=3),
    # The loader that resumes is at epoch 0, and has to finish epoch 3.
    "workers-distributed": Saved(
        distributed, step=1, passes=1, prepare=lambda loader: loader.sampler.set_epoch(3)
    ),
    "workers-iterable": Saved(like_torch(Stream, num_workers=2), step=3),
    "workers-iterable-with-state": Saved(like_torch(Stateful, num_workers=2), step=3),
}


def order(make, world_size=1, epoch=0, **options):
    """The fingerprint, and the indices in each batch of each rank."""

    def observe(data):
        ranks = []
        for rank in range(world_size):
            with make(rank=rank, world_size=world_size, **options) as loader:
                loader.set_epoch(epoch)
                ranks.append([batch.reshape(len(batch), -1)[:, 0].tolist() for batch in loader])
                fingerprint = loader.state_dict()["fingerprint"]
        return {"fingerprint": fingerprint, "ranks": ranks}

    return observe


def order_of_files(extension, **options):
    def observe(data):
        reading = {"batch_size": 6000, "shuffle": True, "seed": 7, "output": "numpy", **options}
        with shardfeed.load(data / extension, shuffle_window="16KiB", workers=1, **reading) as own:
            (batch,), fingerprint = own, own.state_dict()["fingerprint"]
        rows = batch.get("__key__", batch.get("a")) if isinstance(batch, dict) else batch
        rows = np.array(rows, "<i8").ravel()
        return {"fingerprint": fingerprint, "first": rows[:8].tolist(), "crc32": zlib.crc32(rows)}

    return observe


def numbers(length=21, folder=None):
    return range(length)


SHUFFLE = partial(shardfeed.load, numbers, batch_size=4, shuffle=True, workers=1)
DEAL = partial(shardfeed.load, Stream, batch_size=2)
FORMATS = ["arrow", "csv", "jsonl", "jsonl.gz", "npy", "npz", "parquet", "pt", "safetensors", "tar"]

ORDERS = {
    "shuffle": order(SHUFFLE),
    "shuffle-negative-seed": order(SHUFFLE, seed=-1, epoch=9),
    "shuffle-labelled": order(
        SHUFFLE,
        version="2",
        args={"length": 9, "folder": {"b": (1, 2.5), "a": None}},
        transform=abs,
    ),
    **{f"tail-{t}": order(SHUFFLE, 2, tail=t) for t in ("spread", "drop", "pad", "uneven")},
    "tail-spread-borrowing": order(SHUFFLE, 2, batch_size=5),
    "lanes": order(DEAL),
    **{f"lanes-{t}": order(DEAL, 2, lanes=2, batch_size=5, tail=t) for t in ("pad", "uneven")},
    "lanes-drop": order(DEAL, 2, lanes=2, tail="drop"),
    **{f"files-{extension}": order_of_files(extension) for extension in FORMATS},
    "files-bin": order_of_files("bin", dtype="int64", seq_len=1),
}


def check_settings(server, folder):
    """What shardfeed.toml does that its batches do not show."""
    assert (folder / "feed.sock").is_socket()
    page = get(server, "/metrics")[1]
    assert f"shardfeed_buffer_limit_bytes {64 << 20}\n" in page, page
    assert "level" in json.loads(server.log.splitlines()[0])
    with server.connect("table") as loader:
        wait_until(lambda: len(loader.workers) == 3, "three workers")
    with pytest.raises(shardfeed.Unauthenticated):
        server.connect("table", token="another")
    with server.connect("count", batch_size=51) as loader, pytest.raises(ValueError, match="50"):
        next(iter(loader))


Point = collections.namedtuple("Point", "x y")

# All but the two that hold a `long double`, which differs between machines.
TYPES = """
    bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2 int16 uint16 float16 bfloat16 int32 uint32 float32 complex32 int64 uint64
    float64 complex64 complex128
""".split()  # noqa: SIM905


def every_kind(samples=None):
    """The batch in batch.binpb."""
    bits = torch.tensor([0, 1, 1, 0, 1, 0, 0, 0] * 4, dtype=torch.uint8).reshape(2, 16)
    return {
        "types": [bits.view(getattr(torch, name)) for name in TYPES],
        "shapes": [torch.tensor(1.5), torch.zeros(0, 3), torch.arange(24).reshape(2, 3, 4)],
        "plain": (None, True, -(2**63), 0.1, "naïve 語", "file-\udcff", b"\0\xffbytes"),
        "named": Point(1, [(), {}]),
        (5, "key"): {None: False, 2.5: ""},
    }
