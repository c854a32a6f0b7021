"""torch's own loader, and its own way to read tensor files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from bench.consumer import Batch
from bench.feeds import Epochs, Opener, Side
from bench.files import Files, selected_rows
from bench.peers import RECYCLING
from bench.workloads import Workload


@contextmanager
def without_workers(workload: Workload) -> Iterator[Opener]:
    """On one of torch's threads. A second one and huge pages made no clear difference."""
    torch.set_num_threads(1)
    dataset = workload.build()
    yield lambda: DataLoader(dataset, batch_size=workload.batch_size, shuffle=workload.shuffle)


@contextmanager
def with_workers(workload: Workload) -> Iterator[Opener]:
    """Persistent workers, each 8 batches ahead. 32 gains nothing, even on the straggler.

    `RECYCLING` made no clear difference on `fashion`, `large` or `jpeg`.
    """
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


@contextmanager
def mapped_files(workload: Files) -> Iterator[Opener]:
    """Each row is copied once, from the mapped file into its batch.

    One thread with `RECYCLING` was a fifth faster than two threads without it.
    """
    torch.set_num_threads(1)
    folder, rows, size = workload.folder(), workload.options["rows"], workload.batch_size

    def read() -> Iterator[Batch]:
        pieces: list[Tensor] = []
        room = size
        for piece in selected_rows(folder, rows):
            while len(piece) >= room:
                yield [torch.cat([*pieces, piece[:room]])]
                piece, pieces, room = piece[room:], [], size
            pieces.append(piece)
            room -= len(piece)
        if room < size:
            yield [torch.cat(pieces)]

    yield partial(Epochs, read)


NO_WORKERS = Side("torch `DataLoader`, no workers", without_workers)
WORKERS = Side("torch `DataLoader`, local workers", with_workers)
MAPPED = Side(
    "`torch.load(mmap=True)`, unshuffled", mapped_files, shuffles=False, environment=RECYCLING
)
