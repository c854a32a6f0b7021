"""Datasets whose workers grow."""

import numpy as np
from plain import Numbers

LEAKED = []


class Leaky(Numbers):
    def __getitem__(self, index):
        LEAKED.append(np.ones(256 << 10, np.uint8))
        return super().__getitem__(index)


class ManyObjects(Numbers):
    """Reading an object writes its reference count, and so copies its page."""

    def __init__(self, **options):
        super().__init__(**options)
        self.names = [f"name {number}" for number in range(2_000_000)]

    def __getitem__(self, index):
        share = len(self.names) // self.length
        assert all(self.names[index * share : (index + 1) * share])
        return super().__getitem__(index)


class SharedArray(Numbers):
    def __init__(self, **options):
        super().__init__(**options)
        self.array = np.ones((self.length, 2 << 20), np.uint8)

    def __getitem__(self, index):
        return self.array[index]
