"""The trainer's side of a race: touching batches while timed, and checking them while not."""

import ctypes
import sys
from collections.abc import Iterable, Sequence
from mmap import PAGESIZE
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

# Contiguous tensors with one row for each sample.
Batch = Sequence[Tensor]
# For each sample in the order of delivery, the checksums of its fields.
Census = list[tuple[int, ...]]

# This process's memory by address. A view of a tensor would cost more than loading a tiny sample.
_BYTES = memoryview((ctypes.c_uint8 * sys.maxsize).from_address(1)).cast("B")
_MEMORY = np.frombuffer(_BYTES, np.uint8)


def consume(batches: Iterable[Batch]) -> int:
    """Reads one value from every page of every batch. Returns the number of bytes in them."""
    total = 0
    for batch in batches:
        for field in batch:
            # The views start at address 1, since a buffer cannot start at the null pointer.
            start, size = field.data_ptr() - 1, field.nbytes
            if size > PAGESIZE:
                _MEMORY[start : start + size : PAGESIZE].copy()
            else:
                _BYTES[start]
            _BYTES[start + size - 1]
            total += size
    return total


def census_of_dataset(dataset: Any, fields: slice) -> Census:
    samples = (dataset[index][fields] for index in range(len(dataset)))
    return [tuple(xxh3_64_intdigest(_array(field).data) for field in one) for one in samples]


def census_of_batches(batches: Iterable[Batch], fields: slice) -> Census:
    census: Census = []
    for batch in batches:
        if not all(field.is_contiguous() for field in batch):
            raise RuntimeError("the consumer can read only contiguous tensors")
        rows = (_array(field).reshape(len(field), -1) for field in batch[fields])
        census += zip(*(map(xxh3_64_intdigest, field) for field in rows), strict=True)
    return census


def _array(field: Tensor | int) -> Any:
    if isinstance(field, int):
        return np.array(field, np.int64)
    # NumPy lacks this type.
    return (field.view(torch.int16) if field.dtype == torch.bfloat16 else field).numpy()
