"""The items of a `DataQueue`, in its owner's memory.

Consumers share no lock with the owner or with each other, so killing one hurts nobody.
"""

import collections
import os
import pickle
import select
import threading
from typing import Any

from shardfeed._local_socket import Link, Listener


class Store:
    """Other processes call its methods by name, through its listener."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: collections.deque[bytes] = collections.deque()
        self._changed = threading.Condition()
        self._done = self._closed = False
        self._error: bytes | None = None
        self._source: Any = None
        self._owner = os.getpid()
        self._listener = Listener(self._serve)
        self.address = self._listener.address
        self.is_active = False

    def fill_from(self, source: Any) -> None:
        """`source` is a DataLoader's iterator over pickles."""
        self._source, self.is_active = source, True
        threading.Thread(target=self._fill, args=[source], daemon=True).start()

    def _fill(self, source: Any) -> None:
        try:
            while self._wait_for_room():
                item = next(source)
                with self._changed:
                    if not self._done:
                        self._items.append(item)
                        self._changed.notify_all()
        except StopIteration:
            pass
        except BaseException as error:
            self._error = None if self._done else _pickled(error)
        self.finish()

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._done or len(self._items) < self._capacity)
            return not self._done

    def get(self, block: bool, consumer: Link | None = None) -> tuple[str, bytes | None]:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._done or not block)
            # One that has gone while it waited must not take an item with it.
            if self._items and not (consumer and _has_gone(consumer)):
                self._changed.notify_all()
                return "item", self._items.popleft()
            if self._error is not None:
                return "error", self._error
            return "end" if self._done else "empty", None

    def put(self, item: bytes, timeout: float | None) -> bool | None:
        with self._changed:
            fits = self._changed.wait_for(
                lambda: self._closed or len(self._items) < self._capacity, timeout
            )
            if self._closed:
                return None
            if fits:
                self._items.append(item)
                self._changed.notify_all()
            return fits

    def is_done(self) -> bool:
        return self._done

    def can_be_read(self) -> bool:
        return self.is_active or self._done

    def finish(self, wait: bool = False) -> None:
        with self._changed:
            source, self._source, self._done = self._source, None, True
            self._changed.notify_all()
        if hasattr(source, "_shutdown_workers"):
            source._shutdown_workers(wait)

    def close(self) -> None:
        if os.getpid() == self._owner:
            with self._changed:
                self._closed = self._done = True
                self._items.clear()
            self._listener.close()
            self.finish(wait=True)

    def _serve(self, link: Link) -> None:
        while True:
            method, arguments = pickle.loads(link.receive())
            answer = getattr(self, method)(*arguments, *([link] if method == "get" else []))
            link.send(pickle.dumps(answer))


def _has_gone(consumer: Link) -> bool:
    """A consumer that is waiting sends nothing, so anything to read is its end."""
    poller = select.poll()
    poller.register(consumer.socket, select.POLLIN)
    return bool(poller.poll(0))


def _pickled(error: BaseException) -> bytes:
    try:
        pickle.loads(data := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return data
