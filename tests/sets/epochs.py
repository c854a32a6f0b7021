"""Datasets with a `set_epoch`."""

import time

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
