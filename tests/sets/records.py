"""Iterable datasets that keep a state, and note each item that they make."""

import collections
import os
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class Offset:
    value: int


# How a position is written into a state, and read back.
FORMS = {
    "number": (lambda n: n, lambda state: state),
    "mixed": (
        lambda n: {(1, b"x"): collections.deque([np.arange(n, n + 2), {np.int8(1)}], 2)},
        lambda state: int(state[1, b"x"][0][0]),
    ),
    "object": (Offset, lambda state: state.value),
    "iterator": (lambda n: iter([n]), next),
}


class Records:
    def __init__(self, log, length=600, form="number", split=False, width=1):
        if split:
            import torch.utils.data  # noqa: F401
        self.log, self.length, self.form, self.split = log, length, form, split
        self.width, self.taken = width, 0

    def __iter__(self):
        info = self.split and sys.modules["torch"].utils.data.get_worker_info()
        # The lanes end at different times.
        own = (
            range(info.id, self.length >> info.id, info.num_workers) if info else range(self.length)
        )
        for index in own[self.taken :]:
            with open(self.log, "a") as log:
                print(index, file=log)
            self.taken += 1
            draws = np.array([random.random(), np.random.random()])
            yield {"index": index, "draws": draws, "data": np.full(self.width, index)}

    def state_dict(self):
        return {"taken": FORMS[self.form][0](self.taken)}

    def load_state_dict(self, state):
        self.taken = FORMS[self.form][1](state["taken"])


class Forgetful(Records):
    """Its state leaves out the order that it has drawn."""

    def __iter__(self):
        order = np.random.permutation(self.length)
        return ({"index": order[item["index"]]} for item in super().__iter__())


class Unloadable(Records):
    def load_state_dict(self, state):
        self.taken = None
        raise IndexError


class SlowToRebuild:
    """It cannot be built while the file that BLOCKED names exists."""

    def __init__(self):
        while Path(os.environ["BLOCKED"]).exists():
            time.sleep(0.01)

    def __iter__(self):
        return ({"index": index, "data": np.full(1 << 17, index)} for index in range(300))
