"""What a shuffled epoch of files costs a server with several ranks, and at ten times the files."""

import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import psutil
import shardfeed

from bench.consumer import Batch, Census, census_of_batches, census_of_dataset, consume
from bench.files import DATA, Files, fields_of
from bench.result import Result, Series
from bench.server import serving_source

WORKERS = RANKS = 4
GROWTH = 10
# Both are small beside the smaller set, so that it fills them as the larger one does.
LIMITS = "--shuffle-window=16MiB", "--buffer=64MiB"
MEMORY_SAMPLE_SECONDS = 0.02


class _Costs:
    def __init__(self, files: int) -> None:
        self.files = files
        self.read = Series(f"{files} files: bytes read", "times those needed")
        self.memory = Series(f"{files} files: peak memory (PSS)", "MiB")
        self.time = Series(f"{files} files: the epoch, per file", "ms")


@dataclass(frozen=True)
class Scaling:
    """The first epoch of a new server. The larger set is hard links to the smaller one's files."""

    workload: Files
    read_at_most: float = 1.25
    memory_at_most: float = 1.2
    time_at_most: float = 1.25

    def measure(self, runs: int) -> Result:
        files = sorted(self.workload.folder().iterdir())
        once = census_of_dataset(self.workload.build(), self.workload.checked)
        needed = self.workload.bytes_needed()
        small, large = _Costs(len(files)), _Costs(GROWTH * len(files))
        for run in range(runs):
            for copies, costs in (1, small), (GROWTH, large):
                expected = Counter({sample: copies * count for sample, count in once.items()})
                with _linked(files, copies) as folder:
                    self._run(folder, copies * needed, expected, costs, check=run == 0)

        read = max(small.read.median, large.read.median)
        limits = [
            ("reads {:.2f}x the bytes needed", read, self.read_at_most),
            ("{:.2f}x the memory", large.memory.median / small.memory.median, self.memory_at_most),
            ("{:.2f}x the time per file", large.time.median / small.time.median, self.time_at_most),
        ]
        return Result(
            [small.read, large.read, small.memory, large.memory, small.time, large.time],
            ", ".join(f"{text.format(ratio)} (at most {most}x)" for text, ratio, most in limits),
            all(ratio <= most for _, ratio, most in limits),
        )

    def _run(self, folder: str, needed: int, expected: Census, costs: _Costs, check: bool) -> None:
        flags = [f"--{name}={value}" for name, value in self.workload.options.items()]
        with (
            serving_source(folder, WORKERS, *LIMITS, *flags) as served,
            self._ranks(served.address) as loaders,
        ):
            server = psutil.Process(served.pid)
            processes = [server, *server.children(recursive=True)]
            before = _bytes_read(processes)
            with _watching_memory(processes, costs.memory):
                start = time.perf_counter()
                samples, _ = consume(_in_step(loaders))
                costs.time.values.append(1000 * (time.perf_counter() - start) / costs.files)
            read = _bytes_read(processes) - before
            costs.read.values.append(read / needed)

            if samples != expected.total():
                raise RuntimeError(f"an epoch had {samples} samples instead of {expected.total()}")
            # Less than all, since Parquet's footers are read before the epoch.
            if read < 0.9 * needed:
                raise RuntimeError(f"the kernel counted only {read} of {needed} bytes as read")
            if check and census_of_batches(_in_step(loaders), self.workload.checked) != expected:
                raise RuntimeError("the ranks did not get each sample once, unchanged")

    @contextmanager
    def _ranks(self, address: str) -> Iterator[list[shardfeed.Loader]]:
        size = self.workload.batch_size
        with ExitStack() as loaders:
            yield [
                loaders.enter_context(
                    shardfeed.connect(
                        address, batch_size=size, shuffle=True, rank=rank, world_size=RANKS
                    )
                )
                for rank in range(RANKS)
            ]


def _in_step(loaders: list[shardfeed.Loader]) -> Iterator[Batch]:
    """As in data-parallel training, no rank takes a batch until all have had the one before."""
    return map(fields_of, chain.from_iterable(zip(*loaders, strict=True)))


@contextmanager
def _linked(files: list[Path], copies: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        for copy in range(copies):
            for file in files:
                os.link(file, Path(folder, f"{copy}-{file.name}"))
        yield folder


def _bytes_read(processes: list[psutil.Process]) -> int:
    """By `read` and its kin, from the page cache too. Mapped files would escape this count."""
    return sum(process.io_counters().read_chars for process in processes)


@contextmanager
def _watching_memory(processes: list[psutil.Process], peaks: Series) -> Iterator[None]:
    done = threading.Event()

    def watch() -> float:
        peak, last = 0, False
        while not last:
            last = done.wait(MEMORY_SAMPLE_SECONDS)
            peak = max(peak, sum(process.memory_full_info().pss for process in processes))
        return peak / 2**20

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    peaks.values.append(watching.result())
