"""Serve PyTorch datasets to trainers, with the same batches whatever crashes."""

from shardfeed._errors import (
    DatasetError,
    Error,
    SampleError,
    StateMismatch,
    Unauthenticated,
    Unavailable,
    WorkerDied,
)
from shardfeed._loader import Loader, connect
from shardfeed._native import VERSION as _VERSION
from shardfeed._run import run

__version__ = _VERSION

__all__ = [
    "DatasetError",
    "Error",
    "Loader",
    "SampleError",
    "StateMismatch",
    "Unauthenticated",
    "Unavailable",
    "WorkerDied",
    "connect",
    "run",
]
