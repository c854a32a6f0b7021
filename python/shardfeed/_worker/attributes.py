"""What iterating has changed in a persistent worker's dataset, for the worker that replaces it.

Such a dataset may count its epochs, or shuffle a list in place. Its `load_state_dict` is no help
here, since that would have the next `__iter__` resume where this one has ended.
"""

import operator
from typing import Any

from shardfeed._generators import as_generator
from shardfeed._worker import plain
from shardfeed._worker.epochs import copy_of_order, named_by

_MAX_CHARACTERS = 1 << 20


class ChangedAttributes:
    def __init__(self, dataset: Any) -> None:
        self._attributes = getattr(dataset, "__dict__", {})
        self._at_start = dict(self._attributes)
        orders = {
            name: copy_of_order(value) for name, value in named_by(dataset, "__iter__").items()
        }
        self._orders = {name: order for name, order in orders.items() if order is not None}

    def save(self) -> dict[str, str | None]:
        """Each as text, or as None if it is not plain data or too large."""
        changed = (name for name in list(self._attributes) if self._has_changed(name))
        return {name: _text(self._attributes[name]) for name in changed}

    def restore(self, saved: dict[str, str | None]) -> str | None:
        """Returns a warning if some are lost."""
        self._attributes.update({name: plain.loads(text) for name, text in saved.items() if text})
        lost = ", ".join(name for name, text in saved.items() if text is None)
        if not lost:
            return None
        return (
            f"a new worker has replaced a persistent one, and lacks what earlier epochs did to the "
            f"dataset's {lost}, so its items may differ; keep such state in numbers or small lists"
        )

    def _has_changed(self, name: str) -> bool:
        before, now = self._at_start.get(name), self._attributes[name]
        if now is before:
            return name in self._orders and not _is_unmoved(now, self._orders[name])
        # What is opened on first use, and the flag that says so, are the new worker's own affair.
        if before is None or isinstance(before, bool):
            return type(now) in (int, float)
        return as_generator(now) is None


def _is_unmoved(order: Any, copy: Any) -> bool:
    if isinstance(order, list):
        return len(order) == len(copy) and all(map(operator.is_, order, copy))
    return bool((order == copy).all())


def _text(value: Any) -> str | None:
    try:
        text = plain.dumps(value)
    except plain.NotPlain:
        return None
    return text if len(text) <= _MAX_CHARACTERS else None
