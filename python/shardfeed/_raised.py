"""A worker's exception on its way to being raised in the trainer, with its own type."""

import builtins
import sys
from dataclasses import dataclass
from typing import Any

from shardfeed._errors import SampleError
from shardfeed._pickling import pack


@dataclass
class Raised:
    kind: type[Exception] | None
    """None if the class cannot be had in the trainer."""
    name: str
    traceback: str
    worker: int | None
    sample: Any

    @classmethod
    def of(cls, kind: type[Exception], traceback: str, worker: int, sample: int | None) -> "Raised":
        try:
            pack(kind)
        except Exception:
            return cls(None, kind.__name__, traceback, worker, sample)
        return cls(kind, kind.__name__, traceback, worker, sample)

    @classmethod
    def from_error(cls, error: SampleError) -> "Raised":
        module, _, name = error.type.rpartition(".")
        kind = getattr(sys.modules.get(module) if module else builtins, name, None)
        usable = isinstance(kind, type) and issubclass(kind, Exception)
        return cls(kind if usable else None, name, str(error), None, error.sample)

    def exception(self) -> Exception:
        """Worded as torch's are, and with the sample."""
        where = "a DataLoader worker process"
        if self.worker is not None:
            where = f"DataLoader worker process {self.worker}"
        sample = "" if self.sample is None else f" It was loading sample {self.sample!r}."
        text = f"Caught {self.name} in {where}.{sample}\nOriginal {self.traceback}"
        # A StopIteration would pass for the end of the epoch.
        if self.kind is None or issubclass(self.kind, StopIteration):
            return RuntimeError(text)
        try:
            if getattr(self.kind, "message", None):
                return self.kind(message=text)  # type: ignore[call-arg]
            return self.kind(_Unquoted(text) if self.kind is KeyError else text)
        except Exception:
            return RuntimeError(text)


class _Unquoted(str):
    """A KeyError shows the `repr` of its argument."""

    __repr__ = str.__str__
