"""The trainer's side of a race: touching batches while timed, and checking them while not."""

import mmap
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = Sequence[Tensor]
# How often each sample occurs, a sample being the checksums of its fields.
Census = Counter[tuple[int, ...]]


def consume(batches: Iterable[Batch]) -> tuple[int, int]:
    """Reads one value from every page of every batch. Returns the counts of samples and bytes."""
    samples = size = 0
    for batch in batches:
        samples += len(batch[0])
        for field in batch:
            data = _bytes_of(field)
            data[:: mmap.PAGESIZE].tobytes()
            size += data.size
    return samples, size


def census_of_dataset(dataset: Any, fields: slice) -> Census:
    return Counter(_checksums(dataset[index][fields]) for index in range(len(dataset)))


def census_of_batches(batches: Iterable[Batch], fields: slice) -> Census:
    samples = (sample for batch in batches for sample in zip(*batch[fields], strict=True))
    return Counter(map(_checksums, samples))


def _checksums(sample: Iterable[Tensor | int]) -> tuple[int, ...]:
    return tuple(zlib.crc32(_bytes_of(torch.as_tensor(field)).data) for field in sample)


def _bytes_of(tensor: Tensor) -> np.typing.NDArray[np.uint8]:
    # NumPy's views cost a fraction of torch's, but it lacks this type.
    array = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array.reshape(-1).view(np.uint8)
