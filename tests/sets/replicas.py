"""Datasets for the tests of a running service."""

import os
import signal
import sys
import time
from pathlib import Path

from faulty import Faulty
from plain import Gated, Numbers


class Replica(Numbers):
    """Replicas must have equal arguments, so what sets one apart is in its environment.

    Each sample takes `DELAY` seconds. With a folder as `GATE`, a worker's twentieth sample is held
    as in `Gated`.
    """

    def __init__(self, length=200):
        super().__init__(length, delay=float(os.getenv("DELAY", "0")))
        self.gate, self.loaded = os.getenv("GATE") and Gated(os.environ["GATE"], at=None), 0

    def __getitem__(self, index):
        self.loaded += 1
        if self.gate and self.loaded == 20:
            self.gate.hold()
        return super().__getitem__(index)


class SlowToFail(Faulty):
    """Its first bad sample takes so long that other replicas meet later ones before it."""

    def __getitem__(self, index):
        if index == min(self.faults):
            time.sleep(0.3)
        return super().__getitem__(index)


class Stubborn(Gated):
    """A worker's child waits at the gate and disregards SIGTERM, which keeps the server up."""

    def hold(self):
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            super().hold()
            os._exit(0)
        os.wait()


class Talking(Faulty):
    def __getitem__(self, index):
        if index == 0:
            print('a "quoted" \\ é\nsecond line', flush=True)
            os.write(sys.stderr.fileno(), b"not \xff UTF-8\n")
        return super().__getitem__(index)


def broken():
    raise FileNotFoundError("the index is missing")


class Logged(Numbers):
    """Waits for `folder/open`, and appends each index that it loads to `folder/loaded`."""

    def __init__(self, folder, bad=None, **options):
        super().__init__(**options)
        self.folder, self.bad = Path(folder), bad

    def __getitem__(self, index):
        while not (self.folder / "open").exists():
            time.sleep(0.005)
        if index == self.bad:
            raise ValueError("a bad sample")
        with open(self.folder / "loaded", "a") as log:
            log.write(f"{index}\n")
        return super().__getitem__(index)


class Straggling(Numbers):
    """Sample `at` takes `seconds`."""

    def __init__(self, at, seconds, **options):
        super().__init__(**options)
        self.at, self.seconds = at, seconds

    def __getitem__(self, index):
        time.sleep(self.seconds if index == self.at else 0)
        return super().__getitem__(index)
