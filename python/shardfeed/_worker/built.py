"""A dataset in a worker, in the pieces that the native work loop calls."""

from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any

from shardfeed._libraries import unless_short_of_shards, unshare_epoch
from shardfeed._native import mix
from shardfeed._recipe import is_iterable
from shardfeed._worker.epochs import EpochAttributes
from shardfeed._worker.lanes import Lane, WorkerInfo
from shardfeed._worker.seeding import Seeder


class Built:
    """Its public attributes and methods are what `python/src` looks up by name."""

    like_torch = False

    def __init__(self, dataset: Any, collate: Any, transform: Any, seeder: Seeder) -> None:
        self.dataset = dataset
        self.collate = collate
        self.transform = transform
        self._iterable = is_iterable(dataset)
        self.getitems = None if self._iterable else getattr(dataset, "__getitems__", None) or None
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

    def start_worker(self, index: int) -> None:
        """A served dataset cannot tell which worker it is in, since that must not matter."""
        if unshare_epoch(self.dataset):
            self._as_built = EpochAttributes(self.dataset)

    def describe(self, try_splitting: bool) -> tuple[int | None, bool, bool]:
        """Its length, whether it is iterable, and whether it splits itself."""
        if not self._iterable:
            return self._length, False, False
        claimed = None
        with suppress(Exception):
            claimed = len(self.dataset) if isinstance(self.dataset, Sized) else None
        if try_splitting:
            self._info.publish(0, 2, 0)
            # Whatever goes wrong here will again in a lane, where it is reported.
            with suppress(BaseException):
                next(iter(self.dataset))
        return claimed, True, self._info.was_asked

    def set_epoch(self, epoch: int, seed: int) -> None:
        self._epoch_seed = seed
        self._seeder.seed(seed)
        if callable(own := getattr(self.dataset, "set_epoch", None)):
            self._as_built.restore()
            own(epoch)
            self._seeder.adopt(self.dataset, self.collate, self.transform)

    def enter_lane(self, index: int, count: int, state: bytes | None) -> Iterator[Any] | None:
        # The dataset's own generators stay equal in all lanes: it may shuffle before it splits.
        seed = mix(self._epoch_seed, index)
        self._seeder.seed_globals(seed)
        self._info.publish(index, count, seed >> 1)
        items = self._lane.enter(state)
        return unless_short_of_shards(items) if items and index > 0 else items

    def snapshot(self) -> tuple[bool, bytes] | None:
        return self._lane.snapshot()
