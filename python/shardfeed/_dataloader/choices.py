"""What is decided for a loader: where its samples are made, and how its workers start."""

import multiprocessing
from typing import Any

from shardfeed._objects import mentions
from shardfeed._recipe import is_iterable
from shardfeed._relay import has_threads
from shardfeed._remote_dataset import RemoteDataset


def is_served(loader: Any) -> bool:
    # A subclass may change its samples, and so is read as any dataset is.
    return type(loader.dataset) is RemoteDataset


def why_in_process(loader: Any) -> str | None:
    if loader.num_workers == 0:
        return "num_workers is 0"
    if not (is_iterable(loader.dataset) and has_threads(loader.dataset)):
        return None
    # Such a function may split the data, so the dataset was written to do without its threads.
    is_for_workers = mentions("get_worker_info", loader.worker_init_fn)
    return None if is_for_workers else "the dataset's threads run in it"


def why_lanes(loader: Any) -> str | None:
    if is_iterable(loader.dataset):
        return "the dataset is iterable"
    if loader.worker_init_fn is not None:
        return "there is a worker_init_fn"
    asks = mentions("get_worker_info", loader.dataset, loader.collate_fn)
    return "the code mentions get_worker_info" if asks else None


def spawns(loader: Any) -> bool:
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(True)
    return method not in (None, "fork")


def describe(loader: Any) -> str:
    if is_served(loader):
        return "served"
    if reason := why_in_process(loader):
        return f"in this process since {reason}"
    lanes = f"in lanes since {reason}" if (reason := why_lanes(loader)) else "no lanes"
    return (
        f"num_workers={loader.num_workers}, start={'spawn' if spawns(loader) else 'fork'}, {lanes}"
    )
