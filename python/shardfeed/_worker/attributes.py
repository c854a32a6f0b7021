"""What iterating has changed in a persistent worker's dataset, for the worker that replaces it.

Such a dataset may count its epochs, or shuffle a list in place. Its `load_state_dict` is no help
here, since that would have the next `__iter__` resume where this one has ended.
"""

import itertools
import sys
from typing import Any

import numpy as np

from shardfeed._generators import as_generator
from shardfeed._objects import CODE, attributes_of, is_restless, walk
from shardfeed._worker import plain
from shardfeed._worker.epochs import named_by

_MAX_OBJECTS = 1_000
_MAX_CHARACTERS = 1 << 20
_ITEMS_WATCHED = 1_000

# By the path of an object and the name of its attribute: the value as text, or None if it is lost.
Saved = dict[tuple[str, str], str | None]


class ChangedAttributes:
    """Of the dataset, and of the objects that it is made of, such as the stages of a pipeline."""

    def __init__(self, dataset: Any) -> None:
        found = ((path, value) for path, value in walk([dataset]) if _is_instance(value))
        self._objects = {
            path: _Watched(value, is_root=value is dataset)
            for path, value in itertools.islice(found, _MAX_OBJECTS)
        }

    def save(self) -> Saved:
        return {
            (path, name): text
            for path, one in self._objects.items()
            for name, text in one.changes().items()
        }

    def restore(self, saved: Saved) -> str | None:
        """Returns a warning if some are lost."""
        lost = []
        for (path, name), text in saved.items():
            if text is None or path not in self._objects:
                lost.append(name)
            else:
                self._objects[path].attributes[name] = plain.loads(text)
        if not lost:
            return None
        return (
            "a new worker has replaced a persistent one, and lacks what earlier epochs did to the "
            f"dataset's {', '.join(lost)}, so its items may differ; keep such state in numbers or "
            "small lists"
        )


def _is_instance(value: Any) -> bool:
    is_other = issubclass(type(value), CODE) or is_restless(value) or as_generator(value)
    return not is_other and type(attributes_of(value)) is dict and bool(attributes_of(value))


class _Watched:
    def __init__(self, value: Any, is_root: bool) -> None:
        self.attributes: dict[str, Any] = attributes_of(value)
        self._class = type(value)
        self._is_root = is_root
        self._at_start = dict(self.attributes)
        self._orders = {name: _glimpse(part) for name, part in named_by(value, "__iter__").items()}

    def changes(self) -> dict[str, str | None]:
        changed, first_used = {}, {}
        for name, now in list(self.attributes.items()):
            before = self._at_start.get(name, getattr(self._class, name, None))
            if isinstance(now, bool) or as_generator(now):
                continue
            if now is before:
                if name in self._orders and _glimpse(now) != self._orders[name]:
                    changed[name] = _text(now)
            elif before is None:
                first_used[name] = _text(now)
            # What else a library's objects hold is for the library to know.
            elif self._is_root or type(now) in (int, float):
                changed[name] = _text(now)
        # If a file was opened with them, the new worker must set them all up for itself.
        return changed | first_used if self._is_root and all(first_used.values()) else changed


def _glimpse(value: Any) -> object:
    """Enough of what could be an order to see that it has been shuffled."""
    torch = sys.modules["torch"]
    if isinstance(value, list):
        return [*map(id, value[:: len(value) // _ITEMS_WATCHED + 1])]
    if type(value) in (np.ndarray, torch.Tensor) and value.ndim == 1:
        return repr(value[:_ITEMS_WATCHED].tolist())
    return None


def _text(value: Any) -> str | None:
    try:
        size = (
            len(value)
            if isinstance(value, list | tuple | dict | set)
            else getattr(value, "nbytes", 0)
        )
        text = plain.dumps(value) if size <= _MAX_CHARACTERS else None
    except (plain.NotPlain, TypeError):
        return None
    return text if text and len(text) <= _MAX_CHARACTERS else None
