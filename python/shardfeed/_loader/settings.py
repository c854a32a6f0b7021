"""Turns the values of Python keywords into those that a config file would hold.

Each kind of option in options/src/kinds names the function that it needs. None means not set.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardfeed import _native


def unless_default(value: object, default: object) -> object:
    """A file option that is set is an error for a Python source, so its default counts as unset."""
    return None if value == default else value


def timeout(value: float | str | None) -> float | str:
    return "none" if value is None else value


def text(value: object) -> str | None:
    return None if value is None else str(value)


def names(value: str | Sequence[str] | None) -> list[str] | None:
    if value is None:
        return None
    return [value] if isinstance(value, str) else list(value)


def type_name(dtype: object) -> str | None:
    """Of a name, or of a NumPy or torch type."""
    return text(getattr(dtype, "__name__", dtype))


def source_name(thing: object) -> str | None:
    """An object is named like a source, since the fingerprint takes the last part."""
    if thing is None or isinstance(thing, str):
        return thing
    return f"python:object:{name_of(thing)}"


def tokenizer(given: Any) -> str | None:
    """A path is made absolute now, since the working directory may change."""
    if isinstance(given, os.PathLike):
        return os.path.abspath(os.path.expanduser(os.fsdecode(given)))
    if isinstance(given, str):
        return _native.locate_tokenizer(given)
    # It is callable, but takes a text and not a sample.
    if hasattr(given, "convert_tokens_to_ids") or not (given is None or callable(given)):
        raise TypeError(
            f"tokenizer cannot be a {type(given).__name__}; pass its name or folder, or a callable "
            'such as lambda sample: tokenizer(sample["text"])'
        )
    return source_name(given)


def name_of(thing: object) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def keywords(value: Mapping[str, Any] | None) -> Any:
    return json.loads(json.dumps(dict(value or {}), default=_stand_in), parse_constant=str)


def table(value: Mapping[str, Any] | None) -> Any:
    """Its numbers may be NumPy's or torch's."""
    return json.loads(json.dumps(value, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _stand_in(value: Any) -> str:
    """For the fingerprint, in place of an argument that JSON cannot hold."""
    return os.fspath(value) if isinstance(value, os.PathLike) else type(value).__name__


def folder(path: str | os.PathLike[str] | None) -> str | None:
    """Made absolute now, since the working directory may change. The word "none" stays."""
    if path is None or (isinstance(path, str) and (path in ("none", "") or "://" in path)):
        return path
    return os.path.abspath(os.path.expanduser(path))
