"""Finds the user's code by its name."""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from shardfeed._errors import DatasetError


def callable_of(given: Any) -> Callable[..., Any] | None:
    found = resolve(given) if isinstance(given, str) else given
    if given is not None and not callable(found):
        raise DatasetError(f"{given} is a {type(found).__name__}, which cannot be called")
    return found  # type: ignore[no-any-return]


def resolve(name: str) -> Any:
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
