"""What the datasets that shardfeed provides have in common."""

import operator
import sys
from typing import SupportsIndex


def within(index: SupportsIndex, length: int) -> int:
    """As in a list, one below 0 counts from the end."""
    if not -length <= (number := operator.index(index)) < length:
        raise IndexError(f"index {number} is out of range for {length} samples")
    return number % length


def callers_seed() -> int:
    """A draw from torch's generator, or else NumPy's."""
    import numpy as np

    torch, most = sys.modules.get("torch"), 1 << 62
    return int(torch.randint(most, (), device="cpu") if torch else np.random.randint(most))
