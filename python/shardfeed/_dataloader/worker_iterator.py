"""A `DataLoader`'s iterator with workers.

Keys are drawn here, on the caller's thread. Any worker may take any batch, unless batches must meet
the same workers as in torch: then each worker has a lane, and the lanes take turns.
"""

import collections
import itertools
import multiprocessing
import pickle
import time
import warnings
from typing import Any

from shardfeed import _native
from shardfeed._dataloader.iterators import REMEMBERED, Base
from shardfeed._dataloader.keys import Keys
from shardfeed._dataloader.progress import LaneProgress, Progress
from shardfeed._errors import SampleError, WorkerDied
from shardfeed._generators import mentions
from shardfeed._loader.loader import Worker
from shardfeed._loader.service import Service
from shardfeed._raised import Raised
from shardfeed._recipe import TorchRecipe

# The most keys drawn at once, so that no one batch waits for thousands.
_DRAW = 256


class WithWorkers(Base):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0 with workers")
        self._in_lanes = (
            self._iterable
            or loader.worker_init_fn is not None
            or mentions("get_worker_info", loader.dataset, loader.collate_fn)
        )
        self._failures = loader._failures
        self._deaths_seen = 0
        self._service: Service | None = None
        self._epoch = -1
        self._reset(loader, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._feed: Any = None
        if not first_iter:
            self._progress = self._following(loader)
            if self._progress.resumes:
                # These workers have the seeds and the datasets of another run.
                self._shutdown_workers()
        if not self._begin(loader, first_iter):
            # The saved epoch was over. This is the one after it, begun as it would have been.
            loader._loaded = None
            self._progress = self._following(loader)
            if not loader.persistent_workers:
                super().__init__(loader)
                self._epoch = -1
            self._begin(loader, first_iter)
        loader._progress = self._progress
        if self._service is None:
            self._service, self._deaths_seen = self._start_service(loader), 0
        self._open(loader, self._service)
        self._watch_for_end(loader)

    def _following(self, loader: Any) -> Progress:
        progress = Progress(loader, loader._loaded)
        if not (progress.resumes or self._iterable):
            # A persistent worker's generators run on from the epoch before.
            progress.lanes = [
                LaneProgress(checkpoint=lane.checkpoint) for lane in self._progress.lanes
            ]
        return progress

    def _begin(self, loader: Any, first_iter: bool) -> bool:
        """Starts the sampler. Returns whether the epoch has anything left."""
        progress = self._progress
        if progress.seed is not None:
            self._base_seed = progress.seed
        self._epoch = progress.epoch if progress.resumes else self._epoch + 1
        progress.seed, progress.epoch = int(self._base_seed), self._epoch
        with progress.mark("iter"):
            Base._reset(self, loader, first_iter)
        if self._iterable:
            return not progress.finished
        return self._pass_over_consumed_keys() or not progress.resumes

    def _start_service(self, loader: Any) -> Service:
        recipe = TorchRecipe(
            self._dataset,
            self._collate_fn,
            loader.worker_init_fn,
            self._num_workers,
            int(self._base_seed),
            self._shared_seed,
            self._rank,
            self._world_size,
            self._in_lanes,
            self._allowance > 0,
        )
        context = loader.multiprocessing_context
        method = context.get_start_method() if context else multiprocessing.get_start_method(True)
        spawn = method not in (None, "fork")
        settings = {
            "workers": self._num_workers,
            "retries": loader.retries,
            "sample_timeout": "none" if loader.sample_timeout is None else loader.sample_timeout,
            "start": "auto" if spawn else "fork",
        }
        return Service(
            type(self._dataset).__name__, recipe, settings, spawn=spawn, pinned=self._in_lanes
        )

    def _open(self, loader: Any, service: Service) -> None:
        progress, factor = self._progress, loader.prefetch_factor
        count = self._num_workers if self._in_lanes else 0
        if len(progress.lanes) != count:
            progress.lanes = [LaneProgress() for _ in range(count)]
        self._feed = _native.Feed(
            service.native,
            {
                "seed": int(self._base_seed),
                "epoch": self._epoch,
                "uncollated": not self._auto_collation,
                "unordered": not loader.in_order,
                "max_skipped": self._allowance,
                "batch_size": (loader.batch_size or 1) if self._iterable else 0,
                "drop_last": self._drop_last,
                "unmetered": self._iterable and factor is None,
                "lanes": [
                    (lane.batches, lane.checkpoint)
                    if self._iterable
                    else (0, lane.checkpoint and (0, lane.checkpoint[1]))
                    for lane in progress.lanes
                ],
            },
        )
        self._in_order, self._keys = loader.in_order, Keys()
        # The lanes that go on, the one whose turn it is first.
        turns = [(progress.turn + step) % count for step in range(count)] or [0]
        self._turns = collections.deque(t for t in turns if not (count and progress.lanes[t].ended))
        self._first = self._drawn = progress.batches
        self._drawing = not self._iterable
        self._sampler_error: Exception | None = None
        self._ahead = getattr(loader, "_ahead", factor and factor * self._num_workers)
        self._appetite = 2 * self._num_workers
        if self._drawing:
            self._turns.rotate(self._turns[0] - progress.batches)
            self._draw(0)
        elif factor is not None:
            for lane in self._turns:
                self._feed.supply(lane, [], factor)

    def _draw(self, taking: int) -> None:
        wanted = self._appetite
        if self._ahead is not None:
            wanted = self._progress.batches + self._ahead + taking - self._drawn
        wanted, lanes = min(max(wanted, 0), _DRAW), len(self._turns)
        packed: list[Any] = []
        try:
            for keys in itertools.islice(self._sampler_iter, wanted):
                packed.append(
                    self._keys.pack(
                        self._drawn + len(packed), keys if self._auto_collation else [keys]
                    )
                )
            self._drawing = len(packed) == wanted
        except Exception as error:
            # It waits for its turn, however far ahead the sampler is.
            self._drawing, self._sampler_error = False, error
        finally:
            for offset in range(min(lanes, len(packed))):
                own = packed[offset::lanes]
                self._feed.supply((self._drawn + offset) % lanes, own, len(own))
            self._drawn += len(packed)

    def __next__(self) -> Any:
        self._use_up_loaded_state()
        progress, deadline = self._progress, time.monotonic() + self._timeout
        while (feed := self._feed) is not None and self._turns:
            if self._drawing and (self._appetite or self._ahead is not None):
                self._draw(1)
            if not (self._iterable or self._drawing or progress.batches < self._drawn):
                break
            lanes = [self._turns[0]] if self._in_order else [*self._turns]
            hungry = self._drawing and self._ahead is None
            kind, lane, index, value, self._appetite = feed.next(lanes, hungry)
            if kind == "batch" and type(value) is not Raised:
                self._count(lane, index)
                return self._hand_over(value)
            if kind:
                self._handle(kind, lane, index, value)
            elif self._timeout and time.monotonic() > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
        return self._end()

    def _end(self) -> Any:
        error, self._sampler_error = self._sampler_error, None
        if error is not None:
            raise error
        loader, self._unsure = self._unsure, None
        if self._feed is None:
            raise StopIteration
        self._progress.finished = True
        if not self._persistent_workers:
            self._shutdown_workers()
        if loader is None:
            raise StopIteration
        if self._persistent_workers:
            self._reset(loader)
        else:
            WithWorkers.__init__(self, loader)
        return next(self)

    def _count(self, lane: int, index: int) -> None:
        progress, lanes = self._progress, len(self._turns)
        progress.batches += 1
        self._unsure = None
        if not self._iterable:
            self._keys.forget(self._first + (lane - self._first) % lanes + index * lanes)
        if not self._in_lanes:
            return
        self._turns.rotate(-1)
        own, progress.turn = progress.lanes[lane], self._turns[0]
        own.batches += 1
        own.checkpoint = self._feed.checkpoint(lane) or own.checkpoint
        if self._iterable:
            self._feed.supply(lane, [], 1)
            if progress.batches == 1 and lanes > 1 and own.checkpoint:
                self._warn_if_repeating(pickle.loads(own.checkpoint[1]))

    def _warn_if_repeating(self, state: dict[str, Any]) -> None:
        if not state["splits"] and self._loader_state["worker_init_fn"] is None:
            warnings.warn(
                f"{type(self._dataset).__name__} does not ask get_worker_info which worker it is "
                f"in, so each of the {self._num_workers} workers gives all of its items",
                stacklevel=4,
            )

    def _handle(self, kind: str, lane: int, index: int, value: Any) -> None:
        if kind == "batch":
            value.sample = self._keys.key(value.sample)
            value = value.exception()
        if kind in ("batch", "unreadable", "empty"):
            self._count(lane, index)
        elif kind == "end":
            self._turns.remove(lane)
            self._progress.lanes[lane].ended = True
        elif kind == "stall":
            warnings.warn(self._keys.name_in(value), RuntimeWarning, stacklevel=3)
        else:
            self._refresh()
            value = value and self._keys.name_in_error(value)
        if kind == "skipped":
            self._note_skipped(value)
        elif isinstance(value, WorkerDied):
            self._failures[:] = [death for death in self._failures if death.pid != value.pid]
            raise value
        elif isinstance(value, SampleError):
            raise Raised.from_error(value).exception()
        elif isinstance(value, Exception):
            raise value

    def _refresh(self) -> list[Worker]:
        if (service := self._service) is None:
            return []
        workers, deaths = service.native.describe(self._deaths_seen)
        for number, death in deaths:
            if number > self._deaths_seen:
                self._deaths_seen = number
                self._failures[:] = [
                    *self._failures[1 - REMEMBERED :],
                    self._keys.name_in_error(death),
                ]
                warnings.warn(str(death), RuntimeWarning, stacklevel=4)
        return [Worker(*worker) for worker in workers]

    @property
    def workers(self) -> list[Worker]:
        """The worker processes, each with `index`, `pid` and `host`."""
        return self._refresh()

    def _shutdown_workers(self, wait: bool = False) -> None:
        """Under the name by which frameworks call it on torch's iterator."""
        try:
            self._refresh()
        finally:
            service, self._service, self._feed = self._service, None, None
            if service is not None:
                service.native.close(wait)
