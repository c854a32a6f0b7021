"""Checksums of a bounded sample of arrays' memory."""

import ctypes
import os
import sys
import zlib
from typing import Any

import numpy as np

from shardfeed._native import memory_file

_BYTES_EACH = 512 << 10
_BYTES_IN_ALL = 8 << 20
_PIECE = 4 << 10


class MemorySampler:
    """Memory that is shared or mapped is left out. It is the same for all workers."""

    def __init__(self) -> None:
        self._bytes_left = _BYTES_IN_ALL

    def of_array(self, array: Any) -> bytes:
        shape, owner = ascii((array.shape, array.strides, array.dtype)).encode(), array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if not (owner is None or type(owner) in (bytes, bytearray) or _is_private_tensor(owner)):
            return shape
        reaches = [
            (count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True)
        ]
        start = array.__array_interface__["data"][0] + sum(min(reach, 0) for reach in reaches)
        return shape + self._sample(start, array.size and sum(map(abs, reaches)) + array.itemsize)

    def of_tensor(self, tensor: Any) -> bytes:
        shape = ascii((tensor.shape, tensor.dtype, tensor.storage_offset())).encode()
        if not _is_private_tensor(tensor):
            return shape
        # An operation of torch's could start threads, which no fork would survive.
        storage = tensor.untyped_storage()
        return shape + self._sample(storage.data_ptr(), storage.nbytes())

    def _sample(self, address: int, size: int) -> bytes:
        """The kernel does the reading: a fork lacks pinned memory, and would crash on it."""
        memory = memoryview((ctypes.c_char * size).from_address(address))
        count = max(min(_BYTES_EACH, self._bytes_left) // _PIECE, 1)
        pieces = [memory[at : at + _PIECE] for at in range(0, size, max(size // count, _PIECE))]
        with open(memory_file(), "rb", buffering=0) as copy:
            copied = os.writev(copy.fileno(), pieces)
            self._bytes_left -= copied
            return b"%d" % zlib.crc32(os.pread(copy.fileno(), copied, 0))


def _is_private_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    is_plain = torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.is_cpu and not value.is_shared()
