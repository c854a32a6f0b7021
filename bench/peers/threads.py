"""Loaders that use threads of the trainer's process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, default_collate

from bench.consumer import Batch
from bench.feeds import Epochs, Opener, Side
from bench.workloads import Workload


@contextmanager
def torchdata_nodes(workload: Workload, threads: int = 1, prefetch: int = 0) -> Iterator[Opener]:
    from torchdata import nodes

    torch.set_num_threads(threads)
    dataset = workload.build()

    def open_loader() -> Any:
        keys = nodes.SamplerWrapper(_keys(dataset, workload))
        batches = nodes.ParallelMapper(keys, partial(_load, dataset), workload.workers)
        if prefetch:
            batches = nodes.Prefetcher(batches, prefetch)
        return nodes.Loader(batches)

    yield open_loader


@contextmanager
def spdl_pipeline(
    workload: Workload, ahead: int = 128, continuous: bool = False
) -> Iterator[Opener]:
    from spdl.pipeline import PipelineBuilder

    dataset = workload.build()

    def build() -> Any:
        return (
            PipelineBuilder()
            .add_source(_keys(dataset, workload), continuous=continuous)
            .pipe(partial(_load, dataset), concurrency=ahead, output_order="input")
            .add_sink(ahead)
            .build(num_threads=workload.workers)
        )

    def read() -> Iterator[Batch]:
        pipeline = build()
        with pipeline.auto_stop():
            yield from pipeline

    def open_loader() -> Any:
        if not continuous:
            return Epochs(read)
        pipeline = build()
        pipelines.enter_context(pipeline.auto_stop())
        return pipeline

    with ExitStack() as pipelines:
        yield open_loader


def _keys(dataset: Any, workload: Workload) -> BatchSampler:
    order = RandomSampler(dataset) if workload.shuffle else SequentialSampler(dataset)
    return BatchSampler(order, workload.batch_size, drop_last=False)


def _load(dataset: Any, indices: list[int]) -> Batch:
    batch: Batch = default_collate([dataset[index] for index in indices])
    return batch


NODES = Side(
    "`torchdata.nodes`, threads, huge pages",
    torchdata_nodes,
    environment={"THP_MEM_ALLOC_ENABLE": "1"},
)
SPDL = Side("SPDL, 128 batches ahead", spdl_pipeline)
