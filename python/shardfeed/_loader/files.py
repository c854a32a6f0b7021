"""What `load` makes of a `Files`, and of a list that looks like one."""

import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from shardfeed._files import Files
from shardfeed._loader import settings

_DATA_FILE = re.compile(
    r"(s3|gs|az)://.+|\S+\.(jsonl?|parquet|arrow|[ct]sv|np[yz]|pth?|bin|tar|gz|zst)"
)


def first_source(files: Files) -> str:
    return str(files._settings["source"][0])


def unwrap(files: Files, given: dict[str, Any]) -> dict[str, Any]:
    """The settings with which `load` reads it, where `given` has those of `load` itself."""
    for key, own in files._settings.items():
        if key not in ("source", "filter") and given[key] not in (None, own):
            raise ValueError(f"{key} is {own!r} for Files, but {given[key]!r} for load")
    return given | files._settings | {"filter": given["filter"]}


def chain(first: Callable[[Any], Any] | None, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if not callable(second):
        raise ValueError(
            "when Files has a transform, the transform of load must be a callable, not a name"
        )
    return _Chain(first, second)


class _Chain:
    """One transform after the other."""

    def __init__(self, first: Callable[[Any], Any], second: Callable[[Any], Any]) -> None:
        self.first, self.second = first, second
        self.__name__ = "_then_".join(map(settings.name_of, (first, second)))

    def __call__(self, sample: Any) -> Any:
        return self.second(self.first(sample))


def warn_of_paths(source: object) -> None:
    """A list of paths is a dataset of texts, which is rarely meant without a transform."""
    first = source[0] if isinstance(source, list | tuple) and source else None
    if isinstance(first, os.PathLike) or (isinstance(first, str) and _is_path(first)):
        warnings.warn(
            f"the samples are the list's items themselves, such as {first!r}; to read the files, "
            "pass shardfeed.Files(paths)",
            RuntimeWarning,
            stacklevel=3,
        )


def _is_path(text: str) -> bool:
    return _DATA_FILE.fullmatch(text) is not None or (len(text) > 1 and os.path.exists(text))
