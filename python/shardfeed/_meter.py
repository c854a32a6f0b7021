"""What `stats` tells of a pass."""

from time import perf_counter
from typing import Any

_SLOWEST = 10


class Meter:
    """A pass is timed from the start of its first `next` to the end of its latest."""

    __slots__ = ("_first", "_latest", "_samples", "_slowest", "_waited", "floor")

    def __init__(self) -> None:
        self._first = self._latest = self._waited = 0.0
        self._samples = 0
        self._slowest: list[tuple[Any, float]] = []
        # A sample that took no longer than this is not among the slowest.
        self.floor = 0.0

    def note_wait(self, began: float, samples: int) -> None:
        """A `next` that began at this `perf_counter` is over."""
        self._first = self._first or began
        self._latest = now = perf_counter()
        self._waited += now - began
        self._samples += samples

    def note_samples(self, times: list[tuple[Any, float]]) -> None:
        self._slowest = sorted(self._slowest + times, key=lambda pair: -pair[1])[:_SLOWEST]
        if len(self._slowest) == _SLOWEST:
            self.floor = self._slowest[-1][1]

    def stats(self) -> dict[str, Any]:
        seconds = self._latest - self._first
        return {
            "waiting_share": min(self._waited / seconds, 1.0) if seconds else 0.0,
            "samples_per_second": self._samples / seconds if seconds else 0.0,
            "slowest": list(self._slowest),
        }
