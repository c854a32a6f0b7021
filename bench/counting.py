"""Datasets of any length. They are kept apart from torch, whose import would hide what is timed."""

import time


class Counting:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return index


class Sleeping(Counting):
    def __init__(self, length: int, seconds: float) -> None:
        super().__init__(length)
        self.seconds = seconds

    def __getitem__(self, index: int) -> int:
        time.sleep(self.seconds)
        return index


class Padded:
    """Each sample is its index and `size` bytes."""

    def __init__(self, length: int, size: int) -> None:
        self.length, self.padding = length, bytes(size)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[int, bytes]:
        return index, self.padding


class SleepingPadded(Padded):
    def __init__(self, length: int, size: int, seconds: float) -> None:
        super().__init__(length, size)
        self.seconds = seconds

    def __getitem__(self, index: int) -> tuple[int, bytes]:
        time.sleep(self.seconds)
        return super().__getitem__(index)


class Spinning:
    """Each sample is its index, and takes this much CPU time."""

    def __init__(self, length: int, seconds: float) -> None:
        self.length, self.seconds = length, seconds

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            pass
        return index
