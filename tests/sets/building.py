"""Datasets whose building is watched or goes wrong."""

from plain import Gated, Numbers


def gated(folder: str) -> Numbers:
    """Its builder is held as a worker is in `Gated`."""
    Gated(folder, at=None).hold()
    return Numbers()


def raising(message: str) -> Numbers:
    print(message, flush=True)
    raise ValueError(message)
