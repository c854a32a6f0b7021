"""Throughput beside the peers', in runs that the sides take in turn."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat

from bench.child import confinement, forked, launched
from bench.consumer import Batch, Census, census_of_batches, census_of_dataset, consume
from bench.feeds import Side
from bench.result import Pace, Series
from bench.workloads import Workload

# A run lasts for as many epochs as it takes to pass this.
RUN_SECONDS = 2.0


@dataclass(frozen=True)
class Race:
    workload: Workload
    ours: Side
    peer: Side
    # The least ratio of our rate to the peer's.
    target: float | None = None

    @property
    def title(self) -> str:
        return self.workload.name + self.ours.name.removeprefix("shardfeed")

    @property
    def possible(self) -> bool:
        return not self.peer.confined or confinement() is not None


@dataclass(frozen=True)
class Epoch:
    samples: int
    bytes: int


@dataclass(frozen=True)
class Run:
    first_batch_seconds: float
    epochs_per_second: float
    census: Census | None


def measure(workload: Workload, sides: list[Side], runs: int) -> dict[Side, Pace]:
    """The first run of each side also checks every sample of one epoch."""
    expected, epoch = forked(partial(_expect, workload))
    amount = epoch.bytes / 1e9 if workload.unit == "GB/s" else epoch.samples
    paces = {
        side: Pace(Series(side.name, workload.unit), Series("first batch", "ms")) for side in sides
    }
    for number in range(runs):
        for side, pace in paces.items():
            run = _in_child(workload, side, epoch, check=number == 0)
            if run.census is not None:
                _check(side, run.census, expected, workload.shuffle and side.shuffles)
            pace.rate.values.append(amount * run.epochs_per_second)
            pace.first_batch.values.append(1000 * run.first_batch_seconds)
            print(f"  run {number + 1}: {side.name:<48}{pace.rate.latest}", flush=True)
    return paces


def _expect(workload: Workload) -> tuple[Census, Epoch]:
    dataset = workload.build()
    # A label is delivered as an int64.
    size = sum(8 if isinstance(field, int) else field.nbytes for field in dataset[0])
    reference = workload.reference() if workload.reference else dataset
    return census_of_dataset(reference, workload.checked), Epoch(len(dataset), len(dataset) * size)


def _check(side: Side, census: Census, expected: Census, shuffled: bool) -> None:
    if sorted(census) != sorted(expected):
        raise RuntimeError(f"{side.name} did not deliver each sample once, unchanged")
    if shuffled == (census == expected):
        raise RuntimeError(f"{side.name} did not {'shuffle' if shuffled else 'keep the order'}")


def _in_child(workload: Workload, side: Side, epoch: Epoch, check: bool) -> Run:
    call = partial(_run, workload, side, epoch, check)
    if side.environment or side.confined:
        return launched(call, side.environment, side.confined)
    return forked(call)


def _run(workload: Workload, side: Side, epoch: Epoch, check: bool) -> Run:
    steps = math.ceil(epoch.samples / workload.batch_size)
    with side.feed(workload) as open_loader:
        start = time.perf_counter()
        batches = chain.from_iterable(repeat(open_loader()))
        first = next(batches)
        waited = time.perf_counter() - start

        census = None
        if check:
            census = census_of_batches(chain([first], islice(batches, steps - 1)), workload.checked)
        del first
        # This also uses up the head start that the loader got during the check.
        warm = time.perf_counter() + side.warm_seconds
        while time.perf_counter() < warm:
            consume(islice(batches, 1))
        return Run(waited, _epochs_per_second(batches, steps, epoch), census)


def _epochs_per_second(batches: Iterator[Batch], steps: int, epoch: Epoch) -> float:
    """From a step of one epoch to the same step of a later one, so the starts of epochs count."""
    epochs, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < RUN_SECONDS:
        if (size := consume(islice(batches, steps))) != epoch.bytes:
            raise RuntimeError(f"an epoch had {size} bytes instead of {epoch.bytes}")
        epochs += 1
    return epochs / seconds
