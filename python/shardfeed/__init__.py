"""Serve PyTorch datasets to trainers, with the same batches whatever crashes."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from shardfeed._errors import (
    DatasetError,
    Error,
    SampleError,
    StateMismatch,
    Unauthenticated,
    Unavailable,
    WorkerDied,
)
from shardfeed._files import Files
from shardfeed._loader.connect import connect
from shardfeed._loader.load import load
from shardfeed._loader.loader import Loader
from shardfeed._native import VERSION as _VERSION
from shardfeed._patch import patch
from shardfeed._remote_dataset import RemoteDataset
from shardfeed._run import run
from shardfeed._types import register_type

if _TYPE_CHECKING:
    from shardfeed._dataloader.dataloader import DataLoader as DataLoader
    from shardfeed._queue.queue import DataQueue as DataQueue

__version__ = _VERSION

# These need torch, so they are imported when they are first used, and `import *` leaves them out.
_WITH_TORCH = {"DataLoader": "_dataloader.dataloader", "DataQueue": "_queue.queue"}


def __getattr__(name: str) -> object:
    if name not in _WITH_TORCH:
        raise AttributeError(f"module 'shardfeed' has no attribute {name!r}")
    return getattr(_import_module(f"shardfeed.{_WITH_TORCH[name]}"), name)


__all__ = [
    "DatasetError",
    "Error",
    "Files",
    "Loader",
    "RemoteDataset",
    "SampleError",
    "StateMismatch",
    "Unauthenticated",
    "Unavailable",
    "WorkerDied",
    "connect",
    "load",
    "patch",
    "register_type",
    "run",
]
