"""A digest of the data that objects hold, from a bounded sample and without running their code."""

import collections
import ctypes
import dis
import hashlib
import itertools
import marshal
import pathlib
import sys
import types
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from shardfeed._generators import as_generator
from shardfeed._objects import attributes_of, codes_of, is_own, module_of, packages_of, parts_of

_MAX_OBJECTS = 4_000
_MAX_ITEMS = 512
_MAX_NUMBERS = 20_000
_BYTES_EACH = 512 << 10
_BYTES_IN_ALL = 8 << 20
_PIECE = 4 << 10

# What these hold changes all the time, and is no part of a dataset.
_RESTLESS = {"logging", "threading", "multiprocessing", "queue", "concurrent", "tqdm", "shardfeed"}
# Their datasets and transforms hold only what the user has given them.
_PLAIN_LIBRARIES = {"builtins", "collections", "functools", "torch", "torchvision", "types"}


def contents(roots: list[Any]) -> tuple[bytes, bytes]:
    """One of the user's own data, and one of what is inside libraries' objects and models.

    Those keep caches and counters, which may change without any effect on a batch.
    """
    packages = packages_of(roots)
    own, in_libraries = _digest(roots, _Reader(packages), only_own=True)
    return own, _digest(in_libraries, _Reader(packages), only_own=False)[0]


def _digest(roots: list[Any], reader: "_Reader", only_own: bool) -> tuple[bytes, list[Any]]:
    """With the objects that it has left out for not being the user's own."""
    digest, seen, left_out = hashlib.sha256(), {}, list[Any]()
    queue = collections.deque(roots)
    for _ in range(_MAX_OBJECTS):
        if not queue:
            break
        if id(value := queue.popleft()) in seen:
            continue
        # A sample is better than none, so an object that cannot be read is passed over.
        with suppress(Exception):
            data, parts = reader.read(value)
            digest.update(b"%b %b " % (type(value).__name__.encode(), data))
            if parts is not None:
                seen[id(value)] = value
                (left_out if only_own and not reader.is_users(value) else queue).extend(parts)
    return digest.digest(), left_out


class _Reader:
    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._bytes_left = _BYTES_IN_ALL

    def is_users(self, value: Any) -> bool:
        if hasattr(type(value), "named_parameters"):
            return False
        is_plain = module_of(value).partition(".")[0] in _PLAIN_LIBRARIES
        return is_plain or is_own(value, self._packages)

    def read(self, value: Any) -> tuple[bytes, Iterable[Any] | None]:
        """Its own data, and the objects that it refers to."""
        kind, torch = type(value), sys.modules.get("torch")
        if value is None or issubclass(kind, int | float | np.generic | pathlib.PurePath | range):
            return ascii(value).encode(), None
        if kind is str:
            return ascii((len(value), value[:_PIECE])).encode(), None
        if kind in (bytes, bytearray):
            return self._sample(value), None
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if torch is not None and issubclass(kind, torch.Tensor):
            return self._tensor(value), None
        if kind in (list, tuple):
            numbers = _spread(value, _MAX_NUMBERS)
            if {*map(type, numbers)} <= {int, float, bool}:
                return marshal.dumps((len(value), numbers), 2), None
            return b"%d" % len(value), _spread(value, _MAX_ITEMS)
        if issubclass(kind, dict):
            pairs = itertools.islice(dict.items(value), _MAX_ITEMS)
            return b"%d" % dict.__len__(value), list(itertools.chain.from_iterable(pairs))
        if kind in (set, frozenset, collections.deque):
            return b"%d" % len(value), list(itertools.islice(value, _MAX_ITEMS))
        return self._object(value)

    def _object(self, value: Any) -> tuple[bytes, Iterable[Any] | None]:
        kind = type(value)
        is_restless = module_of(value).partition(".")[0] in _RESTLESS
        if is_restless or as_generator(value) or kind is types.ModuleType:
            return b"", None
        if kind is types.FunctionType and is_own(value, self._packages):
            return _function(value, self._packages)
        if kind is types.FunctionType:
            return value.__qualname__.encode(), None
        parts = parts_of(value, self._packages)
        # Pickling an object leaves such names in its class.
        return b"", [
            part for name, part in parts if name not in ("__slotnames__", "__annotations__")
        ]

    def _array(self, array: Any) -> tuple[bytes, Iterable[Any] | None]:
        shape, owner = ascii((array.shape, array.dtype)).encode(), array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        # Memory that is shared or mapped is the same for all workers, whenever they were forked.
        if not (owner is None or type(owner) is bytes or _is_private_tensor(owner)):
            return shape, None
        if array.dtype.hasobject:
            return shape, list(array.flat[:: array.size // _MAX_ITEMS + 1])
        if not array.flags.c_contiguous:
            array = array.flat[:: array.size // _MAX_NUMBERS + 1]
        return shape + self._sample(np.asarray(array).reshape(-1).view(np.uint8)), None

    def _tensor(self, tensor: Any) -> bytes:
        shape = ascii((tensor.shape, tensor.dtype, tensor.storage_offset())).encode()
        if not _is_private_tensor(tensor):
            return shape
        # An operation of torch's could start threads, which no fork would survive.
        storage = tensor.untyped_storage()
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        return shape + self._sample(memory)

    def _sample(self, buffer: Any) -> bytes:
        view, checksum = memoryview(buffer).cast("B"), 0
        pieces = max(min(_BYTES_EACH, self._bytes_left) // _PIECE, 1)
        for start in range(0, len(view), max(len(view) // pieces, _PIECE)):
            checksum = zlib.crc32(view[start : start + _PIECE], checksum)
        self._bytes_left -= min(len(view), pieces * _PIECE)
        return b"%d %d" % (len(view), checksum)


def _is_private_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    is_plain = torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.is_cpu and not value.is_shared()


def _spread(items: Any, most: int) -> Any:
    return items[:: len(items) // most + 1]


def _function(function: types.FunctionType, packages: set[str]) -> tuple[bytes, list[Any]]:
    parts: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            parts.append(cell.cell_contents)
    codes = codes_of(function)
    for code in codes:
        parts.append(code.co_consts)
        for value in _globals_read(code, function.__globals__):
            parts.append(value)
            if type(value) is types.ModuleType and is_own(value, packages):
                parts += [attributes_of(value).get(name) for name in code.co_names]
    return b"".join(code.co_code for code in codes), parts


def _globals_read(code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
    """A name in the code may also be an attribute's, such as `epoch` in `self.epoch`."""
    if namespace.keys().isdisjoint(code.co_names):
        return []
    names = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    return [namespace.get(name) for name in names]
