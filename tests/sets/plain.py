"""Datasets that behave. They need no torch, which takes seconds to import."""

import os
import random
import time
from pathlib import Path

import numpy as np


class Numbers:
    """Each sample has its index, random draws, and `width` bytes that depend on the index."""

    def __init__(self, length=100, width=8, delay=0.0):
        self.length, self.width, self.delay = length, width, delay

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.delay:
            time.sleep(self.delay)
        return {
            "index": index,
            "draws": np.array([random.random(), np.random.random()]),
            "data": np.full(self.width, index % 251, np.uint8),
        }


class Gated(Numbers):
    """Sample `at` writes its worker's pid to `folder/held`, and waits for `folder/open`."""

    def __init__(self, folder, at, **options):
        super().__init__(**options)
        self.folder, self.at = Path(folder), at

    def __getitem__(self, index):
        if index == self.at and not (self.folder / "open").exists():
            self.hold()
        return super().__getitem__(index)

    def hold(self):
        draft = self.folder / f"held-{os.getpid()}"
        draft.write_text(str(os.getpid()))
        draft.rename(self.folder / "held")
        while not (self.folder / "open").exists():
            time.sleep(0.005)


class Together(Gated):
    """Its batches differ from what single calls would give."""

    def __getitems__(self, indices):
        shared = np.random.random()
        return [{**self[index], "shared": shared, "count": len(indices)} for index in indices]


class Epochs(Numbers):
    def set_epoch(self, epoch):
        self.epoch, self.draw = epoch, random.random()

    def __getitem__(self, index):
        return {"index": index, "epoch": self.epoch, "draw": self.draw}


class Counted(Numbers):
    """Appends each index that it loads to a file."""

    def __init__(self, log, **options):
        super().__init__(**options)
        self.log = log

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            print(index, file=log)
        return super().__getitem__(index)


def sized_by(file):
    return Numbers(int(Path(file).read_text()), delay=0.002, width=1 << 20)


ten = Numbers(10)


def doubled(sample):
    return {"index": 2 * sample["index"]}


def joined(samples):
    return {"text": "-".join(str(sample["index"]) for sample in samples), "none": None}


class Reshuffled(Numbers):
    """Each epoch's order follows from the one before."""

    def __init__(self):
        super().__init__(200)
        self.order, self.array = list(range(200)), np.arange(200)

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.order)
        np.random.default_rng(epoch).shuffle(self.array)

    def __getitem__(self, index):
        return {"index": self.array[self.order[index]]}
