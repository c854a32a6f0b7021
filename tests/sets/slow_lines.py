"""Datasets with one slow line each. A comment names the line."""

import ctypes
import gc
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
from plain import Numbers

ENDLESS = 10**9
libc = ctypes.CDLL(None)
MATRIX = np.ones((150, 150), np.int64)


def line(name):
    """As a profile gives the place of the line with this comment."""
    lines = Path(__file__).read_text().splitlines()
    [number] = [number for number, text in enumerate(lines, 1) if text.endswith(f"# {name}")]
    return f"{__file__}:{number}"


def quick():
    return 1


# Each takes 1 to 4 ms, and has quick lines around it that must not be blamed.
def work(kind):
    quick()
    if kind == "loop":
        sum(number * number for number in range(20_000))  # loop
    if kind == "sleep":
        time.sleep(0.002)  # sleep
    if kind == "call that keeps the lock":
        sum(range(100_000))  # call that keeps the lock
    if kind == "call that frees the lock":
        libc.usleep(2000)  # call that frees the lock
    if kind == "operator":
        _ = MATRIX @ MATRIX  # operator
    if kind == "library":
        threading.Event().wait(0.002)  # library
    return quick()


class Planted:
    def __init__(self, kind):
        self.kind = kind

    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        work(self.kind)
        return index


class Lanes:
    def __iter__(self):
        while True:
            yield work("sleep")


class Uneven(Planted):
    """A long call that keeps the interpreter lock, and then a sleep of the same length."""

    def __getitem__(self, index):
        began = time.monotonic()
        ctypes.PyDLL(None).usleep(50_000)  # first half
        time.sleep(time.monotonic() - began)  # second half
        return index


class Marked(Planted):
    """Its slow function has markup and a terminal's escape in its names."""

    def __getitem__(self, index):
        code = work.__code__.replace(co_name="<script>a;b</script>", co_filename='/&"\x1b[2J\n.py')
        type(work)(code, globals())("sleep")
        return index


class Sensitive(Numbers):
    """Its samples show a sleep that a signal has cut short, and a finalizer on another thread."""

    strays = 0

    def __getitem__(self, index):
        gc.set_threshold(1)
        cycle = Cycle()
        cycle.own = cycle
        del cycle
        result = libc.usleep(2000)  # sensitive
        return {**super().__getitem__(index), "result": result, "strays": Sensitive.strays}


class Cycle:
    def __del__(self):
        Sensitive.strays += threading.get_native_id() != os.getpid()


class Intervals(Planted):
    def __getitem__(self, index):
        return sys.getswitchinterval()


class Ending(Numbers):
    """Once `folder/end` exists, one worker crashes or deadlocks."""

    def __init__(self, folder, how):
        super().__init__(ENDLESS, delay=0.002)
        self.marker, self.how = Path(folder) / "end", how

    def __getitem__(self, index):
        if self.marker.exists():
            self.marker.unlink()
            if self.how == "crash":
                ctypes.string_at(0)  # crash
            lock = threading.Lock()
            lock.acquire()
            lock.acquire()  # deadlock
        return super().__getitem__(index)
