"""How a service scales: with more replicas for one trainer, and with many trainers for one."""

import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from threading import Barrier

import shardfeed

from bench.counting import Padded, Sleeping
from bench.memory import anonymous_mb
from bench.result import Result, Series, higher, under
from bench.server import Server, serving, serving_source, source_of

MIB = 1 << 20
PROBE_SECONDS = 0.01


@dataclass(frozen=True)
class Replicas:
    """A new trainer's first epoch, of a dataset that only sleeps so that CPUs are no limit."""

    count: int
    target: float
    workers: int = 4
    length: int = 4000
    sample_seconds: float = 0.005
    batch_size: int = 8

    def measure(self, runs: int) -> Result:
        many, one = Series(f"{self.count} replicas", "samples/s"), Series("1 replica", "samples/s")
        args = {"length": self.length, "seconds": self.sample_seconds}
        with ExitStack() as servers:
            addresses = [
                servers.enter_context(serving(Sleeping, self.workers, **args)).address
                for _ in range(self.count)
            ]
            for _ in range(runs):
                many.values.append(self._rate(addresses))
                one.values.append(self._rate(addresses[:1]))
        subject = f"{self.count} replicas of a dataset that only sleeps, over one"
        return Result([many, one], [higher(subject, many, one, self.target)])

    def _rate(self, addresses: list[str]) -> float:
        size = self.batch_size
        with shardfeed.connect(addresses, batch_size=size, shuffle=True, output="numpy") as loader:
            start = time.perf_counter()
            indices = [index for batch in loader for index in batch.tolist()]
            seconds = time.perf_counter() - start
        _check(indices, self.length)
        return self.length / seconds


@dataclass(frozen=True)
class ManyTrainers:
    """The ranks of one job start an epoch together, each with a connection of its own.

    They are threads of a few processes, so this process is free to time the probes.
    """

    trainers: int
    buffer_mib: int
    # The coordinator's memory beyond its buffers.
    at_most_mb: float
    processes: int = 4
    workers: int = 2
    steps: int = 8
    batch_size: int = 16
    sample_bytes: int = 16 << 10
    # After the first batch, so that the trainers' prefetch and then the server's buffer fill up.
    pause_seconds: float = 0
    # What Kubernetes allows a probe by default.
    probe_at_most_ms: float = 1000
    most_runs: int | None = None

    @property
    def length(self) -> int:
        return self.trainers * self.steps * self.batch_size

    def measure(self, runs: int) -> Result:
        series = [
            Series(f"{self.trainers} trainers together", "samples/s"),
            buffered := Series("peak buffer_bytes", "MiB"),
            slowest := Series("the slowest answer of /readyz", "ms"),
            memory := Series("the coordinator's peak anonymous memory", "MB"),
        ]
        args = json.dumps({"length": self.length, "size": self.sample_bytes})
        flags = "--args", args, "--buffer", f"{self.buffer_mib}MiB"
        for _ in range(min(runs, self.most_runs or runs)):
            with serving_source(source_of(Padded), self.workers, *flags) as server:
                for one, value in zip(series, self._run(server), strict=True):
                    one.values.append(value)

        who = f"{self.trainers} trainers{' that pause' if self.pause_seconds else ''}"
        limits = [
            ("the coordinator's peak memory beyond its buffers", memory, self.at_most_mb),
            (f"the most buffered, with `--buffer {self.buffer_mib}MiB`", buffered, self.buffer_mib),
            ("the slowest probe", slowest, self.probe_at_most_ms),
        ]
        return Result(
            series,
            [
                under(f"{who}: {what}", max(one.values), one.unit, most)
                for what, one, most in limits
            ],
        )

    def _run(self, server: Server) -> tuple[float, ...]:
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, ProcessPoolExecutor(self.processes, context) as pool:
            together = manager.Barrier(self.processes + 1, timeout=120)
            shares = [
                range(first, self.trainers, self.processes) for first in range(self.processes)
            ]
            passes = [pool.submit(self._train, server.address, ranks, together) for ranks in shares]
            together.wait()
            start = time.perf_counter()
            buffered = slowest = anonymous = 0.0
            while wait(passes, PROBE_SECONDS).not_done:
                asked = time.perf_counter()
                server.get("/readyz")
                slowest = max(slowest, time.perf_counter() - asked)
                buffered = max(buffered, server.metric("buffer_bytes"))
                anonymous = max(anonymous, anonymous_mb(server.pid))
            seconds = time.perf_counter() - start
        _check([index for one in passes for index in one.result()], self.length)
        return self.length / seconds, buffered / MIB, 1000 * slowest, anonymous

    def _train(self, address: str, ranks: range, together: Barrier) -> list[int]:
        def connect(rank: int) -> shardfeed.Loader:
            return shardfeed.connect(
                address,
                batch_size=self.batch_size,
                shuffle=True,
                rank=rank,
                world_size=self.trainers,
                output="numpy",
            )

        def read(loader: shardfeed.Loader) -> list[int]:
            with loader:
                batches = (indices.tolist() for indices, _ in loader)
                first: list[int] = next(batches)
                time.sleep(self.pause_seconds)
                return [*first, *chain.from_iterable(batches)]

        with ThreadPoolExecutor(len(ranks)) as threads:
            loaders = list(threads.map(connect, ranks))
            together.wait()
            return list(chain.from_iterable(threads.map(read, loaders)))


def _check(indices: list[int], length: int) -> None:
    if sorted(indices) != list(range(length)):
        raise RuntimeError("an epoch did not have each sample once")
