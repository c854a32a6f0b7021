"""A `DataLoader`'s iterator with workers.

Keys are drawn here, on the caller's thread. Any worker may take any batch, unless batches must meet
the same workers as in torch: then each worker has a lane, and the lanes take turns.
"""

import functools
import itertools
import multiprocessing
import sys
import time
import warnings
from contextlib import suppress
from time import perf_counter
from typing import Any

from shardfeed._dataloader import choices, lanes, samplers
from shardfeed._dataloader.iterators import Base
from shardfeed._dataloader.keys import Keys
from shardfeed._dataloader.options import Options
from shardfeed._dataloader.progress import Progress
from shardfeed._dataloader.record import Record
from shardfeed._errors import DatasetError, Error, SampleError, WorkerDied
from shardfeed._loader.loader import Worker
from shardfeed._loader.service import Service
from shardfeed._native import DataLoaderPass, Readiness
from shardfeed._pinning import Pinner
from shardfeed._raised import Raised
from shardfeed._recipe import Child, TorchRecipe

# The most keys drawn at once, so that no one batch waits for thousands.
_DRAW = 256
# torch's default `prefetch_factor`.
_DEPTH = 2


class WithWorkers(Base):
    _service: Service | None = None

    def __init__(self, loader: Any, record: Record, options: Options) -> None:
        super().__init__(loader, record, options)
        if loader.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0 with workers")
        # torch's own loader cannot tell whether its default was asked for.
        is_default = loader.prefetch_factor == _DEPTH and record.is_patched
        self._factor: int | None = None if is_default else loader.prefetch_factor
        self._in_lanes = self._needs_lanes(loader)
        self._has_init_fn = loader.worker_init_fn is not None
        self._pass: DataLoaderPass | None = None
        self._pinner: Pinner | None = None
        self._epoch = -1
        self._reset(loader, first_iter=True)

    @staticmethod
    def _needs_lanes(loader: Any) -> bool:
        return choices.why_lanes(loader) is not None

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if self._iterable and self._pass is not None and self._record.loaded is None:
            self._run_out_prefetch(self._pass, self._factor or _DEPTH)
        self._pass = self._pinner = None
        if not first_iter:
            self._progress = self._following(loader)
            if self._progress.resumes:
                # These workers have the seeds and the datasets of another run.
                self._shutdown_workers()
        if not self._begin(loader, first_iter):
            # The saved epoch was over. This is the one after it, begun as it would have been.
            self._record.loaded = None
            self._progress = self._following(loader)
            if not loader.persistent_workers:
                self._draw_seeds(loader)
                self._epoch = -1
            self._begin(loader, first_iter)
        self._announce(loader)
        self._open(loader)

    def _run_out_prefetch(self, last: DataLoaderPass, batches: int) -> None:
        """torch's workers make what was prefetched, so a lane that ends there counts as ended."""
        self._pinned()
        last.wind_down(batches)
        # The trainer has left this epoch, and is not to hear of its errors.
        with suppress(Exception):
            while self._wait(last):
                last.take()
        self._note_position(last)

    def _following(self, loader: Any) -> Progress:
        progress, last = self._record.new_progress(loader), self._progress.lanes
        if not progress.resumes:
            # A persistent worker's generators run on from the epoch before.
            progress.lanes = lanes.for_next_epoch(last) if self._iterable else last
        return progress

    def _begin(self, loader: Any, first_iter: bool) -> bool:
        """Starts the sampler. Returns whether the epoch has anything left."""
        progress = self._progress
        if progress.seed is not None:
            self._base_seed = progress.seed
        self._epoch = progress.epoch if progress.resumes else self._epoch + 1
        progress.seed, progress.epoch = int(self._base_seed), self._epoch
        # Only with workers does torch start the sampler a second time.
        if self._num_workers > 0:
            with progress.mark("iter"):
                Base._reset(self, loader, first_iter)
            self._sampler_iter = samplers.guarded(self._sampler_iter)
        if self._shared_seed is not None:
            self._choose_shared_seed(self._shared_seed)
        if self._iterable:
            return not progress.finished
        return self._pass_over_consumed_keys() or not progress.resumes

    def _choose_shared_seed(self, latest: int) -> None:
        """For an `IterDataPipe`. torch draws two for new workers, and gives them the first."""
        progress = self._progress
        if progress.resumes:
            # The order of release 0.1 holds for its states.
            saved = progress.shared_seed
            progress.shared_seed = latest + self._epoch if saved is None else saved
        elif self._epoch == 0:
            progress.shared_seed = self._first_shared_seed
        else:
            progress.shared_seed = latest
            progress.lanes = lanes.with_shared_seed(progress.lanes, latest)

    def _start_service(self, loader: Any) -> Service:
        recipe = TorchRecipe(
            self._dataset,
            self._collate_fn,
            loader.worker_init_fn,
            self._num_workers,
            int(self._base_seed),
            self._progress.shared_seed,
            self._rank,
            self._world_size,
            self._in_lanes,
            self._allowance > 0,
            loader.persistent_workers,
            [_new_child(loader.multiprocessing_context) for _ in range(self._num_workers)],
        )
        spawn, (retries, timeout, *_) = choices.spawns(loader), self._options
        settings = {
            "workers": self._num_workers,
            "retries": retries,
            "sample_timeout": "none" if timeout is None else timeout,
            "start": "auto" if spawn or loader.multiprocessing_context is None else "fork",
        }
        return Service(
            type(self._dataset).__name__, recipe, settings, spawn=spawn, pinned=self._in_lanes
        )

    def _new_keys(self) -> Keys:
        return Keys()

    def _start_pass(self, loader: Any, arguments: dict[str, Any]) -> DataLoaderPass:
        self._service = self._service or self._start_service(loader)
        service, journal = self._service.native, self._journal.native
        try:
            return DataLoaderPass(service, journal, self._reword, arguments)
        except DatasetError:
            # The service would go on trying for as long as the traceback is kept.
            self._close(wait=True)
            raise

    def _open(self, loader: Any) -> None:
        progress, factor = self._progress, self._factor
        count = self._num_workers if self._in_lanes else 0
        if len(progress.lanes.lanes()) != count:
            progress.lanes = lanes.at_start(count)
        if not self._iterable:
            progress.lanes = lanes.for_keys(progress.lanes, progress.batches)
        items = {
            "batch_size": loader.batch_size or 1,
            "drop_last": self._drop_last,
            "depth": factor or _DEPTH,
            "is_paced": factor is None,
        }
        self._keys = self._new_keys()
        self._reword = functools.partial(self._journal.reword, self._keys.key)
        self._pass = self._start_pass(
            loader,
            {
                "seed": int(self._base_seed),
                "epoch": self._epoch,
                "uncollated": not self._auto_collation,
                "unordered": not loader.in_order,
                "max_skipped": self._allowance,
                "lanes": progress.lanes if count else None,
                "items": items if self._iterable else None,
            },
        )
        self._first = self._drawn = progress.batches
        self._drawing = not self._iterable
        self._sampler_error: Exception | None = None
        self._depth = getattr(loader, "_ahead", (factor or _DEPTH) * self._num_workers)
        is_fixed = factor is not None or hasattr(loader, "_ahead") or self._iterable
        self._free = 0 if is_fixed else self._free_batches()
        self._pinner = self._new_pinner() if self._pin_memory else None
        if self._drawing:
            self._draw(self._pass, self._depth)

    def _new_pinner(self) -> Pinner:
        return Pinner()

    def _free_batches(self) -> int:
        return samplers.free_batches(self._index_sampler)

    def _draw(self, current: DataLoaderPass, wanted: int) -> None:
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
            current.supply(packed)
            self._drawn += len(packed)

    def _wait(self, current: DataLoaderPass) -> bool:
        """Keeps the workers supplied until a batch is ready. Returns False at the epoch's end."""
        deadline = time.monotonic() + self._timeout
        while True:
            if self._drawing:
                # One more than torch keeps ahead, since one is about to be taken.
                free = min(max(self._free - self._drawn, 0), _DRAW)
                if wanted := current.keys_wanted(self._depth + 1, free):
                    self._draw(current, wanted)
            readiness = current.poll(self._drawing and self._drawn < self._free)
            if readiness == Readiness.Ready:
                return True
            if readiness == Readiness.Drained and not self._drawing:
                return False
            if self._timeout and time.monotonic() > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")

    def _pinned(self) -> list[Any]:
        """Takes the pass back from the pinning thread. Returns the batch that it has pinned."""
        return [] if self._pinner is None else self._pinner.settle()

    def _note_position(self, current: DataLoaderPass) -> None:
        taken, bookmark = current.position()
        self._progress.batches = self._first + taken
        self._progress.lanes = bookmark or self._progress.lanes
        if taken:
            self._unsure = None

    def __next__(self) -> Any:
        began = perf_counter()
        self._before_next()
        if (current := self._pass) is None:
            return self._end()
        pinned, taken = self._pinner and self._pinned(), None
        try:
            if self._wait(current):
                samples, slowest = current.measure(self._meter.floor)
                taken = current.take(pinned[0] if pinned else None)
        except WorkerDied as error:
            raise self._journal.with_key(error, self._keys.key) from None
        except SampleError as error:
            raise Raised.from_error(
                self._journal.with_key(error, self._keys.key)
            ).exception() from None
        finally:
            self._note_position(current)
        if taken is None:
            del current
            self._meter.note_wait(began, 0)
            return self._end()
        step, value = taken
        if slowest:
            self._meter.note_samples([(self._keys.key(n), seconds) for n, seconds in slowest])
        if type(value) is Raised:
            value.sample = self._keys.key(value.sample)
        self._keys.forget(self._first + step)
        if self._iterable and self._progress.batches == 1:
            self._warn_if_repeating()
        try:
            if type(value) is Raised:
                raise value.exception()
            self._count()
            return value if pinned else self._finish_batch(value)
        finally:
            if self._pinner is not None:
                self._pin_next(self._pinner, current)
            self._meter.note_wait(began, samples)

    def _finish_batch(self, value: Any) -> Any:
        return value if self._pinner is None else self._pinner.pin(value)

    def _pin_next(self, pinner: Pinner, current: DataLoaderPass) -> None:
        pinner.look_ahead(functools.partial(_has_batch, current), current.peek).may_start = True

    def _end(self) -> Any:
        error, self._sampler_error = self._sampler_error, None
        if error is not None:
            raise error
        loader, self._unsure = self._unsure, None
        if self._pass is None:
            self._record.trained = None
            raise StopIteration
        self._finish()
        if not self._persistent_workers:
            self._shutdown_workers()
        if loader is None:
            raise StopIteration
        if self._persistent_workers:
            self._reset(loader)
        else:
            WithWorkers.__init__(self, loader, self._record, self._options)
        return next(self)

    def _warn_if_repeating(self) -> None:
        if not self._has_init_fn and lanes.gives_the_same_items(self._progress.lanes):
            warnings.warn(
                f"{type(self._dataset).__name__} does not ask get_worker_info which worker it is "
                f"in, so each of the {self._num_workers} workers gives all of its items",
                stacklevel=3,
            )

    def _refresh(self) -> list[Worker]:
        if (service := self._service) is None:
            return []
        return [
            Worker(*worker) for worker in self._journal.native.refresh(service.native, self._reword)
        ]

    @property
    def workers(self) -> list[Worker]:
        """The worker processes, each with `index`, `pid` and `host`."""
        return self._refresh()

    def _shutdown_workers(self, wait: bool = True) -> None:
        """Under the name by which frameworks call it on torch's iterator."""
        try:
            self._refresh()
        finally:
            self._close(wait)

    def _close(self, wait: bool) -> None:
        service, self._service, self._pass, self._pinner = self._service, None, None, None
        if service is not None:
            service.native.close(wait)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # As torch does, it waits for its workers, which may hold the trainer's files and locks.
        self._close(wait=not is_finalizing())


def _new_child(context: Any) -> Child:
    """It takes the number that a worker of torch's would have."""
    process = (context or multiprocessing).Process()
    return Child(process.name, process._identity, process._parent_name, process._start_method)


def _has_batch(current: DataLoaderPass) -> bool | None:
    try:
        readiness = current.poll(False)
    except Error:
        # It ends the pass, so the trainer's own poll raises it again.
        return False
    return None if readiness == Readiness.Waiting else readiness == Readiness.Ready
