"""A dataset of any length. It is kept apart from torch, whose import would hide what is timed."""


class Counting:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return index
