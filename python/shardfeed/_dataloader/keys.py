"""A sampler's keys on their way to the workers.

The coordinator knows samples by number. A plain index is its own number. Any other key is given
one, the same in every epoch, and travels as a pickle.
"""

import hashlib
import operator
import pickle
from collections.abc import Iterator
from typing import Any

from shardfeed._native import are_indices

FIRST_STAND_IN = 9 * 10**18


def number_of(key: Any) -> int:
    try:
        if 0 <= (index := operator.index(key)) < FIRST_STAND_IN:
            return index
    except TypeError:
        pass
    try:
        data = pickle.dumps(key)
    except Exception:
        # A loader without workers does not need it pickled.
        data = ascii(key).encode()
    return (
        FIRST_STAND_IN
        + int.from_bytes(hashlib.md5(data, usedforsecurity=False).digest(), "big") % 10**18
    )


class Keys:
    """Those of one pass."""

    def __init__(self) -> None:
        # By the batch's step in the epoch, until it is handed over.
        self._named: dict[int, dict[int, Any]] = {}

    def pack(self, step: int, keys: Any) -> tuple[int, list[int], bytes | None]:
        if are_indices(keys, FIRST_STAND_IN):
            # A sampler may fill the same list again.
            return step, keys.copy(), None
        try:
            each = list(keys)
        except TypeError:
            # Such as a slice, which only `__getitems__` can make sense of.
            each = [keys]
        keys = each if isinstance(keys, Iterator) else keys
        # A batch without keys is still collated, so it needs a number too.
        each = each or [keys]
        numbers = [number_of(key) for key in each]
        self._named[step] = dict(zip(numbers, each, strict=True))
        return step, numbers, pickle.dumps((numbers, keys))

    def forget(self, step: int) -> None:
        self._named.pop(step, None)

    def key(self, number: int | None) -> Any:
        if number is None or number < FIRST_STAND_IN:
            return number
        return next((named[number] for named in self._named.values() if number in named), None)
