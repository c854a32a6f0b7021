"""Datasets that start processes, print, and read files."""

import multiprocessing
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

from plain import Gated, Numbers

FAMILY = str(Path(__file__).with_name("family.py"))


class Parent(Gated):
    """The gated sample first starts the processes of family.py."""

    def hold(self):
        subprocess.Popen([sys.executable, FAMILY, self.folder])
        super().hold()


class Subprocesses(Numbers):
    def __getitem__(self, index):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            total = sum(pool.map(abs, [-index, 1]))
        exited = subprocess.run(["sh", "-c", f"exit {index}"]).returncode
        with subprocess.Popen(["sleep", "60"]) as child:
            child.terminate()
        return {"index": index, "total": total, "exited": exited, "signal": child.returncode}


class Forks(Numbers):
    """Forks, and lets the child return too."""

    def __getitem__(self, index):
        if child := os.fork():
            os.waitpid(child, 0)
        return super().__getitem__(index)


class Noisy(Numbers):
    def __getitem__(self, index):
        if index == 0:
            for piece in (b"one ", b"whole ", b"line\n"):
                os.write(1, piece)
                time.sleep(0.01)
            os.write(2, b"\r 10%\r 55%\r100%\n")
            os.write(1, b"caf\xe9 \x1b[2J\n")
        if index == 1:
            for _ in range(1024):
                print("x" * (64 << 10), end="")
            print()
            for _ in range(100):
                print("flood\n" * 1000, end="")
        if index == 2:
            print("unfinished", end="")
        return super().__getitem__(index)


class Records:
    def __init__(self, path, buffering):
        self.file = open(path, "rb", buffering=buffering)  # noqa: SIM115
        (self.length,) = struct.unpack("<Q", self.file.read(8))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.file.seek(8 + 8 * index)
        os.sched_yield()
        return struct.unpack("<Q", self.file.read(8))[0]
