"""Waits that should be short: for the first batch, and for a dead worker's replacement."""

import os
import signal
import time
import warnings
from dataclasses import dataclass

import shardfeed

from bench.consumer import consume
from bench.counting import Counting
from bench.result import Result, Series
from bench.server import serving, wait_until
from bench.workloads import FASHION

# These waits are short and scatter widely, so a run takes several.
TRIALS_PER_RUN = 4


@dataclass(frozen=True)
class FirstBatch:
    """The first shuffled batch of a long dataset beside that of a short one, from a new server."""

    short: int
    long: int
    at_most: float

    def measure(self, runs: int) -> Result:
        lengths = self.long, self.short
        launches = [Series(f"{length:,} samples, from launch", "ms") for length in lengths]
        connects = [Series(f"{length:,} samples, from connect", "ms") for length in lengths]
        for _ in range(runs * TRIALS_PER_RUN):
            for length, launch, connect in zip(lengths, launches, connects, strict=True):
                self._trial(length, launch, connect)

        ratios = [long.median / short.median for long, short in (launches, connects)]
        conclusion = "{:.2f}x and {:.2f}x the short one's; needs at most {}x"
        enough = max(ratios) <= self.at_most
        return Result([*launches, *connects], conclusion.format(*ratios, self.at_most), enough)

    @staticmethod
    def _trial(length: int, launch: Series, connect: Series) -> None:
        launched = time.perf_counter()
        with serving(Counting, workers=2, length=length) as address:
            ready = time.perf_counter()
            with shardfeed.connect(address, batch_size=256, shuffle=True) as loader:
                batch = next(iter(loader))
                end = time.perf_counter()
        launch.values.append(1000 * (end - launched))
        connect.values.append(1000 * (end - ready))
        indices = set(batch.tolist())
        if len(indices) != 256 or not length / 2 < max(indices) < length:
            raise RuntimeError(f"this is no shuffled batch of {length:,} samples: {batch}")


@dataclass(frozen=True)
class Respawn:
    """From SIGKILL of a worker, with torch and Fashion-MNIST loaded, until another is listed."""

    at_most_ms: float

    def measure(self, runs: int) -> Result:
        waits = Series("from SIGKILL to a listed replacement", "ms")
        with (
            warnings.catch_warnings(),
            serving(FASHION.build, FASHION.workers) as address,
            shardfeed.connect(address, batch_size=FASHION.batch_size) as loader,
        ):
            warnings.filterwarnings("ignore", "worker ", RuntimeWarning)
            for _ in range(runs * TRIALS_PER_RUN):
                # The victim has then worked, and has memory of its own to give back.
                consume(loader)
                waits.values.append(1000 * self._trial(loader))
        conclusion = f"needs at most {self.at_most_ms} ms"
        return Result([waits], conclusion, waits.median <= self.at_most_ms)

    @staticmethod
    def _trial(loader: shardfeed.Loader) -> float:
        before = {worker.pid for worker in loader.workers}
        start = time.perf_counter()
        os.kill(min(before), signal.SIGKILL)
        wait_until(lambda: any(worker.pid not in before for worker in loader.workers))
        return time.perf_counter() - start
