"""Datasets with a `set_epoch`."""

import random
import time
from pathlib import Path

from plain import Numbers


class SlowToSwitch(Numbers):
    def __init__(self, log):
        super().__init__(2000, delay=0.0005)
        self.log = log

    def set_epoch(self, epoch):
        with open(self.log, "a") as log:
            print(epoch, file=log)
        time.sleep(0.2)


class Resizing(Numbers):
    def __init__(self, step):
        super().__init__(20)
        self.step = step

    def set_epoch(self, epoch):
        self.length = 20 + epoch * self.step


class Relabelled(Numbers):
    """Logs the epoch of each sample. Its label is in a file, and is bad while that is empty."""

    def __init__(self, folder, length=21):
        super().__init__(length)
        self.folder = Path(folder)

    def set_epoch(self, epoch):
        self.epoch, self.draw = epoch, random.random()

    def __getitem__(self, index):
        label = (self.folder / f"label-{self.epoch % 2}").read_text()
        with open(self.folder / "loaded", "a") as log:
            print(self.epoch, file=log)
        extra = {"epoch": self.epoch, "draw": self.draw, "label": int(label)}
        return super().__getitem__(index) | extra
