"""Epochs of three steps on two ranks. A sample's index also tells its epoch."""

import numpy as np

LENGTH, BATCH_SIZE = 24, 4


class Samples:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def sample(self, position):
        index = 100 * self.epoch + position
        return {"index": index, "draws": np.array([index / 200, 1])}


class Indexed(Samples):
    def __len__(self):
        return LENGTH

    def __getitem__(self, position):
        return self.sample(position)


class Stream(Samples):
    def __iter__(self):
        return map(self.sample, range(LENGTH))
