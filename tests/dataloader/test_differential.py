"""`shardfeed.DataLoader` and `patch` against torch's loader, over random datasets and arguments.

A test's id is its seed. DIFFERENTIAL_SEEDS=100:400 runs another range.
"""

import collections
import dataclasses
import os
import random
from collections.abc import Mapping

import numpy as np
import pytest
import shardfeed
import torch
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEEDS = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", "0:80").split(":")))
Pair = collections.namedtuple("Pair", "left right")


class Tagged(torch.Tensor):
    pass


class Row(list):
    pass


class OwnError(Exception):
    pass


class Fussy(Exception):
    def __init__(self, a, b):
        super().__init__(a, b)


@dataclasses.dataclass
class Box:
    content: object


LEAVES = [
    lambda n: n,
    lambda n: n / 3,
    lambda n: n % 2 == 0,
    lambda n: n if n % 3 else n + 0.5,
    lambda n: f"é{n}",
    lambda n: b"%d" % n,
    lambda n: np.float32(n),
    lambda n: np.str_(n),
    lambda n: np.array(n),
    lambda n: np.arange(6, dtype=np.int16).reshape(2, 3).T + n,
    lambda n: np.zeros((0, 2)),
    lambda n: torch.tensor(n),
    lambda n: torch.full((2, 2), n, dtype=torch.bfloat16),
    lambda n: torch.full((2,), n, dtype=torch.float32 if n % 4 else torch.int32),
    lambda n: torch.full((3,), n).as_subclass(Tagged),
]
UNCOLLATABLE = [lambda n: None, Box, lambda n: torch.ones(1 + n // 5), lambda n: [n] * (1 + n // 5)]
CONTAINERS = [
    list,
    tuple,
    Row,
    lambda parts: Pair(parts[0], parts[-1]),
    lambda parts: {f"field {i}": part for i, part in enumerate(parts)},
    lambda parts: dict(enumerate(parts)),
    lambda parts: collections.OrderedDict(zip("zyx", parts, strict=False)),
    lambda parts: collections.defaultdict(list, zip("abc", parts, strict=False)),
    lambda parts: collections.UserDict(zip("abc", parts, strict=False)),
]
COLLATES = [
    lambda samples: samples,
    Box,
    lambda samples: {"text": np.array([type(samples).__name__]), "all": (samples, np.arange(3))},
    lambda samples: Box(data.default_collate([samples])),
]
KEYS = [
    int,
    np.int64,
    torch.tensor,
    str,
    lambda n: -n,
    lambda n: n + 2**63,
    lambda n: n + 2**70,
    lambda n: (n, "crop"),
    Box,
]
ERRORS = [
    ValueError,
    KeyError,
    IndexError,
    OSError,
    OwnError,
    lambda text: Fussy(text, 2),
]


def random_form(rng, depth=0):
    """A function from a number to a sample."""
    if depth == 2 or rng.random() < 0.35:
        return rng.choice(UNCOLLATABLE if rng.random() < 0.05 else LEAVES)
    container = rng.choice(CONTAINERS)
    parts = [random_form(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    return lambda n: container([part(n) for part in parts])


def number(key):
    key = key.content if isinstance(key, Box) else key[0] if isinstance(key, tuple) else key
    return abs(int(key)) % 2**63


def draws():
    return [random.random(), np.random.rand(), torch.rand(())]


def identity():
    info = data.get_worker_info()
    return [info.id, info.num_workers, info.seed, type(info.dataset).__name__] if info else [-1]


def initialize(worker):
    random.seed(torch.initial_seed() + 7 * worker)


class Samples:
    def __init__(self, rng, extras):
        self.length = rng.choice([0, 1, *range(5, 24)])
        self.form, self.extras = random_form(rng), extras
        self.bad = {rng.randrange(24): rng.choice(ERRORS) for _ in range(rng.choice([0, 0, 3]))}

    def __len__(self):
        return self.length

    def load(self, key):
        if (n := number(key)) in self.bad:
            raise self.bad[n]("a bad sample")
        return (self.form(n), repr(key), *(extra() for extra in self.extras))


class Indexed(Samples, data.Dataset):
    def __getitem__(self, key):
        return self.load(key)


class Batched(Indexed):
    def __getitems__(self, keys):
        keys = range(keys.start, keys.stop) if isinstance(keys, slice) else keys
        return [(*self.load(key), type(keys).__name__) for key in keys]


class Repeating(Samples, data.IterableDataset):
    def __iter__(self):
        return (self.load(n) for n in range(self.length))


class Splitting(Samples, data.IterableDataset):
    """Unevenly, and with an iterator that goes on after an error."""

    def __iter__(self):
        info = data.get_worker_info()
        own = [n for n in range(self.length) if not info or n * n % info.num_workers == info.id]
        return map(self.load, own)


class Eager:
    """A sampler that draws from torch's generator as soon as `iter` is called."""

    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        return iter([self.keys[i] for i in torch.randperm(len(self.keys))])


class OwnIterator:
    """It starts again at each `iter`, one key further on."""

    def __init__(self, keys):
        self.keys, self.first = keys, -1

    def __iter__(self):
        self.next = self.first = self.first + 1
        return self

    def __next__(self):
        if self.next >= len(self.keys):
            raise StopIteration
        self.next += 1
        return self.keys[self.next - 1]


class Endless:
    """It goes on from where it was last drawn, and draws from torch's generator for each key."""

    def __init__(self, keys):
        self.keys, self.drawn = keys, 0

    def __iter__(self):
        while self.keys:
            self.drawn += 1
            yield self.keys[(self.drawn + int(torch.randint(3, ()))) % len(self.keys)]


class Stateful:
    """Its epoch counts up when it is drawn to its end."""

    def __init__(self, keys):
        self.keys, self.epoch = keys, 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(self.keys, len(self.keys))
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


def random_sampling(rng, dataset, generator):
    length, key = len(dataset), rng.choice(KEYS)
    keys = [key(rng.randrange(24)) for _ in range(length)]
    container = rng.choice([list, list, tuple])
    batches = [container(keys[i : i + rng.randint(0, 4)]) for i in range(0, length, 3)]
    if isinstance(dataset, Batched) and rng.random() < 0.3:
        batches = [slice(i, i + 3) for i in range(0, length, 3)]
    weighted = data.WeightedRandomSampler([1.0] * 9, length + 1, generator=generator)
    return rng.choice(
        [
            {},
            {"shuffle": True},
            {"shuffle": True},
            {"sampler": keys},
            {"sampler": Eager(keys)},
            {"sampler": weighted},
            {"sampler": data.DistributedSampler(range(length + 2), 2, 1)},
            {"batch_sampler": batches},
            {"batch_sampler": Eager(batches)},
            *({"sampler": kind(keys)} for kind in (OwnIterator, Endless, Stateful)),
            *({"batch_sampler": kind(batches)} for kind in (OwnIterator, Endless, Stateful)),
        ]
    )


def random_case(seed):
    rng = random.Random(seed)
    workers = rng.randint(0, 3)
    arguments, extras = {"num_workers": workers}, []
    if rng.random() < 0.3:
        arguments["worker_init_fn"] = initialize
    if rng.random() < 0.2:
        extras.append(identity)
    kind = rng.choice([Indexed, Indexed, Indexed, Batched, Repeating, Splitting])
    iterable = issubclass(kind, data.IterableDataset)
    as_torch = iterable or extras or not workers or "worker_init_fn" in arguments
    dataset = kind(rng, [*extras, draws] if as_torch else extras)
    if kind is Batched and workers:
        # Looking for the sample to blame makes further draws.
        dataset.extras = extras if dataset.bad else dataset.extras
    if rng.random() < 0.4:
        arguments["generator"] = torch.Generator().manual_seed(seed)
    if not iterable:
        arguments |= random_sampling(rng, dataset, arguments.get("generator"))
    if "batch_sampler" not in arguments:
        arguments["batch_size"] = rng.choice([None, 1, 2, 3, 5])
        arguments["drop_last"] = bool(arguments["batch_size"]) and rng.random() < 0.3
    if rng.random() < 0.35:
        arguments["collate_fn"] = rng.choice(COLLATES)
    if workers:
        arguments["persistent_workers"] = rng.random() < 0.4
        arguments["prefetch_factor"] = rng.choice([None, None, 1, 3])
        arguments["timeout"] = 60
    if draws in dataset.extras and any(type(it) is Endless for it in arguments.values()):
        arguments["persistent_workers"] = False
    return dataset, arguments


def described(value):
    """A form in which `==` compares types too."""
    if isinstance(value, torch.Tensor | np.ndarray):
        content = value.dtype, tuple(value.shape), value.tolist()
    elif isinstance(value, Mapping):
        content = [(key, described(part)) for key, part in value.items()]
    elif isinstance(value, list | tuple):
        content = [described(part) for part in value]
    else:
        content = described(value.content) if isinstance(value, Box) else value
    return type(value), content


def events(loader_class, seed):
    dataset, arguments = random_case(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    try:
        loader = loader_class(dataset, **arguments)
    except Exception as error:
        return [("constructor", type(error), str(error))]
    seen = []
    # After a pass that is left early, persistent workers have other draws than torch's.
    is_cut = seed % 3 == 0 and not isinstance(dataset, data.IterableDataset)
    is_cut &= not (loader.persistent_workers and draws in dataset.extras)
    is_cut |= any(type(it) is Endless for it in arguments.values())
    for _ in range(2):
        iterator = iter(loader)
        for _ in range(3 if is_cut else 200):
            try:
                seen.append(("batch", described(next(iterator))))
            except StopIteration:
                break
            except Exception as error:
                seen.append(("error", type(error)))
            seen.append(("the trainer's draw", torch.rand(()).item()))
        own = loader.generator and torch.rand((), generator=loader.generator).item()
        seen.append(("end", described(draws()), own))
    if loader.num_workers:
        # Left to the garbage collector, torch's iterator waits five seconds for each worker.
        iterator._shutdown_workers()
    return seen


@pytest.mark.parametrize("seed", SEEDS)
def test_equal_to_torch(seed):
    expected = events(data.DataLoader, seed)
    assert events(shardfeed.DataLoader, seed) == expected, f"seed {seed}: {random_case(seed)}"
    with shardfeed.patch():
        assert events(data.DataLoader, seed) == expected, f"seed {seed}: {random_case(seed)}"


DOUBTFUL = {
    "batch_size": [None, 0, -1, 2, 1.5, True],
    "shuffle": [True, False],
    "sampler": [[0, 1]],
    "batch_sampler": [[[0], [1]]],
    "num_workers": [-1, 0, 1],
    "drop_last": [True, "yes"],
    "timeout": [-1, 5],
    "multiprocessing_context": ["fork", "teleport", 3],
    "prefetch_factor": [-1, 0, 2],
    "persistent_workers": [True],
}


def refusal(loader_class, dataset, arguments):
    try:
        loader = loader_class(dataset, **arguments)
    except Exception as error:
        return type(error), str(error)
    if loader.prefetch_factor == 0 or (loader.timeout and not loader.num_workers):
        with pytest.raises(AssertionError):
            iter(loader)
    return len(loader)


def test_refuses_the_arguments_that_torch_refuses():
    for seed in range(500):
        rng = random.Random(seed)
        dataset = rng.choice([Indexed, Repeating])(rng, [])
        arguments = {name: rng.choice(DOUBTFUL[name]) for name in rng.sample([*DOUBTFUL], 3)}
        expected = refusal(data.DataLoader, dataset, arguments)
        assert refusal(shardfeed.DataLoader, dataset, arguments) == expected, f"seed {seed}"
