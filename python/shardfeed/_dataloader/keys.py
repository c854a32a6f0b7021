"""A sampler's keys on their way to the workers.

The coordinator knows samples by number. A plain index is its own number. Any other key is given
one, and travels as a pickle.
"""

import operator
import pickle
import re
from collections.abc import Iterator
from typing import Any

_FIRST_STAND_IN = 9 * 10**18
_STAND_IN = re.compile(r"\b9\d{18}\b")


class Keys:
    def __init__(self) -> None:
        self._next = _FIRST_STAND_IN
        # By the batch's place in the epoch, until it is handed over.
        self._named: dict[int, dict[int, Any]] = {}

    def pack(self, place: int, keys: Any) -> tuple[int, list[int], bytes | None]:
        plain = type(keys) is list and {*map(type, keys)} == {int}
        if plain and min(keys) >= 0 and max(keys) < _FIRST_STAND_IN:
            # A sampler may fill the same list again.
            return place, keys.copy(), None
        try:
            each = list(keys)
        except TypeError:
            # Such as a slice, which only `__getitems__` can make sense of.
            each = [keys]
        keys = each if isinstance(keys, Iterator) else keys
        # A batch without keys is still collated, so it needs a number too.
        each = each or [keys]
        numbers = [self._number(key) for key in each]
        self._named[place] = dict(zip(numbers, each, strict=True))
        return place, numbers, pickle.dumps((numbers, keys))

    def _number(self, key: Any) -> int:
        try:
            if 0 <= (index := operator.index(key)) < _FIRST_STAND_IN:
                return index
        except TypeError:
            pass
        self._next += 1
        return self._next

    def forget(self, place: int) -> None:
        self._named.pop(place, None)

    def key(self, number: int | None) -> Any:
        if number is None or number < _FIRST_STAND_IN:
            return number
        return next((named[number] for named in self._named.values() if number in named), None)

    def name_in(self, text: str) -> str:
        return _STAND_IN.sub(lambda number: repr(self.key(int(number[0]))), text, count=1)

    def name_in_error(self, error: Any) -> Any:
        if (
            error.args
            and getattr(error, "sample", None) is not None
            and error.sample >= _FIRST_STAND_IN
        ):
            error.args, error.sample = (self.name_in(error.args[0]),), self.key(error.sample)
        return error
