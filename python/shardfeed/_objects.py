"""Finds the objects that a dataset is made of, without running any of its code."""

import contextlib
import dis
import functools
import heapq
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_MAX_OBJECTS = 20_000
_MAX_DISTANCE = 24
# A longer container holds data, not transforms.
_MAX_ITEMS = 1_000

_LEAVES = (type(None), bool, int, float, str, bytes, np.ndarray, np.generic)
CODE = (type, types.FunctionType, types.ModuleType)
# What their objects hold changes all the time, and is no part of a dataset.
_RESTLESS = {"logging", "threading", "multiprocessing", "queue", "concurrent", "tqdm", "shardfeed"}
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def walk(roots: list[Any], ignored: Iterable[object] = ()) -> Iterator[tuple[str, Any]]:
    """The nearest objects first. An item far down a list counts as further away."""
    packages = packages_of(roots)
    seen: dict[int, object] = {id(value): value for value in ignored}
    queue = [(0, order, str(order), root) for order, root in enumerate(roots)]
    order = len(queue)
    while queue and len(seen) < _MAX_OBJECTS:
        distance, _, path, value = heapq.heappop(queue)
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield path, value
        if distance < _MAX_DISTANCE and (type(value) not in CODE or is_own(value, packages)):
            for index, (name, part) in enumerate(parts_of(value, packages)):
                if not issubclass(type(part), _LEAVES):
                    order += 1
                    further = distance + 1 + (index // 64)
                    heapq.heappush(queue, (further, order, f"{path}.{name}", part))


def mentions(name: str, *roots: object) -> bool:
    """Whether any of the user's functions within reach uses this name."""
    functions = (value for _, value in walk(list(roots)) if type(value) is types.FunctionType)
    own = (f for f in functions if not str(f.__module__).startswith("torch."))
    return any(name in code.co_names for function in own for code in codes_of(function))


def packages_of(roots: list[Any]) -> set[str]:
    """Those that count as the user's even if they are installed."""
    return {module_of(root).partition(".")[0] for root in roots} - {
        "torch",
        "builtins",
        "shardfeed",
    }


def module_of(value: Any) -> str:
    if type(value) is types.ModuleType:
        return value.__name__
    return str((value if issubclass(type(value), CODE) else type(value)).__module__)


def is_restless(value: Any) -> bool:
    return module_of(value).partition(".")[0] in _RESTLESS


def is_own(code: Any, packages: set[str]) -> bool:
    """Whether a class, function or module is the user's. A library's globals are left alone."""
    name = module_of(code)
    file = attributes_of(sys.modules.get(name)).get("__file__")
    is_library = not isinstance(file, str) or is_library_file(file)
    return name.partition(".")[0] in packages or not is_library


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARIES) or "-packages/" in path


def attributes_of(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def parts_of(value: Any, packages: set[str]) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, type):
        if is_own(value, packages):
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
    yield from list(attributes_of(value).items())
    yield "class", kind
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield name, slot.__get__(value)


def codes_of(function: types.FunctionType) -> list[types.CodeType]:
    codes = [function.__code__]
    for code in codes:
        codes.extend(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
    return codes


def globals_read(code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
    """A name in the code may also be an attribute's, such as `epoch` in `self.epoch`."""
    if namespace.keys().isdisjoint(code.co_names):
        return []
    names = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    return [namespace.get(name) for name in names]


def _function_parts(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    for code in codes_of(function):
        yield from ((name, function.__globals__.get(name)) for name in code.co_names)
    yield from enumerate((function.__defaults__, function.__kwdefaults__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
