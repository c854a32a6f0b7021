"""What a shuffled epoch of files costs a server with several ranks, and at ten times the files."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import shardfeed

from bench import DATA
from bench.consumer import Batch, census_of_batches, census_of_dataset, consume
from bench.feeds import fields_of
from bench.files import Files
from bench.memory import proportional_mb, watching
from bench.result import Result, Series, no_growth
from bench.server import Server, serving_source

WORKERS = RANKS = 4
GROWTH = 10
# Both are small beside the smaller set, so that it fills them as the larger one does.
LIMITS = "--shuffle-window=16MiB", "--buffer=64MiB"


class _Costs:
    def __init__(self, files: int) -> None:
        self.files = files
        self.memory = Series(f"{files} files: peak memory", "MB")
        self.time = Series(f"{files} files: the epoch, per file", "ms")


@dataclass(frozen=True)
class Scaling:
    """The first epoch of a new server. The larger set is hard links to the smaller one's files."""

    workload: Files
    format: str
    memory_at_most: float = 1.2
    time_at_most: float = 1.25

    def measure(self, runs: int) -> Result:
        files, dataset = sorted(self.workload.folder().iterdir()), self.workload.build()
        once, size = census_of_dataset(dataset, self.workload.checked), dataset.tensors[0].nbytes
        small, large = _Costs(len(files)), _Costs(GROWTH * len(files))
        flags = [f"--{name}={value}" for name, value in self.workload.options.items()]
        for run in range(runs):
            for copies, costs in (1, small), (GROWTH, large):
                with (
                    _linked(files, copies) as folder,
                    serving_source(folder, WORKERS, *LIMITS, *flags) as server,
                    self._ranks(server.address) as loaders,
                ):
                    _time_epoch(server, loaders, costs, copies * size)
                    if run == 0:
                        census = census_of_batches(_in_step(loaders), self.workload.checked)
                        if Counter(census) != Counter(copies * once):
                            raise RuntimeError("the ranks did not get each sample once, unchanged")

        start = f"{large.files} {self.format} files over {small.files}"
        return Result(
            [small.memory, large.memory, small.time, large.time],
            [
                no_growth(f"{start}: peak memory", large.memory, small.memory, self.memory_at_most),
                no_growth(f"{start}: time for each", large.time, small.time, self.time_at_most),
            ],
        )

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


def _time_epoch(server: Server, loaders: list[shardfeed.Loader], costs: _Costs, size: int) -> None:
    with watching(partial(proportional_mb, server.pids(), "Anon", "Shmem"), costs.memory):
        start = time.perf_counter()
        delivered = consume(_in_step(loaders))
        costs.time.values.append(1000 * (time.perf_counter() - start) / costs.files)
    if delivered != size:
        raise RuntimeError(f"an epoch had {delivered} bytes instead of {size}")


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
