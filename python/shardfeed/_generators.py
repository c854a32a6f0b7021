"""Finds the random generators that a dataset owns, without running any of its code."""

import functools
import random
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from shardfeed._native import mix
from shardfeed._objects import walk

# `torch.initial_seed()` must fit in a tensor. The draws on a CPU depend only on the low 32 bits.
INT64_MAX = 2**63 - 1


class Generator(NamedTuple):
    """A generator of any library. Its state is made of what `torch.load` trusts."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def find_generators(roots: Iterable[object]) -> list[tuple[int, Generator]]:
    """Each generator within reach, with a key for its seed.

    The key comes from where the generator was found. Generators in equal states share one, since
    they may be meant to move together, as for an image and its mask.
    """
    keys: dict[str, int] = {}
    found = []
    # The global generators are seeded anyway, and bound methods lead to them.
    for path, value in walk(list(roots), _globals()):
        if generator := as_generator(value):
            key = keys.setdefault(repr(generator.get_state()), zlib.crc32(ascii(path).encode()))
            found.append((key, generator))
    return found


def _globals() -> list[Any]:
    torch = sys.modules.get("torch")
    return [
        vars(random)["_inst"],
        vars(np.random.mtrand)["_rand"],
        torch and torch.default_generator,
    ]


def global_generators() -> list[Generator]:
    return [generator for value in _globals() if (generator := as_generator(value))]


def seed_globals(seed: int) -> list[tuple[Generator, Any]]:
    """Returns what `restore_globals` needs to undo it."""
    states = [(generator, generator.get_state()) for generator in global_generators()]
    for number, (generator, _) in enumerate(states):
        generator.seed(mix(seed, number))
    return states


def restore_globals(states: list[tuple[Generator, Any]]) -> None:
    for generator, state in states:
        generator.set_state(state)


def as_generator(value: Any) -> Generator | None:
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Generator(value.seed, value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState) and type(value._bit_generator) is np.random.MT19937:
        return Generator(
            lambda seed: value.seed(seed >> 32),
            lambda: _plain(value.get_state(legacy=False)),
            value.set_state,
        )
    if issubclass(kind, np.random.RandomState):
        return as_generator(value._bit_generator)
    if issubclass(kind, np.random.Generator):
        return as_generator(value.bit_generator)
    if issubclass(kind, np.random.BitGenerator):
        put = functools.partial(setattr, value, "state")
        return Generator(lambda seed: put(kind(seed).state), lambda: _plain(value.state), put)
    if torch is not None and issubclass(kind, torch.Generator):
        return Generator(
            lambda seed: value.manual_seed(
                seed & INT64_MAX if value.device.type == "cpu" else seed
            ),
            lambda: value.get_state().numpy().tobytes().hex(),
            lambda state: value.set_state(
                torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
            ),
        )
    return None


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
