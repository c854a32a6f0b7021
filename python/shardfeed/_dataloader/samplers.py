"""Draws a sampler's keys with no effect that torch's loader would not have."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils import data

# Once they have given their first key, nothing outside them changes or is looked at.
_SETTLED = (
    list,
    tuple,
    range,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def guarded(keys: Iterator[Any]) -> Iterator[Any]:
    """Calling `iter` on a sampler that is its own iterator would start it again."""
    return map(next, itertools.repeat(keys))


def free_batches(index_sampler: Any) -> int:
    """How many of an epoch's batches may be drawn earlier than torch would draw them.

    Any other sampler may go on from epoch to epoch, or follow the training.
    """
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    if type(sampler) is data.RandomSampler and sampler.generator is not None:
        # It draws from that generator once more at its end.
        is_one_shuffle = not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
        return len(index_sampler) - 1 if is_one_shuffle else 0
    return sys.maxsize if type(sampler) in _SETTLED else 0
