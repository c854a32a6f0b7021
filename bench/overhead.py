"""What the service itself costs: the coordinator's memory under load, and CPU time at rest."""

import time
from dataclasses import dataclass
from functools import partial

import shardfeed

from bench.consumer import consume
from bench.memory import anonymous_mb, watching
from bench.result import Result, Series, under
from bench.server import serving
from bench.workloads import FASHION, LARGE


@dataclass(frozen=True)
class Coordinator:
    """One server sends an epoch of `large` for each run."""

    at_most_mb: float

    def measure(self, runs: int) -> Result:
        peaks = Series("the coordinator's peak anonymous memory", "MB")
        with (
            serving(LARGE.build, LARGE.workers) as server,
            shardfeed.connect(server.address, batch_size=LARGE.batch_size, shuffle=True) as loader,
        ):
            for _ in range(runs):
                with watching(partial(anonymous_mb, server.pid), peaks):
                    consume(loader)
        subject = "The coordinator's peak memory beyond its buffers, with `large`"
        return Result([peaks], [under(subject, max(peaks.values), "MB", self.at_most_mb)])


@dataclass(frozen=True)
class Idle:
    """A trainer has read an epoch, and then stops in the middle of the next with its read open."""

    at_most_percent: float
    # For the buffers to fill.
    settle_seconds: float = 1
    run_seconds: float = 3

    def measure(self, runs: int) -> Result:
        shares = Series("CPU time of all the service's processes", "% of a core")
        with (
            serving(FASHION.build, FASHION.workers) as server,
            shardfeed.connect(server.address, batch_size=FASHION.batch_size) as loader,
        ):
            consume(loader)
            batches = iter(loader)
            next(batches)
            time.sleep(self.settle_seconds)
            for _ in range(runs):
                start, before = time.perf_counter(), _cpu_seconds(server.pids())
                time.sleep(self.run_seconds)
                used = _cpu_seconds(server.pids()) - before
                shares.values.append(100 * used / (time.perf_counter() - start))
            next(batches)
        # The mean, so that work which comes only now and then counts.
        mean = sum(shares.values) / runs
        subject = "The share of a core that an idle service uses, with a trainer connected"
        return Result([shares], [under(subject, mean, "%", self.at_most_percent)])


def _cpu_seconds(pids: list[int]) -> float:
    """From each process's CPU clock, since the ticks in /proc are too coarse for this."""
    # How Linux numbers the clock that clock_getcpuclockid(3) gives.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
