"""Datasets that are hard to start."""

import asyncio
import ctypes
import os
import threading
import time
from pathlib import Path

from plain import Numbers


def failing(how, log, mended="/absent"):
    with open(log, "a") as file:
        print(time.monotonic(), file=file)
    if Path(mended).exists():
        return Numbers()
    if how == "import":
        import no_such_module  # noqa: F401
    if how == "raise":
        raise FileNotFoundError("the index is missing")
    if how == "crash":
        ctypes.string_at(0)
    if how == "workers":
        os.register_at_fork(after_in_child=os.abort)
    return 7 if how == "number" else Numbers()


class Unbuildable(Numbers):
    def __setstate__(self, state):
        raise FileNotFoundError("the index is missing")


def slow(folder):
    while not (Path(folder) / "open").exists():
        time.sleep(0.005)
    return Numbers()


class EventLoop(Numbers):
    """Its samples come from an event loop on a thread that the constructor starts."""

    def __init__(self, log="/dev/null"):
        super().__init__(20)
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def __getitem__(self, index):
        fetching = asyncio.run_coroutine_threadsafe(asyncio.sleep(0, index), self.loop)
        return {"index": fetching.result()}


class Built(Numbers):
    """Tells which process built it."""

    def __init__(self):
        super().__init__(8)
        self.builder = os.getpid()

    def __getitem__(self, index):
        return self.builder == os.getpid()
