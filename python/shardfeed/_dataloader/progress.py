"""How far a `DataLoader`'s epoch has got, in a form that can be saved.

A sampler's order cannot be computed from a position. So the state holds the generators as they were
when the sampler started, and a resume draws the consumed keys again, without loading them.
It is a stored format: every later release must read it.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any

from torch.utils.data import DistributedSampler

from shardfeed._dataloader import lanes
from shardfeed._errors import Error, StateMismatch
from shardfeed._generators import Generator, as_generator, global_generators
from shardfeed._recipe import has_state, is_iterable

_VERSION = 1


class Progress:
    """One pass. `saved` is a state to carry on from."""

    def __init__(
        self, loader: Any, saved: Mapping[str, Any] | None, keeps_marks: bool = True
    ) -> None:
        self._keeps_marks = keeps_marks
        self._dataset = loader.dataset
        self._scattered = not loader.in_order and loader.num_workers > 0
        self._samplers: list[Any] = [
            loader.sampler,
            loader.batch_sampler,
            getattr(loader.batch_sampler, "sampler", None),
        ]
        owned = [
            loader.generator,
            *(v for s in self._samplers for v in getattr(s, "__dict__", {}).values()),
        ]
        self._owned = [generator for value in owned if (generator := as_generator(value))]
        iterable = is_iterable(self._dataset)
        source = getattr(loader._index_sampler, "sampler", loader._index_sampler)
        self._split = next((s for s in self._samplers if isinstance(s, DistributedSampler)), None)
        # What must be the same on resuming.
        self._shape = {
            "samples": None if iterable else _length(self._dataset),
            "batch_size": _number(loader.batch_sampler, "batch_size"),
            "sampler": None if iterable else type(source).__name__,
            "sampler_seed": _number(self._split, "seed"),
            "world_size": _number(self._split, "num_replicas"),
            "num_workers": loader.num_workers if iterable else None,
        }
        self._in_process = iterable and loader.num_workers == 0

        state = saved or {}
        self.saved = saved
        self.resumes = saved is not None
        self.batches: int = state.get("batches", 0)
        self.finished: bool = state.get("finished", False)
        self.seed: int | None = state.get("seed")
        self.epoch: int = state.get("epoch", 0)
        # For an `IterDataPipe`. A state of release 0.1 lacks it.
        self.shared_seed: int | None = state.get("shared_seed")
        self._frozen: list[Any] = []
        self.dataset_state: Any = state.get("dataset")
        self._marks: dict[str, Any] = dict(state.get("marks", {}))
        self.lanes = lanes.from_saved(state.get("turn", 0), state.get("lanes", ()))

    @contextmanager
    def mark(self, name: str) -> Iterator[None]:
        """Notes the generators as they are on entry or, in a resume, sets them so for a while."""
        if not self._keeps_marks:
            yield
            return
        shared = global_generators()
        now, epoch = _states(shared), _number(self._split, "epoch")
        # Only the first epoch of persistent workers draws a seed, and a resume must not add a draw.
        undo = self.resumes and (name in self._marks or name == "seed")
        stateful = [sampler for sampler in self._samplers if has_state(sampler)]
        if name not in self._marks:
            samplers = [copy.deepcopy(sampler.state_dict()) for sampler in stateful]
            self._marks[name] = {
                "global": now,
                "own": _states(self._owned),
                "samplers": samplers,
                "epoch": epoch,
            }
        elif self.resumes:
            mark = self._marks[name]
            _restore(shared, mark["global"])
            _restore(self._owned, mark["own"])
            self._set_sampler_epoch(mark["epoch"])
            for sampler, state in zip(stateful, mark["samplers"], strict=False):
                sampler.load_state_dict(copy.deepcopy(state))
        try:
            yield
        finally:
            # The trainer restores these from its own checkpoint.
            if undo:
                _restore(shared, now)
                self._set_sampler_epoch(epoch)

    def _set_sampler_epoch(self, epoch: int | None) -> None:
        if self._split is not None and epoch is not None:
            self._split.set_epoch(epoch)

    @property
    def started(self) -> bool:
        """Whether the sampler has been drawn from."""
        return "draw" in self._marks

    @property
    def asked_for_again(self) -> bool:
        """Whether a loop that was saved from the inside has set its sampler to the same epoch."""
        if self._split is None or self.finished or not self.started:
            return False
        return bool(self._marks["draw"]["epoch"] == self._split.epoch)

    def frozen(self) -> "Progress":
        """A copy that stays where this is now. It costs less than a saved state."""
        twin = copy.copy(self)
        twin._marks, twin._frozen = dict(self._marks), [copy.deepcopy(self._dataset_state())]
        return twin

    def _dataset_state(self) -> Any:
        if self._frozen:
            return self._frozen[0]
        stateful = self._in_process and self.batches and has_state(self._dataset)
        return self._dataset.state_dict() if stateful else None

    def save(self) -> dict[str, Any]:
        if self._scattered and self.batches and not self.finished:
            raise Error("with in_order=False, there is a state only between epochs")
        state = {
            "version": _VERSION,
            "shape": self._shape,
            "batches": self.batches,
            "finished": self.finished,
            "seed": self.seed,
            "epoch": self.epoch,
            "turn": self.lanes.turn(),
            "marks": self._marks,
            "dataset": self._dataset_state(),
            "lanes": lanes.to_saved(self.lanes),
        }
        if self.shared_seed is not None:
            state["shared_seed"] = self.shared_seed
        return copy.deepcopy(state)

    def check(self, state: Mapping[str, Any]) -> dict[str, Any] | None:
        """The state to carry on from, or None if it is from before any epoch."""
        kinds = {"version": int, "shape": Mapping, "marks": Mapping}
        if not isinstance(state, Mapping) or not all(
            isinstance(state.get(name), kind) for name, kind in kinds.items()
        ):
            raise StateMismatch("this is not the state of a shardfeed.DataLoader")
        if state["version"] > _VERSION:
            raise StateMismatch(
                f"the state has format version {state['version']}, and this shardfeed reads up to "
                f"{_VERSION}; upgrade it"
            )
        for name, own in self._shape.items():
            if (saved := state["shape"].get(name)) != own:
                raise StateMismatch(
                    f"the state was saved with {name}: {saved}, but this loader has {own}; restore "
                    "that, or go on without the state"
                )
        return copy.deepcopy(dict(state)) if state["marks"] else None


def _length(dataset: Any) -> int | None:
    """A dataset whose keys come from a sampler need not know it."""
    with suppress(Exception):
        return len(dataset)
    return None


def _number(owner: object, name: str) -> int | None:
    value = getattr(owner, name, None)
    return int(value) if isinstance(value, Integral) else None


def _states(generators: list[Generator]) -> list[Any]:
    return [generator.get_state() for generator in generators]


def _restore(generators: list[Generator], states: list[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state)
