"""What a side of a race is, and shardfeed's own sides."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import shardfeed
from torch import Tensor

from bench.consumer import Batch
from bench.files import Files
from bench.server import serving
from bench.workloads import Workload

# Makes a loader, each pass over which is an epoch. The time to the first batch starts here.
Opener = Callable[[], Iterable[Batch]]


@dataclass(frozen=True)
class Side:
    name: str
    # Given a workload, prepares what exists before a trainer asks for data: a dataset or a server.
    feed: Callable[[Any], AbstractContextManager[Opener]]
    # False if it reads in order even where the workload is shuffled.
    shuffles: bool = True
    # Variables that must be set before Python starts.
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Whether it needs a network with loopback only.
    confined: bool = False
    # From the first batch, or the end of the check, to the start of the timing.
    warm_seconds: float = 0.5


@dataclass(frozen=True)
class Epochs:
    """A loader that calls `read` for each pass."""

    read: Callable[[], Iterable[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.read())


def fields_of(batch: Tensor | dict[str, Tensor]) -> Batch:
    return list(batch.values()) if isinstance(batch, dict) else [batch]


@contextmanager
def remote(workload: Workload) -> Iterator[Opener]:
    with serving(workload.build, workload.workers) as server, ExitStack() as loaders:
        yield lambda: loaders.enter_context(
            shardfeed.connect(
                server.address, batch_size=workload.batch_size, shuffle=workload.shuffle
            )
        )


@contextmanager
def sampled(workload: Workload) -> Iterator[Opener]:
    with serving(workload.build, workload.workers) as server:
        yield lambda: shardfeed.DataLoader(
            shardfeed.RemoteDataset(server.address), workload.batch_size, workload.shuffle
        )


@contextmanager
def local(workload: Workload) -> Iterator[Opener]:
    dataset, loader_class = workload.build(), shardfeed.DataLoader
    yield lambda: loader_class(
        dataset,
        batch_size=workload.batch_size,
        shuffle=workload.shuffle,
        num_workers=workload.workers,
        persistent_workers=True,
    )


@contextmanager
def loaded(workload: Workload) -> Iterator[Opener]:
    dataset = workload.build()
    options: dict[str, Any] = {"batch_size": workload.batch_size, "shuffle": workload.shuffle}
    with ExitStack() as loaders:
        yield lambda: loaders.enter_context(
            shardfeed.load(dataset, workers=workload.workers, prefetch_next_epoch=True, **options)
        )


@contextmanager
def native(workload: Files) -> Iterator[Opener]:
    folder = workload.folder()

    def open_loader() -> Epochs:
        loader = shardfeed.load(
            str(folder),
            batch_size=workload.batch_size,
            shuffle=workload.shuffle,
            workers=workload.workers,
            **workload.options,
        )
        loaders.enter_context(loader)
        return Epochs(lambda: map(fields_of, loader))

    with ExitStack() as loaders:
        yield open_loader


LOCAL = Side("shardfeed, local", local)
LOADED = Side("shardfeed, with `load`", loaded)
REMOTE = Side("shardfeed, remote", remote)
NATIVE = Side("shardfeed, local", native)
SAMPLED = Side("shardfeed, remote with a sampler", sampled)
