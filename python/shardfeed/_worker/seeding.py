"""Makes a batch's random draws a function of its seed.

Which generator gets which seed is part of what a saved state refers to. Golden vectors pin it.
"""

import itertools
import random
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from shardfeed._after_import import AfterImport
from shardfeed._generators import INT64_MAX, Generator, find_generators, global_generators
from shardfeed._native import mix

_BUILD_SEED = 0


class Seeder:
    """Seeds the global generators from the moment it is made, and those that a dataset owns."""

    def __init__(self) -> None:
        self._torch: Any = None
        self._owned: list[tuple[int, Generator]] = []
        self._waiting_for_torch: list[Callable[[], object]] = []
        self.seed(_BUILD_SEED)
        if "torch" in sys.modules:
            self._meet_torch(sys.modules["torch"])
        else:
            # Importing it here would cost seconds, and many datasets never need it.
            sys.meta_path.insert(0, AfterImport("torch", self._meet_torch))

    def with_torch(self, action: Callable[[], object]) -> None:
        """Does it now if torch has been imported, and otherwise if and when it is."""
        if self._torch is None:
            self._waiting_for_torch.append(action)
        else:
            action()

    def adopt(self, *roots: object) -> None:
        """The dataset is built. Looks for its generators."""
        self._owned = find_generators(roots)
        # OpenMP's threads do not survive a fork, and a parallel region would wait for ever.
        self.with_torch(lambda: self._torch.set_num_threads(1))

    def seed(self, seed: int) -> None:
        self.seed_globals(seed)
        for key, generator in self._owned:
            generator.seed(mix(mix(seed, 3), key))

    def seed_globals(self, seed: int) -> None:
        self._seed = seed
        random.seed(mix(seed, 0))
        np.random.seed(mix(seed, 1) >> 32)
        if self._torch is not None:
            # `torch.manual_seed` also visits every kind of device, at a hundred times the cost.
            self._torch.default_generator.manual_seed(mix(seed, 2) & INT64_MAX)

    def states(self) -> list[list[Any]]:
        return [[generator.get_state() for generator in group] for group in self._groups()]

    def restore(self, states: list[list[Any]]) -> None:
        for group, own in zip(self._groups(), states, strict=True):
            for generator, state in zip(group, own, strict=False):
                generator.set_state(state)

    def reseed(self, salt: int) -> None:
        """Seeds each generator from its own state, so that those which were equal stay equal."""
        for generator in itertools.chain(*self._groups()):
            generator.seed(mix(zlib.crc32(repr(generator.get_state()).encode()), salt))

    def _groups(self) -> list[list[Generator]]:
        return [global_generators(), [generator for _, generator in self._owned]]

    def _meet_torch(self, torch: ModuleType) -> None:
        self._torch = torch
        torch.default_generator.manual_seed(mix(self._seed, 2) & INT64_MAX)
        for action in self._waiting_for_torch:
            action()
