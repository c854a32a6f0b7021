"""Builds the user's dataset in a template or a worker."""

import faulthandler
import gc
import importlib
import importlib.machinery
import importlib.util
import json
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from shardfeed._errors import DatasetError
from shardfeed._seeding import Seeder


class Built:
    """A map-style dataset, in the pieces that the native work loop calls."""

    def __init__(self, dataset: Any, collate: Any, transform: Any, seeder: Seeder) -> None:
        self.dataset = dataset
        self.length = len(dataset)
        self.getitems = getattr(dataset, "__getitems__", None) or None
        self.collate = collate
        self.transform = transform
        self.seed = seeder.seed
        self._seeder = seeder
        seeder.adopt(dataset, collate, transform)

    def set_epoch(self, epoch: int, seed: int) -> None:
        if callable(own := getattr(self.dataset, "set_epoch", None)):
            self.seed(seed)
            own(epoch)
            self._seeder.adopt(self.dataset, self.collate, self.transform)


def build(source: str, args: str, collate: str, transform: str) -> Built:
    seeder = Seeder()
    dataset, keywords = _resolve(source), json.loads(args)
    if callable(dataset) and not hasattr(type(dataset), "__getitem__"):
        dataset = dataset(**keywords)
    elif keywords:
        raise DatasetError(f"args were given, but {source} is not a callable that could take them")
    for method in ("__getitem__", "__len__"):
        if not hasattr(type(dataset), method):
            raise DatasetError(f"{source} gave a {type(dataset).__name__}, which has no {method}")
    built = Built(dataset, _callable(collate), _callable(transform), seeder)
    # The collector writes to every object that it looks at, which would copy them in each worker.
    gc.freeze()
    return built


def _callable(name: str) -> Callable[..., Any] | None:
    found = _resolve(name) if name else None
    if name and not callable(found):
        raise DatasetError(f"{name} is a {type(found).__name__}, which cannot be called")
    return found


def _resolve(name: str) -> Any:
    place, _, attribute = name.removeprefix("python:").rpartition(":")
    found: Any = _import_file(Path(place)) if "/" in place else importlib.import_module(place)
    for part in attribute.split("."):
        if not hasattr(found, part):
            names = ", ".join(name for name in dir(found) if not name.startswith("_"))
            raise DatasetError(f"{place} has no {attribute}; it has {names}")
        found = getattr(found, part)
    return found


def _import_file(path: Path) -> ModuleType:
    """Imports it once, under the name by which its neighbours would import it."""
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def fork_hazard() -> str | None:
    # tqdm leaves a thread behind after any progress bar, and does well without it.
    threads = [
        thread.name
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and type(thread).__module__ != "tqdm._monitor"
    ]
    if threads:
        return f"leaves the thread {threads[0]!r} running"
    torch = sys.modules.get("torch")
    return "starts CUDA" if torch is not None and torch.cuda.is_initialized() else None


def write_stacks_to(descriptor: int, on_signal: int) -> None:
    faulthandler.enable(descriptor)
    faulthandler.register(on_signal, descriptor, chain=True)


def describe(error: BaseException) -> tuple[str, str, str]:
    """An exception's type, message and traceback, whatever its `__str__` does."""
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    texts = name, str(report), "".join(report.format()).rstrip()
    name, message, trace = (text.encode(errors="backslashreplace").decode() for text in texts)
    return name, message, trace
