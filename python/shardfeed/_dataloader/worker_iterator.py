"""A `DataLoader`'s iterator with workers.

Keys are drawn here, on the caller's thread. Any worker may take any batch, unless batches must meet
the same workers as in torch: then each worker has a lane, and the lanes take turns.
"""

import functools
import itertools
import multiprocessing
import time
import warnings
from contextlib import suppress
from typing import Any

from shardfeed._dataloader import lanes
from shardfeed._dataloader.iterators import Base
from shardfeed._dataloader.keys import Keys
from shardfeed._dataloader.progress import Progress
from shardfeed._errors import SampleError, WorkerDied
from shardfeed._loader.loader import Worker
from shardfeed._loader.service import Service
from shardfeed._native import DataLoaderPass, Readiness
from shardfeed._objects import mentions
from shardfeed._raised import Raised
from shardfeed._recipe import TorchRecipe, is_iterable

# The most keys drawn at once, so that no one batch waits for thousands.
_DRAW = 256


class WithWorkers(Base):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0 with workers")
        self._in_lanes = self._needs_lanes(loader)
        self._pass: DataLoaderPass | None = None
        self._service: Service | None = None
        self._epoch = -1
        self._reset(loader, first_iter=True)

    @staticmethod
    def _needs_lanes(loader: Any) -> bool:
        return (
            is_iterable(loader.dataset)
            or loader.worker_init_fn is not None
            or mentions("get_worker_info", loader.dataset, loader.collate_fn)
        )

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if self._iterable and self._pass is not None and loader._loaded is None:
            self._run_out_prefetch(self._pass, loader.prefetch_factor or 2)
        self._pass = None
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
        self._open(loader)
        self._watch_for_end(loader)

    def _run_out_prefetch(self, last: DataLoaderPass, batches: int) -> None:
        """torch's workers make what was prefetched, so a lane that ends there counts as ended."""
        last.wind_down(batches)
        # The trainer has left this epoch, and is not to hear of its errors.
        with suppress(Exception):
            while self._wait(last):
                last.take()
        self._note_position(last)

    def _following(self, loader: Any) -> Progress:
        progress, last = Progress(loader, loader._loaded), self._progress.lanes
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
            loader.persistent_workers,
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

    def _new_keys(self) -> Keys:
        return Keys()

    def _start_pass(self, loader: Any, arguments: dict[str, Any]) -> DataLoaderPass:
        self._service = self._service or self._start_service(loader)
        return DataLoaderPass(self._service.native, self._journal.native, self._reword, arguments)

    def _open(self, loader: Any) -> None:
        progress, factor = self._progress, loader.prefetch_factor
        count = self._num_workers if self._in_lanes else 0
        if len(progress.lanes.lanes()) != count:
            progress.lanes = lanes.at_start(count)
        if not self._iterable:
            progress.lanes = lanes.for_keys(progress.lanes, progress.batches)
        items = {
            "batch_size": loader.batch_size or 1,
            "drop_last": self._drop_last,
            "prefetch_factor": factor,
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
        self._ahead = getattr(loader, "_ahead", factor and factor * self._num_workers)
        if self._drawing:
            self._draw(self._pass, 2 * self._num_workers if self._ahead is None else self._ahead)

    def _draw(self, current: DataLoaderPass, wanted: int) -> None:
        wanted = min(wanted, _DRAW)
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
            if self._drawing and (wanted := self._keys_wanted(current)) > 0:
                self._draw(current, wanted)
            readiness = current.poll(self._drawing and self._ahead is None)
            if readiness == Readiness.Ready:
                return True
            if readiness == Readiness.Drained and not self._drawing:
                return False
            if self._timeout and time.monotonic() > deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")

    def _keys_wanted(self, current: DataLoaderPass) -> int:
        if self._ahead is None:
            return current.appetite()
        # One more than torch keeps ahead, since one is about to be taken.
        return int(self._first + current.position()[0] + self._ahead + 1 - self._drawn)

    def _note_position(self, current: DataLoaderPass) -> None:
        taken, bookmark = current.position()
        self._progress.batches = self._first + taken
        self._progress.lanes = bookmark or self._progress.lanes
        if taken:
            self._unsure = None

    def __next__(self) -> Any:
        self._use_up_loaded_state()
        if (current := self._pass) is None:
            return self._end()
        try:
            taken = current.take() if self._wait(current) else None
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
            return self._end()
        step, value = taken
        if type(value) is Raised:
            value.sample = self._keys.key(value.sample)
        self._keys.forget(self._first + step)
        if self._iterable and self._progress.batches == 1:
            self._warn_if_repeating()
        if type(value) is Raised:
            raise value.exception()
        return self._hand_over(value)

    def _end(self) -> Any:
        error, self._sampler_error = self._sampler_error, None
        if error is not None:
            raise error
        loader, self._unsure = self._unsure, None
        if self._pass is None:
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

    def _warn_if_repeating(self) -> None:
        if self._loader_state["worker_init_fn"] is None and lanes.gives_the_same_items(
            self._progress.lanes
        ):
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

    def _shutdown_workers(self, wait: bool = False) -> None:
        """Under the name by which frameworks call it on torch's iterator."""
        try:
            self._refresh()
        finally:
            service, self._service, self._pass = self._service, None, None
            if service is not None:
                service.native.close(wait)
