"""What kind of thing a dataset is, and what a template is told to build."""

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfeed._libraries import has_inexact_state


@dataclass
class Recipe:
    """Each part is an object, or the name of one."""

    source: Any
    args: dict[str, Any] = field(default_factory=dict)
    collate: Any = None
    transform: Any = None
    filter: Any = None
    tokenizer: Any = None

    def parts(self) -> list[Any]:
        """What the batches follow from."""
        return [self.source, *self.args.values(), self.collate, self.transform]


class Child(NamedTuple):
    """Who a worker is to `multiprocessing`."""

    name: str
    identity: tuple[int, ...]
    parent: str
    start_method: str | None = None


@dataclass
class Preamble:
    """What a new interpreter needs before it unpickles a recipe."""

    authkey: bytes
    argv: list[str] | None
    inherited: Any = None
    """If it takes over from a fork of the trainer: what such a fork would have found."""


@dataclass
class TorchRecipe:
    """A `DataLoader`'s arguments."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    num_workers: int
    base_seed: int
    shared_seed: int | None
    rank: int
    world_size: int
    in_lanes: bool
    skip: bool
    persistent: bool
    children: list[Child]

    def parts(self) -> list[Any]:
        return [self.dataset, self.collate_fn, self.worker_init_fn]


def is_iterable(dataset: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    if data is not None and isinstance(dataset, data.IterableDataset):
        return True
    return hasattr(type(dataset), "__iter__") and not hasattr(type(dataset), "__getitem__")


def is_factory(source: Any) -> bool:
    return callable(source) and not (hasattr(type(source), "__getitem__") or is_iterable(source))


def has_state(dataset: Any) -> bool:
    """Whether it can be put back exactly where it was."""
    has_methods = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    return has_methods and not has_inexact_state(dataset)
