"""Finds the random generators that a dataset owns, without running any of its code."""

import contextlib
import functools
import heapq
import pickle
import random
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

_MAX_OBJECTS = 20_000
_MAX_DISTANCE = 24
# A longer container holds data, not transforms.
_MAX_ITEMS = 1_000

_LEAVES = (type(None), bool, int, float, str, bytes, np.ndarray, np.generic)
_CODE = (type, types.FunctionType, types.ModuleType)
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))

Reseed = Callable[[int], object]


def find_generators(roots: Iterable[object]) -> list[tuple[int, Reseed]]:
    """Each generator within reach, as a key for its seed and the function that seeds it.

    The key comes from where the generator was found. Generators in equal states share one, since
    they may be meant to move together, as for an image and its mask.
    """
    keys: dict[bytes, int] = {}
    found = []
    for path, value in _walk(list(roots)):
        if generator := _as_generator(value):
            state, reseed = generator
            found.append((keys.setdefault(state, zlib.crc32(ascii(path).encode())), reseed))
    return found


def _as_generator(value: Any) -> tuple[bytes, Reseed] | None:
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return pickle.dumps(value.getstate()), value.seed
    if issubclass(kind, np.random.RandomState) and type(value._bit_generator) is np.random.MT19937:
        return pickle.dumps(value.get_state()), lambda seed: value.seed(seed >> 32)
    if issubclass(kind, np.random.RandomState):
        return _as_generator(value._bit_generator)
    if issubclass(kind, np.random.Generator):
        return _as_generator(value.bit_generator)
    if issubclass(kind, np.random.BitGenerator):
        return pickle.dumps(value.state), lambda seed: setattr(value, "state", kind(seed).state)
    if torch is not None and issubclass(kind, torch.Generator):
        return value.get_state().numpy().tobytes(), value.manual_seed
    return None


def _walk(roots: list[Any]) -> Iterator[tuple[str, Any]]:
    """The nearest objects first. An item far down a list counts as further away."""
    packages = {_module_of(root).partition(".")[0] for root in roots} - {"torch", "builtins"}
    # The global generators are seeded anyway, and bound methods lead to them.
    torch = sys.modules.get("torch")
    shared = (
        vars(random)["_inst"],
        vars(np.random.mtrand)["_rand"],
        torch and torch.default_generator,
    )
    seen: dict[int, object] = {id(value): value for value in shared}
    queue = [(0, order, str(order), root) for order, root in enumerate(roots)]
    order = len(queue)
    while queue and len(seen) < _MAX_OBJECTS:
        distance, _, path, value = heapq.heappop(queue)
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield path, value
        if distance < _MAX_DISTANCE and (type(value) not in _CODE or _is_own(value, packages)):
            for index, (name, part) in enumerate(_parts(value, packages)):
                if not issubclass(type(part), _LEAVES):
                    order += 1
                    further = distance + 1 + (index // 64)
                    heapq.heappush(queue, (further, order, f"{path}.{name}", part))


def _module_of(value: Any) -> str:
    if type(value) is types.ModuleType:
        return value.__name__
    return str((value if issubclass(type(value), _CODE) else type(value)).__module__)


def _is_own(code: Any, packages: set[str]) -> bool:
    """Whether a class, function or module is the user's. A library's globals are left alone."""
    name = _module_of(code)
    file = _attributes(sys.modules.get(name)).get("__file__")
    is_library = not isinstance(file, str) or file.startswith(_LIBRARIES) or "-packages/" in file
    return name.partition(".")[0] in packages or not is_library


def _attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _parts(value: Any, packages: set[str]) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, type):
        if _is_own(value, packages):
            yield from vars(value).items()
            yield from enumerate(value.__bases__)
        return
    if kind is types.FunctionType:
        yield from _function_parts(value)
    elif kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
        yield "self", getattr(value, "__self__", None)
        yield "function", getattr(value, "__func__", None)
    elif issubclass(kind, functools.partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif issubclass(kind, dict) and dict.__len__(value) <= _MAX_ITEMS:
        yield from enumerate(dict.values(value))
    elif kind in (list, tuple) and len(value) <= _MAX_ITEMS:
        yield from enumerate(value)
    yield from list(_attributes(value).items())
    yield "class", kind
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield name, slot.__get__(value)


def _function_parts(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    codes = [function.__code__]
    for code in codes:
        codes.extend(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        yield from ((name, function.__globals__.get(name)) for name in code.co_names)
    yield from enumerate((function.__defaults__, function.__kwdefaults__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
