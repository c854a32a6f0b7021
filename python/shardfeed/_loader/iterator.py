"""One pass of a `Loader`."""

import weakref
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any

from shardfeed import _native
from shardfeed._errors import Error
from shardfeed._frameworks import accelerate, lightning
from shardfeed._loader import job
from shardfeed._meter import Meter

if TYPE_CHECKING:
    from shardfeed._loader.loader import Loader
    from shardfeed._pinning import Pinner


class Pass:
    """An iterator that starts at its first `next`. Unlike a generator, it survives an exception."""

    def __init__(self, loader: "Loader", tells_accelerate: bool = True) -> None:
        self._loader = loader
        self._tells_accelerate = tells_accelerate
        self._native: _native.Pass | None = None
        self._meter = Meter()
        self._pinner: Pinner | None = None
        self._accumulation: accelerate.Epoch | None = None
        self._is_read_ahead = False
        self._bar: Any = None
        self._taken = 0
        self._is_to_compare = False

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        began, meter = perf_counter(), self._meter
        if (native := self._native) is None:
            if lightning.asks_beyond_last_batch():
                raise StopIteration
            # Called from here, so that its warnings point to the caller.
            reading = self._loader._reading
            native = self._loader._native.start(self._prepare(), reading.output, reading.prefetches)
            self._begin(native)
        if self._is_read_ahead:
            self._keep_state()
        # Not before the second batch, since one rank alone may look at the first.
        if self._is_to_compare and self._taken:
            self._compare(native)
        try:
            batch = native.offer() if self._pinner is None else self._pinned(native, self._pinner)
        except StopIteration:
            self._end(began)
            raise
        samples, slowest = native.measure(meter.floor)
        if slowest:
            meter.note_samples(slowest)
        if self._bar is not None:
            self._bar.update(self._taken + 1 - self._bar.n)
            if self._bar.n == self._bar.total:
                self._bar.close()
        ahead = self._pinner and self._pinner.look_ahead(native.has_batch, native.offer)
        meter.note_wait(began, samples)
        # No call may follow, since an interrupt can come after any.
        self._taken += 1
        native.accepted = True
        if ahead:
            ahead.may_start = True
        return batch

    def _prepare(self) -> tuple[int, int]:
        """Returns the rank, and the number of ranks."""
        loader, reading = self._loader, self._loader._reading
        self._is_read_ahead = lightning.reads_ahead(lambda other: other is loader)
        if self._is_read_ahead and (resuming := lightning.resuming()):
            loader.set_epoch(resuming.epoch)
        rank, ranks = reading.ranks.resolve()
        reading.ranks.warn_of_slurm()
        loader._update_job()
        self._is_to_compare = ranks > 1
        if self._tells_accelerate and not loader._has_started:
            loader._has_started = True
            accelerate.warn_of_scheduler(ranks)
        return rank, ranks

    def _begin(self, native: _native.Pass) -> None:
        loader, reading, self._native = self._loader, self._loader._reading, native
        loader._meter, loader._trained_state = self._meter, None
        if reading.pins:
            from shardfeed._pinning import Pinner

            self._pinner = Pinner(loader._native.note_wait)
        if self._tells_accelerate and (epoch := accelerate.begin_epoch(self._is_over)):
            self._accumulation = epoch
            weakref.finalize(self, epoch.end).atexit = False
        if reading.progress:
            self._show_progress(native)

    def _compare(self, native: _native.Pass) -> None:
        self._is_to_compare = False
        if self._pinner is not None:
            self._pinner.settle()
        job.compare(self._loader._native, native, self._loader._service is None)

    def _keep_state(self) -> None:
        """The caller trains on the last batch only now, so a checkpoint lies before the next."""
        self._loader._trained_state = None
        with suppress(Error):
            self._loader._trained_state = self._loader.state_dict()

    @staticmethod
    def _pinned(native: _native.Pass, pinner: "Pinner") -> Any:
        ready = pinner.settle()
        return ready[0] if ready else pinner.pin(native.offer())

    def _is_over(self) -> bool:
        assert self._native is not None
        if self._pinner is not None:
            self._pinner.settle()
        while (is_over := self._native.is_over()) is None:
            pass
        return is_over

    def _end(self, began: float) -> None:
        self._meter.note_wait(began, 0)
        self._loader._trained_state = None
        job.note_end(self._loader._native)
        if self._accumulation is not None:
            self._accumulation.end()

    def _show_progress(self, native: _native.Pass) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(total=native.steps(), desc=f"epoch {native.epoch()}", unit="batch")
        weakref.finalize(self, self._bar.close)
