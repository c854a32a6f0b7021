"""Tells a callable from any edited version of it, so that old tokens are never taken for new ones.

It errs toward telling too much apart, which only costs time. Unlike `contents`, it reads all that
it finds and runs objects' own code, so it is for a fork that is thrown away afterwards.
"""

import copyreg
import dis
import functools
import gc
import hashlib
import importlib.util
import os
import pickle
import sys
import types
from contextlib import suppress
from typing import Any

from shardfeed._objects import (
    attributes_of,
    codes_of,
    globals_read,
    is_library_file,
    is_own,
    is_restless,
    module_of,
)
from shardfeed._worker.memory import MemorySampler

# A larger file counts by its size and time.
_MOST_BYTES = 256 << 20
# Native code opens such files unseen, so a text that names one stands for its contents.
_VOCABULARIES = (".json", ".model", ".tiktoken", ".txt", ".vocab")
_CACHED = type(functools.cache(len))


class Identity:
    def __init__(self) -> None:
        self._opened: set[str] = set()

    def watch_files(self) -> None:
        def note(event: str, arguments: tuple[Any, ...]) -> None:
            is_read = event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY
            if is_read and not isinstance(arguments[0], int):
                self._opened.add(os.path.abspath(os.fsdecode(arguments[0])))

        sys.addaudithook(note)

    def of(self, function: Any) -> str:
        files, digest = sorted(_digest_of_file(path) for path in self._read()), hashlib.sha256()
        try:
            _Pickler(types.SimpleNamespace(write=digest.update), 5).dump((function, files))
        except Exception:
            # Nothing is known of it, so its tokens serve this one dataset.
            return os.urandom(16).hex()
        return digest.hexdigest()

    def _read(self) -> list[str]:
        """Those of the user's. Whether Python has a module's bytecode at hand does not matter."""
        paths = (path.replace("/__pycache__/", "/") for path in list(self._opened))
        paths = (
            path.split(".cpython-")[0] + ".py" if path.endswith(".pyc") else path for path in paths
        )
        own = {path for path in paths if os.path.isfile(path) and not is_library_file(path)}
        return [path for path in own if not path.startswith(("/proc/", "/sys/"))]


def _digest_of_file(path: str) -> str:
    status = os.stat(path)
    if status.st_size <= _MOST_BYTES:
        with suppress(OSError), open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    return f"{status.st_size} {status.st_mtime_ns}"


class _Pickler(pickle.Pickler):
    """Writes code by its contents, and not by its name. What it writes is never loaded."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str and value.endswith(_VOCABULARIES) and os.path.isfile(value):
            return _digest_of_file(value)
        # A set's order differs from process to process.
        return sorted(value, key=repr) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if value is str:
            return NotImplemented
        if kind is types.FunctionType:
            return _named(value.__qualname__, _function(value))
        if kind is types.CodeType:
            return _named(value.co_name, [value.co_code, value.co_consts, value.co_names])
        if kind is types.ModuleType:
            return _named("module", _module(value))
        if issubclass(kind, os.PathLike):
            return _named(os.fspath(value))
        if issubclass(kind, type):
            return _named(value.__qualname__, _class(value))
        if kind in (staticmethod, classmethod, property, _CACHED):
            parts = [it for it in gc.get_referents(value) if not isinstance(it, dict)]
            return _named(kind.__name__, parts + _cached(value))
        if torch is not None and issubclass(kind, torch.Tensor):
            return _named("tensor", [MemorySampler().of_tensor(value)])
        if is_restless(value):
            return _named(kind.__qualname__)
        if kind is types.MethodType:
            return _named("method", [value.__self__, value.__func__])
        with suppress(Exception):
            own = copyreg.dispatch_table.get(kind)
            reduced = own(value) if own else value.__reduce_ex__(5)
            return _named(reduced, [attributes_of(value)]) if type(reduced) is str else reduced
        return _named(kind.__qualname__, [kind, attributes_of(value)])


def _named(name: str, parts: list[Any] | None = None) -> tuple[Any, ...]:
    """As its state, the parts may lead back to the object."""
    return str, (name,), parts or None


def _is_own(code: Any) -> bool:
    """A notebook has no file to judge by, and nor has a folder without `__init__.py`."""
    is_folder = type(code) is types.ModuleType and hasattr(code, "__path__")
    is_fileless = module_of(code) == "__main__" or (is_folder and not vars(code).get("__file__"))
    return is_fileless or is_own(code, set())


def _function(function: types.FunctionType) -> list[Any]:
    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    # A library's decorator holds the user's function.
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            parts.append(cell.cell_contents)
    if _is_own(function):
        parts.append(vars(function))
        for code in codes_of(function):
            parts += [globals_read(code, function.__globals__), _imported(code, function)]
    return parts


def _imported(code: types.CodeType, function: types.FunctionType) -> list[Any]:
    """The user's modules that it imports, whether or not it has come to that yet."""
    modules, steps = [], [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(Exception):
                name = "." * level.argval + step.argval
                name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
                top = importlib.util.find_spec(name.partition(".")[0])
                if top and (
                    top.origin is None or (top.has_location and not is_library_file(top.origin))
                ):
                    modules.append(__import__(name, fromlist=names.argval or ()))
    return modules


def _module(module: types.ModuleType) -> list[Any]:
    if not _is_own(module):
        return [module.__name__]
    return [it for it in sorted(vars(module).items()) if not it[0].startswith("__")]


def _class(kind: type) -> list[Any]:
    if not _is_own(kind):
        package = sys.modules.get(str(kind.__module__).partition(".")[0])
        return [attributes_of(package).get("__version__")]
    own = [
        it for it in vars(kind).items() if callable(it[1]) or not it[0].startswith(("__", "_abc"))
    ]
    return [kind.__bases__, own]


def _cached(value: Any) -> list[Any]:
    """The function behind a cache, and what it has returned if it is the user's."""
    if type(value) is not _CACHED or not _is_own(value.__wrapped__):
        return []
    return [it for it in gc.get_referents(value) if isinstance(it, dict) and it is not vars(value)]
