"""What a sweep gains from one server: jobs with one seed, beside one job alone."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Barrier

import shardfeed

from bench.counting import Spinning
from bench.result import Result, Series, higher
from bench.server import serving


@dataclass(frozen=True)
class Sweep:
    """Each job is a process. They start an epoch together, and each run has a seed of its own."""

    jobs: int
    replicas: int
    target: float
    workers: int = 2
    length: int = 2400
    sample_seconds: float = 0.005
    batch_size: int = 16

    def measure(self, runs: int) -> Result:
        many, one = Series(f"{self.jobs} jobs together", "samples/s"), Series("1 job", "samples/s")
        args = {"length": self.length, "seconds": self.sample_seconds}
        with ExitStack() as servers:
            addresses = [
                servers.enter_context(
                    serving(Spinning, self.workers // self.replicas, **args)
                ).address
                for _ in range(self.replicas)
            ]
            for run in range(runs):
                many.values.append(self._rate(addresses, self.jobs, seed=2 * run))
                one.values.append(self._rate(addresses, 1, seed=2 * run + 1))
        where = "one server" if self.replicas == 1 else f"{self.replicas} replicas"
        subject = f"{self.jobs} jobs with one seed on {where}, over one job"
        return Result([many, one], [higher(subject, many, one, self.target)])

    def _rate(self, addresses: list[str], jobs: int, seed: int) -> float:
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
            together = manager.Barrier(jobs, timeout=120)
            passes = [pool.submit(self._train, addresses, seed, together) for _ in range(jobs)]
            starts, ends = zip(*(one.result() for one in passes), strict=True)
        return float(jobs * self.length / (max(ends) - min(starts)))

    def _train(self, addresses: list[str], seed: int, together: Barrier) -> tuple[float, float]:
        size = self.batch_size
        with shardfeed.connect(
            addresses, batch_size=size, shuffle=True, seed=seed, output="numpy"
        ) as loader:
            together.wait()
            start = time.monotonic()
            indices = [index for batch in loader for index in batch.tolist()]
            end = time.monotonic()
        if sorted(indices) != list(range(self.length)):
            raise RuntimeError("an epoch did not have each sample once")
        return start, end
