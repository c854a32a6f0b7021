"""A worker's lane: its share of an iterable dataset, and what another needs to take it over.

A `DataLoader`'s saved state holds the snapshots, so their keys are a stored format.
"""

from collections.abc import Iterator
from typing import Any

from shardfeed._recipe import has_state
from shardfeed._worker.seeding import Seeder


class WorkerInfo:
    """What torch's `get_worker_info` answers, and whether the dataset has asked for its id."""

    def __init__(self, dataset: Any, seeder: Seeder) -> None:
        self._dataset = dataset
        self._seeder = seeder
        self.was_asked = False

    def publish(self, index: int, count: int, seed: int) -> None:
        self._seeder.with_torch(lambda: self._install(index, count, seed))

    def _install(self, index: int, count: int, seed: int) -> None:
        from torch.utils.data._utils import worker

        owner = self

        class Watched(worker.WorkerInfo):
            def __getattribute__(self, name: str) -> Any:
                owner.was_asked |= name == "id"
                return super().__getattribute__(name)

        worker._worker_info = Watched(id=index, num_workers=count, seed=seed, dataset=self._dataset)


class Lane:
    def __init__(self, dataset: Any, iterable: bool, seeder: Seeder, info: WorkerInfo) -> None:
        self._dataset = dataset
        self._iterable = iterable
        self._stateful = iterable and has_state(dataset)
        self._seeder = seeder
        self._info = info
        self._start: dict[str, Any] | None = None
        self._exhausted = False
        self._items: _Items | None = None

    def enter(self, snapshot: dict[str, Any]) -> Iterator[Any] | None:
        """Goes to a snapshot or, with an empty one, to the start. Returns an iterable's items."""
        if "dataset" in snapshot:
            self._dataset.load_state_dict(snapshot["dataset"])
        if snapshot:
            self._seeder.restore(snapshot["generators"])
        self._start = None if snapshot else {"generators": self._seeder.states()}
        self._exhausted = snapshot.get("exhausted", False)
        self._items = _Items(self, self._dataset) if self._iterable else None
        return self._items

    def close(self) -> None:
        """Lets go of the dataset's iterator, so that a generator runs its `finally` blocks."""
        if self._items is not None:
            self._items._items = iter(())

    @property
    def can_go_back(self) -> bool:
        """Whether a snapshot is of the present. Otherwise a new worker makes the batches again."""
        return self._stateful or not self._iterable

    def snapshot(self) -> dict[str, Any] | None:
        """The state now if that can be gone back to, or else, once, the state at the start."""
        state: dict[str, Any] | None = (
            {"generators": self._seeder.states()} if self.can_go_back else self._start
        )
        self._start = None
        if state is None:
            return None
        if self._stateful:
            state.update(dataset=self._dataset.state_dict(), exhausted=self._exhausted)
        return {**state, "splits": self._info.was_asked}


class _Items:
    """No generator, so that it goes on after an exception if the dataset's own iterator does."""

    def __init__(self, lane: Lane, dataset: Any) -> None:
        self._lane = lane
        self._dataset = dataset
        self._items: Iterator[Any] | None = iter(()) if lane._exhausted else None

    def __iter__(self) -> "_Items":
        return self

    def __next__(self) -> Any:
        if self._items is None:
            # If `iter` raises, that is the lane's only answer.
            self._items = iter(())
            self._items = iter(self._dataset)
        try:
            return next(self._items)
        except StopIteration:
            self._lane._exhausted, self._items = True, iter(())
            raise
