"""What the replicas serve. It is slower than the trainers, so none has batches in store."""

import random
import time

import numpy as np


class Noisy:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.02)
        return np.array([index, random.random()])
