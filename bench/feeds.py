"""The loaders that take part in races, each at its best settings."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

import shardfeed
from torch.utils.data import DataLoader

from bench.consumer import Batch
from bench.server import serving
from bench.workloads import Workload

W = TypeVar("W", bound=Workload)
# Makes a loader, each pass over which is an epoch. The time to the first batch starts here.
Opener = Callable[[], Iterable[Batch]]
# Prepares what exists before a trainer asks for data: the dataset, or a server that has it.
Feed = Callable[[W], AbstractContextManager[Opener]]


@contextmanager
def remote(workload: Workload) -> Iterator[Opener]:
    with serving(workload.build, workload.workers) as address, ExitStack() as loaders:
        yield lambda: loaders.enter_context(
            shardfeed.connect(address, batch_size=workload.batch_size, shuffle=workload.shuffle)
        )


@contextmanager
def local(workload: Workload) -> Iterator[Opener]:
    dataset = workload.build()
    yield lambda: shardfeed.DataLoader(
        dataset,
        batch_size=workload.batch_size,
        shuffle=workload.shuffle,
        num_workers=workload.workers,
        persistent_workers=True,
    )


@contextmanager
def torch_workers(workload: Workload) -> Iterator[Opener]:
    dataset = workload.build()
    yield lambda: DataLoader(
        dataset,
        batch_size=workload.batch_size,
        shuffle=workload.shuffle,
        num_workers=workload.workers,
        persistent_workers=True,
        prefetch_factor=8,
        multiprocessing_context="fork",
    )
