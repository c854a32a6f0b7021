"""What the service itself costs: the coordinator's memory, and its CPU time."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import shardfeed

from bench import DATA
from bench.consumer import consume
from bench.cpu import cpu_seconds
from bench.feeds import fields_of
from bench.memory import anonymous_mb, watching
from bench.result import Result, Series, no_growth, under
from bench.server import serving, wait_until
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
                start, before = time.perf_counter(), cpu_seconds(server.pids())
                time.sleep(self.run_seconds)
                used = cpu_seconds(server.pids()) - before
                shares.values.append(100 * used / (time.perf_counter() - start))
            next(batches)
        # The mean, so that work which comes only now and then counts.
        mean = sum(shares.values) / runs
        subject = "The share of a core that an idle service uses, with a trainer connected"
        return Result([shares], [under(subject, mean, "%", self.at_most_percent)])


@dataclass(frozen=True)
class SmallRows:
    """Shuffled epochs of a `.npy` file through `load`, whose coordinator is in this process."""

    row_bytes: int
    at_most: float
    rows: int = 1 << 21
    batch_size: int = 4096
    workers: int = 2
    run_seconds: float = 2

    def measure(self, runs: int) -> Result:
        own = Series("the coordinator's CPU time for each row", "ns")
        workers = Series("the workers' CPU time for each row", "ns")
        DATA.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DATA) as folder:
            path = f"{folder}/rows.npy"
            np.save(path, np.ones((self.rows, self.row_bytes), np.uint8))
            for _ in range(runs):
                with shardfeed.load(
                    path, batch_size=self.batch_size, shuffle=True, workers=self.workers
                ) as loader:
                    for costs, cost in zip((own, workers), self._costs(loader), strict=True):
                        costs.values.append(cost)
        subject = (
            f"The coordinator's CPU for each {self.row_bytes}-byte row with `load`, "
            "over the workers'"
        )
        return Result([own, workers], [no_growth(subject, own, workers, self.at_most)])

    def _costs(self, loader: shardfeed.Loader) -> list[float]:
        self._read_epoch(loader)
        wait_until(lambda: len(loader.workers) == self.workers)
        pids = [worker.pid for worker in loader.workers]

        def clocks() -> tuple[float, float]:
            # Every thread but the trainer's counts as the coordinator's.
            return time.process_time() - time.thread_time(), cpu_seconds(pids)

        rows, before, end = 0, clocks(), time.perf_counter() + self.run_seconds
        while time.perf_counter() < end:
            self._read_epoch(loader)
            rows += self.rows
        return [1e9 * (now - then) / rows for now, then in zip(clocks(), before, strict=True)]

    def _read_epoch(self, loader: shardfeed.Loader) -> None:
        size, expected = consume(map(fields_of, loader)), self.rows * self.row_bytes
        if size != expected:
            raise RuntimeError(f"an epoch had {size} bytes instead of {expected}")
