"""A digest of the data that objects hold, from a bounded sample and without running their code."""

import collections
import hashlib
import itertools
import marshal
import pathlib
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from shardfeed._generators import as_generator
from shardfeed._objects import (
    attributes_of,
    codes_of,
    globals_read,
    is_own,
    is_restless,
    module_of,
    parts_of,
)
from shardfeed._worker.memory import MemorySampler

_MAX_OBJECTS = 3_000
_MAX_ITEMS = 512
_MAX_NUMBERS = 20_000
_MAX_CHARACTERS = 4 << 10

# Their datasets and transforms hold only what the user has given them.
_PLAIN_LIBRARIES = {"builtins", "functools", "torch", "torchvision", "types", "argparse"}
# The names through which a worker reaches the user's code.
_ENTRIES = ("__getitem__", "__getitems__", "__len__", "__iter__", "__next__", "__call__", "class")

# An object's own data, the objects that batches are seen to depend on, and the rest that it holds.
_Read = tuple[bytes, Iterable[Any], Iterable[Any]]


def contents(roots: list[Any]) -> tuple[bytes, bytes]:
    """One of the user's data that the dataset's code names, and one of the rest.

    The rest holds caches and counters, which may change without any effect on a batch.
    """
    named, rest = _digest(roots, with_rest=False)
    return named, _digest(rest, with_rest=True)[0]


def _digest(roots: list[Any], with_rest: bool) -> tuple[bytes, list[Any]]:
    """With the objects that it has left out."""
    digest, reader, seen, left_out = hashlib.sha256(), _Reader(), {}, list[Any]()
    queue = collections.deque(roots)
    for _ in range(_MAX_OBJECTS):
        if not queue:
            break
        if id(value := queue.popleft()) in seen:
            continue
        # A sample is better than none, so an object that cannot be read is passed over.
        with suppress(Exception):
            data, named, rest = reader.read(value)
            digest.update(b"%b %b " % (type(value).__name__.encode(), data))
            if named or rest:
                seen[id(value)] = value
            queue.extend(named)
            (queue if with_rest else left_out).extend(rest)
    return digest.digest(), left_out


class _Reader:
    def __init__(self) -> None:
        self._memory = MemorySampler()
        # Those that occur in the code met so far, of attributes and of keys.
        self._names: set[Any] = {*_ENTRIES}
        self._classes: set[type] = set()

    def read(self, value: Any) -> _Read:
        kind, torch = type(value), sys.modules.get("torch")
        if value is None or issubclass(kind, int | float | np.generic | pathlib.PurePath | range):
            return ascii(value).encode(), (), ()
        if kind in (str, bytes, bytearray):
            return ascii((len(value), value[:_MAX_CHARACTERS])).encode(), (), ()
        if issubclass(kind, np.ndarray) and value.dtype.hasobject:
            return b"", list(value.flat[:: value.size // _MAX_ITEMS + 1]), ()
        if issubclass(kind, np.ndarray):
            return self._memory.of_array(value), (), ()
        if torch is not None and issubclass(kind, torch.Tensor):
            return self._memory.of_tensor(value), (), ()
        if kind in (list, tuple):
            numbers = _spread(value, _MAX_NUMBERS)
            if {*map(type, numbers)} <= {int, float, bool}:
                return marshal.dumps((len(value), numbers), 2), (), ()
            return b"%d" % len(value), _spread(value, _MAX_ITEMS), ()
        # Any of these may be a cache, which the trainer's own look at a sample has filled.
        if issubclass(kind, dict):
            pairs = list(itertools.islice(dict.items(value), _MAX_ITEMS))
            named = [part for key, part in pairs if type(key) is str and key in self._names]
            return b"", named, [dict.__len__(value), *itertools.chain(*pairs)]
        if kind in (set, frozenset, collections.deque):
            return b"", (), [len(value), *itertools.islice(value, _MAX_ITEMS)]
        if is_restless(value) or as_generator(value) or kind is types.ModuleType:
            return b"", (), ()
        return self._function(value) if kind is types.FunctionType else self._object(value)

    def _object(self, value: Any) -> _Read:
        kind = type(value)
        if kind is types.MethodType:
            self._learn(type(value.__self__), value.__func__)
        # Pickling an object leaves `__slotnames__` in its class.
        parts = [(name, part) for name, part in parts_of(value, set()) if name != "__slotnames__"]
        is_plain = module_of(value).partition(".")[0] in _PLAIN_LIBRARIES
        if hasattr(kind, "named_parameters") or not (is_plain or is_own(value, set())):
            return b"", (), [part for _, part in parts]
        if kind not in self._classes:
            self._classes.add(kind)
            self._learn(kind, *(_member(kind, name) for name in tuple(self._names)))
        if issubclass(kind, type):
            return (
                value.__qualname__.encode(),
                [part for name, part in parts if self._is_named(name)],
                (),
            )
        named = [part for name, part in parts if self._is_named(name) or kind is types.MethodType]
        return b"", named, [part for name, part in parts if not self._is_named(name)]

    def _is_named(self, name: object) -> bool:
        return type(name) is int or name in self._names

    def _learn(self, kind: type, *functions: Any) -> None:
        """Notes the names in these functions, and in the methods of `kind` that they name."""
        for function in functions:
            if type(function) is types.FunctionType:
                words = {word for code in codes_of(function) for word in _words(code)}
                new = words - self._names
                self._names |= new
                self._learn(kind, *(_member(kind, name) for name in new))

    def _function(self, function: types.FunctionType) -> _Read:
        if not is_own(function, set()):
            return function.__qualname__.encode(), (), ()
        self._learn(object, function)
        parts: list[Any] = [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                parts.append(cell.cell_contents)
        codes = codes_of(function)
        for code in codes:
            parts.append(code.co_consts)
            for value in globals_read(code, function.__globals__):
                parts.append(value)
                if type(value) is types.ModuleType and is_own(value, set()):
                    parts += [attributes_of(value).get(name) for name in code.co_names]
        return b"".join(code.co_code for code in codes), parts, ()


def _member(kind: type, name: str) -> Any:
    """The function behind a method or a property."""
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return found.fget if type(found) is property else found


def _words(code: types.CodeType) -> list[str]:
    return [*code.co_names, *(value for value in code.co_consts if type(value) is str)]


def _spread(items: Any, most: int) -> Any:
    return items[:: len(items) // most + 1]
