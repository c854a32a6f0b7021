"""The loader that `connect` and `load` return."""

import json
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardfeed import _native
from shardfeed._arguments import integer
from shardfeed._errors import SampleError, StateMismatch, WorkerDied
from shardfeed._loader.reading import Reading
from shardfeed._loader.service import Service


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

    def __iter__(self) -> "_Pass":
        return _Pass(self)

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
        """Chooses the next pass's epoch and, if given, how many of its steps to pass over.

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
        state: dict[str, Any] = json.loads(self._native.state(*self._reading.ranks.resolve()))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next pass carry on from a saved state. Ranks and batch size may have changed."""
        try:
            text = json.dumps(dict(state))
        except (TypeError, ValueError) as error:
            raise StateMismatch(f"this is not a shardfeed loader's state: {error}") from None
        self._native.load_state(text)

    def close(self) -> None:
        """Lets go of the server, or ends its own workers. Batches stay valid."""
        self._native.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_native": self._native.pack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        service = state["_service"] and state["_service"].native
        vars(self).update(state, _native=_native.Loader.unpack(state["_native"], service))

    def __repr__(self) -> str:
        return f"<shardfeed.Loader of {self._native.dataset()!r}>"


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


class _Pass:
    """An iterator that starts at its first `next`. Unlike a generator, it survives an exception."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._native: _native.Pass | None = None
        self._bar: Any = None
        self._taken = 0

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader, reading = self._loader, self._loader._reading
        if self._native is None:
            self._native = loader._native.start(*reading.ranks.resolve(), reading.output)
            if reading.progress:
                self._show_progress(self._native)
        batch = self._native.offer(reading.pin)
        if self._bar is not None:
            self._bar.update(self._taken + 1 - self._bar.n)
            if self._bar.n == self._bar.total:
                self._bar.close()
        # No call may follow, since an interrupt can come after any.
        self._taken += 1
        self._native.accepted = True
        return batch

    def _show_progress(self, native: _native.Pass) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(total=native.steps(), desc=f"epoch {native.epoch()}", unit="batch")
        weakref.finalize(self, self._bar.close)
