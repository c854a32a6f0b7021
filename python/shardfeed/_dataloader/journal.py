"""The deaths and skipped samples of a `DataLoader`, with the sampler's own keys in them."""

import re
import traceback
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from shardfeed import _native
from shardfeed._dataloader.keys import FIRST_STAND_IN, number_of
from shardfeed._errors import SampleError, WorkerDied

_STAND_IN = re.compile(r"\b9\d{18}\b")
# As many as the native journal can mention.
_KEYS_KEPT = 20_000

_E = TypeVar("_E", bound=Exception)


class Journal:
    def __init__(self) -> None:
        self.native = _native.Journal()
        self._keys: dict[int, Any] = {}

    @property
    def failures(self) -> list[WorkerDied]:
        return [self.with_key(death) for death in self.native.failures()]

    @property
    def skipped(self) -> list[SampleError | WorkerDied]:
        return [self.with_key(error) for error in self.native.skipped()]

    def reword(self, find_key: Callable[[int], Any], text: str) -> str:
        """Puts a key in the place of its number, and remembers it for the lists."""

        def name(found: re.Match[str]) -> str:
            if (number := int(found[0])) not in self._keys:
                self._keys[number] = find_key(number)
            if len(self._keys) > _KEYS_KEPT:
                del self._keys[next(iter(self._keys))]
            return repr(self._keys[number])

        return _STAND_IN.sub(name, text, count=1)

    def with_key(self, error: _E, find_key: Callable[[int], Any] = lambda _: None) -> _E:
        number = vars(error).get("sample")
        if number is not None and number >= FIRST_STAND_IN:
            error.args = (self.reword(find_key, error.args[0]),)
            vars(error)["sample"] = self._keys.get(number)
        return error

    def skip(self, dataset: Any, key: Any, cause: Exception) -> None:
        """For a sample that was loaded in this process."""
        name = f"{type(cause).__module__}.{type(cause).__qualname__}".removeprefix("builtins.")
        texts = name, str(cause), "".join(traceback.format_exception(cause)).rstrip()
        name, message, trace = (text.encode(errors="backslashreplace").decode() for text in texts)
        if warning := self.native.skip(
            type(dataset).__name__, number_of(key), (name, message, trace)
        ):
            warnings.warn(self.reword(lambda _: key, warning), RuntimeWarning, stacklevel=5)
