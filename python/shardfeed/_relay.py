"""For an iterable dataset whose threads are running in this process.

No fork or pickle could take them along, so it is iterated here, and a worker fetches its items.
"""

import pickle
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from shardfeed._local_socket import Link, Listener


def has_threads(dataset: Any) -> bool:
    """Whether a running thread belongs to the dataset, or works on it or on one of its parts."""
    parts = [
        part for part in getattr(dataset, "__dict__", {}).values() if hasattr(part, "__dict__")
    ]
    if any(isinstance(part, ThreadPoolExecutor) and part._threads for part in parts):
        return True
    own = {id(part) for part in (dataset, *parts)}
    return any(id(thing) in own for thread in threading.enumerate() for thing in _held_by(thread))


def _held_by(thread: threading.Thread) -> Iterator[Any]:
    target = getattr(thread, "_target", None)
    yield from (thread, getattr(target, "__self__", None), *getattr(thread, "_args", ()))
    for cell in getattr(target, "__closure__", None) or ():
        with suppress(ValueError):
            yield cell.cell_contents


class Relay:
    """The dataset as the worker sees it."""

    def __init__(self, dataset: Any) -> None:
        self._listener = Listener(lambda link: _iterate(dataset, link))
        self._epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        link = Link.to(self._listener.address)
        while True:
            link.send(pickle.dumps(self._epoch))
            kind, value = pickle.loads(link.receive())
            if kind == "end":
                return
            if kind == "error":
                raise RuntimeError(f"the dataset, iterated in the trainer, raised:\n{value}")
            yield value


def _iterate(dataset: Any, link: Link) -> None:
    epoch = pickle.loads(link.receive())
    for answer in _answers(dataset, epoch):
        link.send(answer)
        link.receive()


def _answers(dataset: Any, epoch: int) -> Iterator[bytes]:
    try:
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        for item in dataset:
            yield pickle.dumps(("item", item))
    except Exception:
        yield pickle.dumps(("error", traceback.format_exc()))
    yield pickle.dumps(("end", None))
