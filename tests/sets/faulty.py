"""Datasets with bad samples."""

import ctypes
import mmap
import os
import signal
import sys
import tempfile
import threading
import time

import numpy as np
from plain import Numbers


class FourArguments(Exception):
    def __init__(self, a, b, c, d):
        super().__init__(f"{a} {b} {c} {d}")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("not even this works")


def segv():
    ctypes.string_at(0)


def bus():
    with tempfile.TemporaryFile() as file:
        file.truncate(8192)
        mapped = mmap.mmap(file.fileno(), 8192)
        file.truncate(0)
        mapped[4096]


def abort():
    print("about to abort", file=sys.stderr)
    os.abort()


def fpe():
    ctypes.CDLL(None).div(1, 0)
    signal.raise_signal(signal.SIGFPE)  # Not every processor traps.


def overflow():
    sys.setrecursionlimit(10**8)
    nested = []
    for _ in range(10**6):
        nested = [nested]
    repr(nested)
    signal.raise_signal(signal.SIGSEGV)  # Later Pythons guard the C stack.


def sleep():
    time.sleep(3600)


def spin():
    # A PyDLL keeps the interpreter lock.
    libc, lock = ctypes.PyDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def hog():
    kept = []
    while True:
        kept.append(np.ones(16 << 20, np.uint8))


def kill_template():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(3600)


def fail(error):
    raise error


FAULTS = {
    **{f.__name__: f for f in (segv, bus, abort, fpe, overflow, sleep, spin, stop, hog)},
    "kill_template": kill_template,
    "close": lambda: os.closerange(3, 1000),
    "term": lambda: signal.raise_signal(signal.SIGTERM),
    "realtime": lambda: signal.raise_signal(signal.SIGRTMIN + 1),
    "exit3": lambda: os._exit(3),
    "exit0": lambda: os._exit(0),
    "value": lambda: fail(ValueError("bad value")),
    "four": lambda: fail(FourArguments(1, 2, 3, 4)),
    "lock": lambda: fail(RuntimeError("locked", threading.Lock())),
    "huge": lambda: fail(ValueError("start" + "語" * 1_000_000 + "\udc80end")),
    "index": lambda: fail(IndexError("no such row")),
    "stop_iteration": lambda: next(iter([])),
    "sys_exit": lambda: sys.exit(0),
    "unprintable": lambda: fail(Unprintable()),
    "object": lambda: {"data": threading.Lock()},
    "none": lambda: {"data": None},
    "shape": lambda: {"data": np.zeros(3, np.uint8)},
    "big": lambda: {"index": 2**70},
}


class Faulty(Numbers):
    """`faults` maps an index to the name of what goes wrong there."""

    def __init__(self, faults, **options):
        super().__init__(**options)
        self.faults = {int(index): FAULTS[name] for index, name in faults.items()}

    def __getitem__(self, index):
        changes = self.faults[index]() if index in self.faults else None
        return {**super().__getitem__(index), **(changes or {})}


class FaultyTogether(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Ragged(Numbers):
    def __getitem__(self, index):
        return {"tokens": np.arange(index + 1)}


def crashing_collate(samples):
    segv()


def raising_collate(samples):
    raise KeyError("label")
