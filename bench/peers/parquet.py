"""Readers of Parquet files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.dataset as ds
import torch
from pyarrow.fs import LocalFileSystem

from bench.child import require_confinement
from bench.consumer import Batch, consume
from bench.feeds import Epochs, Opener, Side
from bench.files import Files, token_rows

SHUFFLE_BUFFER = 8192


@contextmanager
def pyarrow_dataset(workload: Files) -> Iterator[Opener]:
    """From mapped files, on every CPU. Batches are views of decoded row groups.

    Plain reads with `pre_buffer` were as fast but later to start, and less read-ahead was slower.
    """
    folder, mapped = workload.folder(), LocalFileSystem(use_mmap=True)
    unbuffered = ds.ParquetFragmentScanOptions(pre_buffer=False)

    def read(dataset: Any) -> Iterator[Batch]:
        for group in dataset.to_batches(fragment_scan_options=unbuffered):
            for rows in torch.split(token_rows(group["tokens"]), workload.batch_size):
                yield [rows]

    yield lambda: Epochs(partial(read, ds.dataset(folder, filesystem=mapped)))


@contextmanager
def ray_data(workload: Files) -> Iterator[Opener]:
    """Batches stay Arrow tables, and there is one block for each CPU.

    That was the best of 2, 16, 128 and Ray's own choice, by a little. Prefetching 0, 1 or 8
    batches made no clear difference.
    """
    folder = str(workload.folder())

    def read(dataset: Any) -> Iterator[Batch]:
        for table in dataset.iter_batches(
            batch_size=workload.batch_size,
            batch_format="pyarrow",
            local_shuffle_buffer_size=SHUFFLE_BUFFER,
            prefetch_batches=8,
        ):
            column = table["tokens"]
            # `combine_chunks` would copy even a single one.
            yield [
                token_rows(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
            ]

    current: Iterator[Batch] = iter(())

    def begin(dataset: Any) -> Iterator[Batch]:
        nonlocal current
        current = read(dataset)
        return current

    with _ray_started(workload.workers) as ray:
        dataset = partial(ray.data.read_parquet, folder, override_num_blocks=workload.workers)
        yield lambda: Epochs(partial(begin, dataset()))
        # The threads of an unfinished pass would call into Ray after its shutdown, and crash.
        consume(current)


@contextmanager
def _ray_started(cpus: int) -> Iterator[Any]:
    require_confinement()
    # Without this file Ray asks three metadata services which cloud it is in, even with usage
    # statistics off. A confined child's home is a temporary folder.
    home = Path(os.environ["HOME"])
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    import ray.data

    # With no accelerators, it asks nobody for their kind.
    ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        _temp_dir=str(home),
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    try:
        yield ray
    finally:
        ray.shutdown()


# `RECYCLING` does not make it faster.
PYARROW = Side("`pyarrow.dataset`, unshuffled", pyarrow_dataset, shuffles=False)
RAY = Side(
    f"Ray Data, shuffle buffer of {SHUFFLE_BUFFER:,}",
    ray_data,
    environment={
        "RAY_USAGE_STATS_ENABLED": "0",
        # On Linux too, this makes it take the loopback address and seek no route outwards.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # A stray call must not start another Ray, with the default settings.
        "RAY_ENABLE_AUTO_CONNECT": "0",
    },
    confined=True,
    # Its second epoch is still slower than the later ones.
    warm_seconds=3,
)
