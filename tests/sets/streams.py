"""Iterable datasets."""

import fcntl
import itertools
import os
import queue
import random
import sys
import threading

import numpy as np
from plain import Gated


class Stream:
    """Gives every item in every lane. Item `at` is held as in `Gated`, if there is a folder."""

    def __init__(self, length=23, folder=None, at=-1, log=None, width=1):
        self.length, self.at, self.log, self.width = length, at, log, width
        self.gate = folder and Gated(folder, at)

    def numbers(self):
        return itertools.count() if self.length is None else range(self.length)

    def item(self, index):
        if index == self.at and not (self.gate.folder / "open").exists():
            self.gate.hold()
        if self.log:
            with open(self.log, "a") as log:
                print(index, file=log)
        return {"index": index, "draw": random.random(), "data": np.full(self.width, index)}

    def __iter__(self):
        return map(self.item, self.numbers())


class Stateful(Stream):
    position = 0

    def __iter__(self):
        while self.position < self.length:
            item = self.item(self.position)
            self.position += 1
            yield item

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Changing(Stream):
    def item(self, index):
        return {**super().item(index), "noise": os.urandom(8)}


class Raising(Stream):
    def item(self, index):
        if index == 9:
            raise ValueError("a bad record")
        if index == 14:
            os.abort()
        return super().item(index)


class Crashing(Raising):
    def numbers(self):
        return range(10, 20)


class Splitting(Stream):
    def numbers(self):
        info = sys.modules["torch"].utils.data.get_worker_info()
        return range(info.id, self.length, info.num_workers)


def splitting(**options):
    import torch.utils.data  # noqa: F401

    return Splitting(**options)


class Prefetching:
    """Starts a thread in its constructor, yields ready batches, and is wrong about its length."""

    def __init__(self):
        self.wishes, self.batches = queue.Queue(), queue.Queue()
        threading.Thread(target=self.work, daemon=True).start()

    def work(self):
        while True:
            self.batches.put(np.full((4, 2), self.wishes.get()))

    def __len__(self):
        return 3

    def __iter__(self):
        for number in range(7):
            self.wishes.put(number)
            yield self.batches.get()


class Exclusive(Stream):
    """Only one process can have it at a time."""

    def __init__(self, lock):
        super().__init__(length=None)
        self.lock = open(lock, "w")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
