"""Loaders that use threads of the trainer's process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, default_collate

from bench.consumer import Batch
from bench.feeds import Epochs, Opener, Side
from bench.peers import RECYCLING
from bench.workloads import Workload

AHEAD = 128


@contextmanager
def torchdata_nodes(workload: Workload) -> Iterator[Opener]:
    """Each thread loads and collates whole batches, into huge pages.

    `RECYCLING` adds about a quarter. A `Prefetcher` adds nothing, and a second thread for torch's
    own copies little or nothing.
    """
    from torchdata import nodes

    torch.set_num_threads(1)
    dataset = workload.build()

    def open_loader() -> Any:
        keys = nodes.SamplerWrapper(_keys(dataset, workload))
        return nodes.Loader(nodes.ParallelMapper(keys, partial(_load, dataset), workload.workers))

    yield open_loader


@contextmanager
def spdl_epochs(workload: Workload) -> Iterator[Opener]:
    """A pipeline for each epoch, so that an epoch starts when it is asked for, as ours does."""
    dataset = workload.build()

    def read() -> Iterator[Batch]:
        with (pipeline := _pipeline(dataset, workload, continuous=False)).auto_stop():
            yield from pipeline

    yield lambda: Epochs(read)


@contextmanager
def spdl_continuous(workload: Workload) -> Iterator[Opener]:
    """The threads go on into the next epoch while the last batches of one are finished."""
    dataset = workload.build()

    def open_loader() -> Any:
        pipeline = _pipeline(dataset, workload, continuous=True)
        pipelines.enter_context(pipeline.auto_stop())
        return pipeline

    with ExitStack() as pipelines:
        yield open_loader


def _pipeline(dataset: Any, workload: Workload, continuous: bool) -> Any:
    """Each thread loads whole batches, and up to `AHEAD` are begun beyond the one that is due."""
    from spdl.pipeline import PipelineBuilder

    return (
        PipelineBuilder()
        .add_source(_keys(dataset, workload), continuous=continuous)
        .pipe(partial(_load, dataset), concurrency=AHEAD, output_order="input")
        .add_sink(AHEAD)
        .build(num_threads=workload.workers)
    )


def _keys(dataset: Any, workload: Workload) -> BatchSampler:
    order = RandomSampler(dataset) if workload.shuffle else SequentialSampler(dataset)
    return BatchSampler(order, workload.batch_size, drop_last=False)


def _load(dataset: Any, indices: list[int]) -> Batch:
    batch: Batch = default_collate([dataset[index] for index in indices])
    return batch


NODES = Side(
    "`torchdata.nodes`, threads, huge pages",
    torchdata_nodes,
    environment={"THP_MEM_ALLOC_ENABLE": "1", **RECYCLING},
)
SPDL = Side(f"SPDL, threads, {AHEAD} batches ahead", spdl_epochs)
SPDL_CONTINUOUS = Side("SPDL, working into the next epoch", spdl_continuous)
