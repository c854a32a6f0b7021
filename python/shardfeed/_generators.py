"""Finds the random generators that a dataset owns, without running any of its code."""

import contextlib
import functools
import heapq
import random
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

_MAX_OBJECTS = 20_000
_MAX_DISTANCE = 24
# A longer container holds data, not transforms.
_MAX_ITEMS = 1_000

_LEAVES = (type(None), bool, int, float, str, bytes, np.ndarray, np.generic)
_CODE = (type, types.FunctionType, types.ModuleType)
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class Generator(NamedTuple):
    """A generator of any library. Its state is made of what `torch.load` trusts."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def find_generators(roots: Iterable[object]) -> list[tuple[int, Generator]]:
    """Each generator within reach, with a key for its seed.

    The key comes from where the generator was found. Generators in equal states share one, since
    they may be meant to move together, as for an image and its mask.
    """
    keys: dict[str, int] = {}
    found = []
    for path, value in _walk(list(roots)):
        if generator := as_generator(value):
            key = keys.setdefault(repr(generator.get_state()), zlib.crc32(ascii(path).encode()))
            found.append((key, generator))
    return found


def mentions(name: str, *roots: object) -> bool:
    """Whether any of the user's functions within reach uses this name."""
    functions = (value for _, value in _walk(list(roots)) if type(value) is types.FunctionType)
    own = (f for f in functions if not str(f.__module__).startswith("torch."))
    return any(name in code.co_names for function in own for code in _codes(function))


def _globals() -> list[Any]:
    torch = sys.modules.get("torch")
    return [
        vars(random)["_inst"],
        vars(np.random.mtrand)["_rand"],
        torch and torch.default_generator,
    ]


def global_generators() -> list[Generator]:
    return [generator for value in _globals() if (generator := as_generator(value))]


def as_generator(value: Any) -> Generator | None:
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Generator(value.seed, value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState) and type(value._bit_generator) is np.random.MT19937:
        return Generator(
            lambda seed: value.seed(seed >> 32),
            lambda: _plain(value.get_state(legacy=False)),
            value.set_state,
        )
    if issubclass(kind, np.random.RandomState):
        return as_generator(value._bit_generator)
    if issubclass(kind, np.random.Generator):
        return as_generator(value.bit_generator)
    if issubclass(kind, np.random.BitGenerator):
        put = functools.partial(setattr, value, "state")
        return Generator(lambda seed: put(kind(seed).state), lambda: _plain(value.state), put)
    if torch is not None and issubclass(kind, torch.Generator):
        return Generator(
            value.manual_seed,
            lambda: value.get_state().numpy().tobytes().hex(),
            lambda state: value.set_state(
                torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
            ),
        )
    return None


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _walk(roots: list[Any]) -> Iterator[tuple[str, Any]]:
    """The nearest objects first. An item far down a list counts as further away."""
    packages = {_module_of(root).partition(".")[0] for root in roots} - {
        "torch",
        "builtins",
        "shardfeed",
    }
    # The global generators are seeded anyway, and bound methods lead to them.
    seen: dict[int, object] = {id(value): value for value in _globals()}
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


def _codes(function: types.FunctionType) -> list[types.CodeType]:
    codes = [function.__code__]
    for code in codes:
        codes.extend(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
    return codes


def _function_parts(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    for code in _codes(function):
        yield from ((name, function.__globals__.get(name)) for name in code.co_names)
    yield from enumerate((function.__defaults__, function.__kwdefaults__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
