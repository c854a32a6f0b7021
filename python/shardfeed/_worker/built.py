"""A dataset in a worker, in the pieces that the native work loop calls."""

import pickle
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple

from shardfeed._libraries import getitems_of, unless_short_of_shards, unshare_epoch
from shardfeed._native import mix
from shardfeed._recipe import Child, is_iterable
from shardfeed._worker.epochs import EpochAttributes
from shardfeed._worker.labels import labels_of
from shardfeed._worker.lanes import Lane, WorkerInfo
from shardfeed._worker.portable import Portable
from shardfeed._worker.revision import Revision
from shardfeed._worker.seeding import Seeder


class Entered(NamedTuple):
    items: Iterator[Any] | None
    resumed: bool
    """Whether it is at the snapshot that it was given, and not at the lane's start."""
    warning: str | None = None


class Snapshot(NamedTuple):
    is_current: bool
    """Otherwise it is of the lane's start."""
    pickled: bytes
    portable: bytes | None = None


class Built:
    """Its public attributes and methods are what `python/src` looks up by name."""

    like_torch = False
    filter: Any = None

    def __init__(
        self, dataset: Any, collate: Any, transform: Any, seeder: Seeder, in_process: bool
    ) -> None:
        self.revision = Revision()
        self._in_process = in_process
        self.dataset = dataset
        self.collate = collate
        self.transform = transform
        self._iterable = is_iterable(dataset)
        self.getitems = None if self._iterable else getitems_of(dataset)
        self.seed = None if self._iterable else seeder.seed
        self._length = self._measure()
        self._seeder = seeder
        self._epoch_seed = 0
        self._as_built = EpochAttributes(None if self.like_torch else dataset)
        self._info = WorkerInfo(dataset, seeder)
        self._lane = Lane(dataset, self._iterable, seeder, self._info)
        seeder.adopt(dataset, collate, transform)

    def _measure(self) -> int | None:
        return None if self._iterable else len(self.dataset)

    def child(self, index: int) -> Child | None:
        """Who the worker of this index is, if the trainer has said so."""
        return None

    def stop_worker(self) -> None:
        self._lane.close()

    def start_worker(self, index: int) -> None:
        """A served dataset cannot tell which worker it is in, since that must not matter."""
        if unshare_epoch(self.dataset):
            self._as_built = EpochAttributes(self.dataset)

    def describe(self, try_splitting: bool) -> tuple[int | None, bool, bool, str, str]:
        """Its length, whether it is iterable, whether it splits itself, and its revision."""
        if not self._iterable:
            return self._length, False, False, *self.revision
        claimed = None
        with suppress(Exception):
            claimed = len(self.dataset) if isinstance(self.dataset, Sized) else None
        if try_splitting:
            self._info.publish(0, 2, 0)
            # Whatever goes wrong here will again in a lane, where it is reported.
            with suppress(BaseException):
                next(iter(self.dataset))
        return claimed, True, self._info.was_asked, *self.revision

    def roots(self) -> list[Any]:
        """The user's objects that its batches follow from."""
        return [self.dataset, self.collate, self.transform]

    def describe_parts(self) -> list[Any]:
        return []

    def labels(self, samples: list[int], part: int = 0) -> list[bytes] | None:
        return labels_of(self.dataset, samples)

    def set_epoch(self, epoch: int, seed: int) -> str | None:
        """Returns a warning, if there is cause for one."""
        self._epoch_seed = seed
        self._seeder.seed(seed)
        if not callable(own := getattr(self.dataset, "set_epoch", None)):
            return None
        self._as_built.restore()
        own(epoch)
        self._seeder.adopt(self.dataset, self.collate, self.transform)
        return length_warning(self._length or 0, self._measure() or 0)

    def enter_lane(self, index: int, count: int, start: tuple[bytes, bool] | None) -> Entered:
        """`start` is a snapshot, and whether that is portable."""
        # The dataset's own generators stay equal in all lanes: it may shuffle before it splits.
        seed = mix(self._epoch_seed, index)
        self._seeder.seed_globals(seed)
        self._info.publish(index, count, seed >> 1)
        self._portable = Portable(self._seeder.states(), count, self._in_process)
        snapshot = None
        if start is not None and not start[1]:
            snapshot = pickle.loads(start[0])
        elif start is not None and self._lane.can_go_back:
            snapshot = self._portable.unpack(start[0])
        items = self._lane.enter(snapshot or {})
        return Entered(
            unless_short_of_shards(items) if items and index > 0 else items, bool(snapshot)
        )

    def snapshot(self, batches: int) -> Snapshot | None:
        if (snapshot := self._lane.snapshot()) is None:
            return None
        if not self._lane.can_go_back:
            return Snapshot(False, pickle.dumps(snapshot))
        return Snapshot(True, pickle.dumps(snapshot), self._portable.pack(snapshot, batches))

    def leave_lane(self) -> bytes | None:
        """What the lane's next epoch starts from. A served lane has a new worker for each."""
        return None


def length_warning(built: int, now: int) -> str | None:
    if now == built:
        return None
    effect = "the others are never read" if now > built else "some of those no longer exist"
    return (
        f"set_epoch has changed its length from {built} to {now}, but every epoch reads the first "
        f"{built} indices, so {effect}; keep the length fixed, or use shardfeed.DataLoader"
    )
