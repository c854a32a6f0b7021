"""The dataset that the replicas serve."""

import math
import os
import random
import time

import numpy as np
from numpy.typing import NDArray

# Stands for reading and decoding, and leaves you the time to kill a replica.
SECONDS_PER_SAMPLE = float(os.getenv("SECONDS_PER_SAMPLE", "0.01"))


class Spirals:
    """Points on two spirals, with noise that is drawn anew in each epoch."""

    def __len__(self) -> int:
        return 25_600

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        time.sleep(SECONDS_PER_SAMPLE)
        label, radius = index % 2, index / len(self)
        angle = math.pi * (4 * radius + label)
        point = [random.gauss(radius * axis(angle), 0.02) for axis in (math.cos, math.sin)]
        return np.array(point, np.float32), label
