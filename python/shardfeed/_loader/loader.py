"""The loader that `connect` and `load` return."""

import copy
import json
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardfeed import _native
from shardfeed._arguments import integer
from shardfeed._errors import Error, SampleError, StateMismatch, WorkerDied
from shardfeed._loader import job
from shardfeed._loader.iterator import Pass
from shardfeed._loader.reading import Reading
from shardfeed._loader.service import Service
from shardfeed._meter import Meter


@dataclass(frozen=True)
class Worker:
    """A worker process, as its own host or container sees it."""

    index: int
    pid: int
    host: str


@dataclass(frozen=True)
class Location:
    """Where a sample is. `index` is its part's own, and `row` its file's."""

    part: str | None
    index: int
    file: str | None
    row: int | None


class Loader:
    """The batches of one rank, epoch after epoch. `connect` and `load` make one.

    Each full pass moves on to the next epoch. A pass starts at step 0, unless a state was just
    loaded or a step just set. A loader can be pickled, and used after a fork.
    """

    __module__ = "shardfeed"

    batch_sampler = None

    def __init__(
        self, native: _native.Loader, reading: Reading, service: Service | None, /
    ) -> None:
        self._native = native
        self._reading = reading
        self._service = service
        self.batch_size = reading.options["batch_size"]
        self._meter = Meter()
        self._has_started = False
        # While the caller holds a batch that it has not trained on: the state before that.
        self._trained_state: dict[str, Any] | None = None

    def __iter__(self) -> Pass:
        return Pass(self)

    def __len__(self) -> int:
        """The steps that this rank takes in a whole epoch."""
        steps = self._native.steps(*self._reading.ranks.resolve())
        if steps is None:
            raise TypeError("the steps of an iterable dataset or a queue are not known in advance")
        return steps

    def __bool__(self) -> bool:
        return True

    @property
    def samples(self) -> int | None:
        """The samples in an epoch. For an iterable dataset, what it claims, if anything."""
        return self._native.samples()

    @property
    def sampler(self) -> "_Sampler":
        """For frameworks that call `sampler.set_epoch`."""
        return _Sampler(self)

    @property
    def workers(self) -> list[Worker]:
        """The dataset's worker processes, each with `index`, `pid` and `host`."""
        return [Worker(*worker) for worker in self._native.workers()]

    @property
    def failures(self) -> list[WorkerDied]:
        """The deaths in the dataset's pool that this loader has survived, oldest first."""
        return self._native.failures()

    @property
    def skipped(self) -> list[SampleError | WorkerDied]:
        """The error of each sample or bad file that was left out, listed once."""
        return self._native.skipped()

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Chooses the next pass's epoch and, if given, how many of its steps to skip.

        If a state of that epoch was just loaded, its position is kept.
        """
        steps = None if step is None else integer("step", step)
        self._native.set_epoch(integer("epoch", epoch), steps)

    def locate(self, step: int, epoch: int | None = None) -> list[Location]:
        """This rank's samples at that step, without loading them. By default, of this epoch."""
        place = integer("step", step), None if epoch is None else integer("epoch", epoch)
        return [Location(*it) for it in self._native.locate(*place, *self._reading.ranks.resolve())]

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over: small, JSON-safe, equal on all ranks."""
        if self._trained_state is not None:
            return copy.deepcopy(self._trained_state)
        state: dict[str, Any] = json.loads(self._native.state(*self._reading.ranks.resolve()))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next pass carry on from a saved state. Ranks and batch size may have changed."""
        try:
            text = json.dumps(dict(state))
        except (TypeError, ValueError) as error:
            raise StateMismatch(f"this is not a shardfeed loader's state: {error}") from None
        self._native.load_state(text)
        self._trained_state = None

    def stats(self) -> dict[str, Any]:
        """Of the latest pass: `waiting_share`, `samples_per_second` and the `slowest` samples.

        For a dataset of parts, `passes` tells how many times over each has been read in this run.
        """
        passes = self._native.passes(*self._reading.ranks.resolve())
        return self._meter.stats() | ({"passes": passes} if passes else {})

    def close(self) -> None:
        """Lets go of the server, or ends its own workers. Batches stay valid.

        The last batch of a queue counts as finished, unless an exception is under way or has ended
        the loop, or Python is exiting.
        """
        self._native.close(sys.exc_info()[0] is None and threading.main_thread().is_alive())

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._native.close(not any(exception))

    def _update_job(self) -> None:
        """Before each pass, since Lightning makes a process rank 0 only after it has connected."""
        if self._reading.names_its_job:
            self._native.set_job(job.name(None))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_native": self._native.pack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        service = state["_service"] and state["_service"].native
        vars(self).update(state, _native=_native.Loader.unpack(state["_native"], service))

    def __repr__(self) -> str:
        options, lanes = self._reading.options, self._native.lanes()
        facts = [
            f"{self.samples} samples" if lanes is None else f"iterable, lanes={lanes}",
            *(f"{name}={options[name]}" for name in ("batch_size", "shuffle", "seed")),
        ]
        with suppress(Error, ValueError):
            facts.append("rank {} of {}".format(*self._reading.ranks.resolve()))
            facts.append(f"epoch {self.state_dict()['epoch']}")
        if self._service is None:
            facts.append("served")
        elif pool := self._service.native.pool():
            facts += [f"workers={pool[0]}", f"start={'spawn' if pool[1] else 'fork'}"]
        return f"<shardfeed.Loader of {self._native.dataset()!r}: {', '.join(facts)}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            text = f"'Loader' object has no attribute {name!r}"
            if name == "dataset":
                # Accelerate's skip_first_batches asks for it.
                text += "; to skip steps, call set_epoch(epoch, step) or load_state_dict"
            raise AttributeError(text, name=name, obj=self)


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
