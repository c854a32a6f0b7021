"""A dict of named parts, in the form in which a template is given it."""

import os
from dataclasses import dataclass, field
from typing import Any

from shardfeed import _native
from shardfeed._errors import DatasetError
from shardfeed._files import Files

MOST_PARTS = 4096


@dataclass
class Part:
    """A dataset and a callable are each an object, or the name of one."""

    dataset: Any = None
    """None for files."""
    settings: dict[str, Any] = field(default_factory=dict)
    transform: Any = None
    filter: Any = None
    tokenizer: Any = None


def has_parts(source: Any) -> bool:
    """A dict with other keys than strings is a dataset by itself."""
    if not (isinstance(source, dict) and source and all(isinstance(key, str) for key in source)):
        return False
    kind: Any = type(source)
    if kind is not dict and kind.__len__ is dict.__len__:
        raise DatasetError(
            f"a {kind.__name__} is not a dataset; pick one of {list(source)[:8]}, or pass "
            "dict(...) of it to read them all as parts"
        )
    return kind is dict


def parts_of(source: dict[str, Any]) -> dict[str, Part]:
    """Sorted by name."""
    if len(source) > MOST_PARTS or "" in source:
        raise DatasetError(f"a dataset has up to {MOST_PARTS} parts, each with a name")
    return {name: _part(name, source[name]) for name in sorted(source)}


def part_of_config(keys: dict[str, Any]) -> Part:
    own = {key: value for key, value in keys.items() if key not in ("transform", "filter")}
    dataset = None if _native.locate(keys["source"])[2] else keys["source"]
    return Part(dataset, own, keys.get("transform"), keys.get("filter"))


def _part(name: str, given: Any) -> Part:
    if isinstance(given, Part):
        return given
    if type(given) is Files:
        own = {key: value for key, value in given._settings.items() if key != "filter"}
        return Part(None, own, given.transform, given._filter, given._tokenizer)
    if isinstance(given, str | os.PathLike):
        return part_of_config({"source": _native.locate(os.fspath(given))[0]})
    if hasattr(given, "__array_interface__") or hasattr(given, "__dlpack__"):
        raise DatasetError(
            f"{name!r} is a bare array, but a dict holds parts; "
            "for columns, pass a TensorDataset or a StackDataset"
        )
    return Part(given)
