"""`DataQueue`: a dataset's items, for consumers in several processes."""

import itertools
import os
import pickle
import queue
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch

from shardfeed._arguments import integer
from shardfeed._dataloader.dataloader import DataLoader
from shardfeed._errors import Unavailable
from shardfeed._local_socket import Link
from shardfeed._queue.store import Store

_T = TypeVar("_T")


class DataQueue(Generic[_T]):
    """Hands each item of a dataset to whichever consumer asks first. It has Qlib's signature.

    The queue lives in the process that made it, and can be handed to others of the same user on
    the same machine. An item is claimed when a consumer takes it, so a consumer that dies loses at
    most that one.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, whose items can be pickled.
        repeat: How often to go through it. -1 never ends.
        shuffle: Whether each round has a random order, seeded from torch's generator.
        producer_num_workers: Supervised worker processes. With 0, a thread loads the items.
        queue_maxsize: How many items may be made ahead. By default, one for each CPU or two
            for each worker, whichever is more.
    """

    __module__ = "shardfeed"

    def __init__(
        self,
        dataset: Any,
        repeat: int = 1,
        shuffle: bool = True,
        producer_num_workers: int = 0,
        queue_maxsize: int = 0,
    ) -> None:
        self._dataset = dataset
        self._repeat = integer("repeat", repeat, -1)
        self._shuffle = shuffle
        self._workers = integer("producer_num_workers", producer_num_workers)
        ahead = integer("queue_maxsize", queue_maxsize) or max(
            os.cpu_count() or 1, 2 * self._workers
        )
        # Of those made ahead, this many are with the workers, and the rest in the store.
        self._with_workers = min(ahead - 1, self._workers)
        self._seed = int(torch.empty((), dtype=torch.int64).random_())
        self._store: Store | None = Store(ahead - self._with_workers)
        self._address, self._owner = self._store.address, os.getpid()
        self._links = threading.local()
        weakref.finalize(self, self._store.close).atexit = False

    def activate(self) -> "DataQueue[_T]":
        """Starts making items."""
        store = self._own_store()
        if store is None or store.is_active:
            raise ValueError("a DataQueue is activated once, by the process that made it")
        generator = torch.Generator().manual_seed(self._seed)
        seed = self._seed if self._shuffle else None
        loader: Any = DataLoader(
            self._dataset,
            batch_size=None,
            sampler=_Rounds(len(self._dataset), self._repeat, seed),
            num_workers=self._workers,
            collate_fn=pickle.dumps,
            generator=generator,
        )
        loader._ahead = self._with_workers
        store.fill_from(iter(loader))
        return self

    def cleanup(self) -> None:
        """Drops what is left and ends the workers. Consumers then find the queue at its end."""
        self._call("close")

    def get(self, block: bool = True) -> _T:
        """The next item. Raises StopIteration at the end, and `queue.Empty` rather than wait."""
        kind, data = self._call("get", block) or ("end", b"")
        if kind == "end":
            raise StopIteration
        if kind == "empty":
            raise queue.Empty
        value: _T = pickle.loads(data)
        if isinstance(value, BaseException) and kind == "error":
            raise value
        return value

    def put(self, obj: _T, block: bool = True, timeout: float | None = None) -> None:
        """Adds an item. Raises `queue.Full` if there is no room in time."""
        added = self._call("put", pickle.dumps(obj), timeout if block else 0)
        if added is None:
            raise ValueError("the DataQueue has been cleaned up")
        if not added:
            raise queue.Full

    def mark_as_done(self) -> None:
        """Stops making items. Those that are in the queue can still be taken."""
        self._call("finish")

    def done(self) -> bool:
        """Whether no more items will be made."""
        return self._call("is_done") is not False

    def __enter__(self) -> "DataQueue[_T]":
        return self.activate()

    def __exit__(self, *exception: object) -> None:
        self.cleanup()

    def __iter__(self) -> Iterator[_T]:
        if self._call("can_be_read") is False:
            raise ValueError(
                "call activate() on the DataQueue, or use it in `with`, before reading it"
            )
        return self._items()

    def _items(self) -> Iterator[_T]:
        with suppress(StopIteration):
            while True:
                yield self.get()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None, "_store": None, "_links": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _links=threading.local())

    def _own_store(self) -> Store | None:
        return self._store if os.getpid() == self._owner else None

    def _call(self, method: str, *arguments: Any) -> Any:
        """Calls the store. None if it has been closed."""
        if (store := self._own_store()) is not None:
            return getattr(store, method)(*arguments)
        # Taken out meanwhile, so that after an interrupt no stale answer is left on it.
        link = vars(self._links).pop(f"in {os.getpid()}", None)
        try:
            link = link or Link.to(self._address)
            link.send(pickle.dumps((method, arguments)))
            answer = pickle.loads(link.receive())
        except (EOFError, OSError) as error:
            # A living owner answers on an open connection even after its cleanup.
            if isinstance(error, ConnectionRefusedError) and _is_alive(self._owner):
                return None
            if method == "close":
                return None
            raise Unavailable(f"the DataQueue's owner, pid {self._owner}, has gone") from error
        vars(self._links)[f"in {os.getpid()}"] = link
        return answer


def _is_alive(pid: int) -> bool:
    """A zombie has no executable."""
    return os.path.exists(f"/proc/{pid}/exe")


class _Rounds:
    """The sampler. With no seed, each round is in order."""

    def __init__(self, length: int, repeat: int, seed: int | None) -> None:
        self._length, self._repeat, self._seed = length, repeat, seed

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed or 0)
        endless = self._repeat == -1 and self._length > 0
        for _ in itertools.count() if endless else range(self._repeat):
            if self._seed is None:
                yield from range(self._length)
            else:
                yield from torch.randperm(self._length, generator=generator).tolist()
