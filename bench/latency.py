"""Waits that should be short: for the first batch, a resume, and a dead worker's replacement."""

import os
import signal
import time
import warnings
from dataclasses import dataclass

import shardfeed

from bench.consumer import consume
from bench.counting import Counting
from bench.memory import proportional_mb
from bench.result import Result, Series, no_growth, under
from bench.server import serving, wait_until
from bench.workloads import FASHION

# These waits are short and scatter widely, so a run takes several.
TRIALS_PER_RUN = 4
BATCH_SIZE = 256


class _Start:
    """What it costs to get the first shuffled batch of a dataset from a new server."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.launch = Series(f"{length:,} samples, from launch", "ms")
        self.connect = Series(f"{length:,} samples, from connect", "ms")
        self.memory = Series(f"{length:,} samples, anonymous memory", "MB")

    def trial(self) -> None:
        launched = time.perf_counter()
        with serving(Counting, workers=2, length=self.length) as server:
            ready = time.perf_counter()
            with shardfeed.connect(server.address, batch_size=BATCH_SIZE, shuffle=True) as loader:
                batch = next(iter(loader))
                end = time.perf_counter()
                self.memory.values.append(proportional_mb(server.pids(), "Anon"))
        self.launch.values.append(1000 * (end - launched))
        self.connect.values.append(1000 * (end - ready))
        indices = set(batch.tolist())
        if len(indices) != BATCH_SIZE or not self.length / 2 < max(indices) < self.length:
            raise RuntimeError(f"this is no shuffled batch of {self.length:,} samples: {batch}")


@dataclass(frozen=True)
class Length:
    """A dataset of `10**power` samples beside a short one."""

    short: int
    power: int
    at_most: float

    def measure(self, runs: int) -> Result:
        long, short = _Start(10**self.power), _Start(self.short)
        for _ in range(runs * TRIALS_PER_RUN):
            long.trial()
            short.trial()
        pairs = {
            "the first batch, from launch": (long.launch, short.launch),
            "the first batch, from `connect`": (long.connect, short.connect),
            "the service's memory beyond its buffers": (long.memory, short.memory),
        }
        start = f"10^{self.power} samples over {self.short:,}"
        return Result(
            [series for pair in pairs.values() for series in pair],
            [no_growth(f"{start}: {what}", *pair, self.at_most) for what, pair in pairs.items()],
        )


@dataclass(frozen=True)
class Resume:
    """From `load_state_dict` to the next batch, late and early in a shuffled epoch."""

    power: int
    at_most: float

    def measure(self, runs: int) -> Result:
        length = 10**self.power
        steps = length // BATCH_SIZE
        # The late one has enough steps left for as much to be read ahead.
        waits = {step: Series(f"from step {step:,}", "ms") for step in (steps - steps // 100, 1)}
        with serving(Counting, workers=2, length=length) as server:
            for _ in range(runs * TRIALS_PER_RUN * 4):
                for step, wait in waits.items():
                    wait.values.append(1000 * self._trial(server.address, step))
        late, early = waits.values()
        subject = f"A resume at 99% of 10^{self.power} samples, over one at their start"
        return Result([late, early], [no_growth(subject, late, early, self.at_most)])

    @staticmethod
    def _trial(address: str, step: int) -> float:
        with shardfeed.connect(address, batch_size=BATCH_SIZE, shuffle=True) as loader:
            loader.set_epoch(0, step - 1)
            batches = iter(loader)
            next(batches)
            state, expected = loader.state_dict(), next(batches).tolist()
        with shardfeed.connect(address, batch_size=BATCH_SIZE, shuffle=True) as loader:
            start = time.perf_counter()
            loader.load_state_dict(state)
            batches = iter(loader)
            batch = next(batches)
            seconds = time.perf_counter() - start
        if batch.tolist() != expected:
            raise RuntimeError(f"a resume at step {step} gave another batch")
        return seconds


@dataclass(frozen=True)
class Respawn:
    """From SIGKILL of a worker, with torch and Fashion-MNIST loaded, until another is listed."""

    at_most_ms: float

    def measure(self, runs: int) -> Result:
        waits = Series("from SIGKILL to a listed replacement", "ms")
        with (
            warnings.catch_warnings(),
            serving(FASHION.build, FASHION.workers) as server,
            shardfeed.connect(server.address, batch_size=FASHION.batch_size) as loader,
        ):
            warnings.filterwarnings("ignore", "worker ", RuntimeWarning)
            for _ in range(runs * TRIALS_PER_RUN):
                # The victim has then worked, and has memory of its own to give back.
                consume(loader)
                waits.values.append(1000 * self._trial(loader))
        subject = "From SIGKILL of a worker to its listed replacement"
        return Result([waits], [under(subject, waits.median, "ms", self.at_most_ms)])

    @staticmethod
    def _trial(loader: shardfeed.Loader) -> float:
        before = {worker.pid for worker in loader.workers}
        start = time.perf_counter()
        os.kill(min(before), signal.SIGKILL)
        wait_until(lambda: any(worker.pid not in before for worker in loader.workers))
        return time.perf_counter() - start
