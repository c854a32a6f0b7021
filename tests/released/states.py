"""Saving a loader's state at a given step, and resuming from it."""

import itertools
import random
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import shardfeed
import torch


class Saved(NamedTuple):
    make: Callable
    """Makes the loader of a rank, given the folder of data files and that rank."""
    step: int | None
    """How many batches of the second epoch come before the state. None is after its end."""
    ranks: int = 1
    passes: int = 2
    """How many passes are kept, from the state on."""
    prepare: Callable = lambda loader: None
    """What only the run that saves does to its loader."""


def seed_globals(seed):
    """Stands for the generators that a trainer keeps in its own checkpoint."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def opened(loader):
    return loader if isinstance(loader, shardfeed.Loader) else nullcontext(loader)


def lists(batches):
    return [batch.tolist() for batch in batches]


def unbroken(case, data):
    """Rank 0's state, and the passes that follow it on each rank."""
    states, following = [], []
    for rank in range(case.ranks):
        seed_globals(1)
        with opened(case.make(data, rank)) as loader:
            case.prepare(loader)
            lists(loader)
            batches = iter(loader)
            lists(itertools.islice(batches, case.step))
            states.append(loader.state_dict())
            seed_globals(2)
            passes = [] if case.step is None else [lists(batches)]
            following.append(passes + [lists(loader) for _ in range(case.passes - len(passes))])
    return states[0], following


def resumed(case, data, state):
    """The passes that follow the state on each rank."""
    following = []
    for rank in range(case.ranks):
        with opened(case.make(data, rank)) as loader:
            loader.load_state_dict(state)
            seed_globals(2)
            following.append([lists(loader) for _ in range(case.passes)])
    return following
