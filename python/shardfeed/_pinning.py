"""Copies batches to pinned memory on a thread of its own, one batch ahead of the trainer."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

_pin: Any = pin_memory


class LookAhead:
    """The work on one batch. The pass is this thread's alone until `Pinner.settle` returns."""

    def __init__(self, has_batch: Callable[[], bool | None], decode: Callable[[], Any]) -> None:
        self._has_batch, self._decode = has_batch, decode
        # These are no events, since an interrupt can come after a call but not after an assignment.
        self.may_start = False
        self.must_end = False

    def run(self) -> list[Any]:
        """The pinned batch, if there is one."""
        while not self.must_end and not vars(threading)["_SHUTTING_DOWN"]:
            if not self.may_start:
                time.sleep(0.0002)
            elif (has_batch := self._has_batch()) is not None:
                # The trainer's thread tries again, and gets the error in its turn.
                with suppress(Exception):
                    return [_pin(self._decode())] if has_batch else []
                break
        return []


class Pinner:
    def __init__(self, note_wait: Callable[[float], None] | None = None) -> None:
        self._note_wait = note_wait
        self._ahead: tuple[LookAhead, Future[list[Any]]] | None = None
        self._thread = ThreadPoolExecutor(1, "shardfeed-pin", _set_up, (_current_device(),))

    def pin(self, batch: Any) -> Any:
        return self._thread.submit(_pin, batch).result()

    def look_ahead(
        self, has_batch: Callable[[], bool | None], decode: Callable[[], Any]
    ) -> LookAhead:
        """`has_batch` waits a little, and gives None if it cannot tell yet."""
        work = LookAhead(has_batch, decode)
        self._ahead = work, self._thread.submit(work.run)
        return work

    def settle(self) -> list[Any]:
        """Waits until the thread has left the pass. Returns the next batch, if it has pinned it."""
        if self._ahead is None:
            return []
        work, future = self._ahead
        work.must_end = True
        began = time.perf_counter()
        wait([future])
        if self._note_wait is not None:
            self._note_wait(time.perf_counter() - began)
        if future.exception() is not None:
            self._ahead = None
        return future.result()

    def __del__(self) -> None:
        if self._ahead is not None:
            self._ahead[0].must_end = True


def _current_device() -> int | None:
    # Before torch 2.7 there is no such function.
    with suppress(AttributeError, RuntimeError):
        return int(torch.accelerator.current_device_index())
    cuda: Any = torch.cuda
    return int(cuda.current_device()) if cuda.is_initialized() else None


def _set_up(device: int | None) -> None:
    # A copy would otherwise start a team of threads, and take every core.
    torch.set_num_threads(1)
    if device is not None:
        getattr(getattr(torch, "accelerator", None), "set_device_index", torch.cuda.set_device)(
            device
        )
