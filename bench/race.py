"""Throughput beside a peer's, as a ratio of medians of runs taken in turn."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Generic

from bench.consumer import Batch, Census, census_of_batches, census_of_dataset, consume
from bench.feeds import Feed, W
from bench.result import Result, Series

# A run is as many whole epochs as it takes to last this long.
RUN_SECONDS = 2.0


@dataclass(frozen=True)
class Race(Generic[W]):
    workload: W
    ours: Feed[W]
    peer: Feed[W]
    need: float

    def measure(self, runs: int) -> Result:
        expected = census_of_dataset(self.workload.build(), self.workload.checked)
        feeds = self.ours, self.peer
        names = f"shardfeed, {self.ours.__name__}", f"peer, {self.peer.__name__}"
        rates = [Series(name, self.workload.unit) for name in names]
        waits = [Series(f"{name}: first batch", "ms") for name in names]
        for _ in range(runs):
            for feed, rate, wait in zip(feeds, rates, waits, strict=True):
                self._run(feed, expected, rate, wait)

        ratio = rates[0].median / rates[1].median
        conclusion = f"{ratio:.2f}x the peer; needs {self.need}x"
        return Result([*rates, *waits], conclusion, ratio >= self.need)

    def _run(self, feed: Feed[W], expected: Census, rate: Series, wait: Series) -> None:
        """Each run has processes of its own, so that one side never works during the other's."""
        with feed(self.workload) as open_loader:
            start = time.perf_counter()
            loader = open_loader()
            batches = iter(loader)
            first = next(batches)
            wait.values.append(1000 * (time.perf_counter() - start))

            if census_of_batches(chain([first], batches), self.workload.checked) != expected:
                raise RuntimeError(f"{rate.label} did not deliver each sample once, unchanged")
            del first
            # The check is slow. This epoch warms up at full speed, and uses up any head start.
            consume(loader)
            rate.values.append(self._steady_rate(loader, expected.total()))

    def _steady_rate(self, loader: Iterable[Batch], length: int) -> float:
        amount, start = 0.0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < RUN_SECONDS:
            samples, size = consume(loader)
            if samples != length:
                raise RuntimeError(f"an epoch had {samples} samples instead of {length}")
            amount += size / 1e9 if self.workload.unit == "GB/s" else samples
        return amount / seconds
