"""A `DataLoader`'s iterator without workers."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from time import perf_counter
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _DatasetKind

from shardfeed._dataloader.iterators import Base
from shardfeed._dataloader.options import Options
from shardfeed._dataloader.record import Record
from shardfeed._libraries import getitems_of
from shardfeed._meter import Meter


class _Timed:
    """A dataset whose samples are timed."""

    def __init__(self, dataset: Any, meter: Meter) -> None:
        self._dataset, self._meter = dataset, meter

    def __getitem__(self, key: Any) -> Any:
        began = perf_counter()
        sample = self._dataset[key]
        if (seconds := perf_counter() - began) > self._meter.floor:
            self._meter.note_samples([(key, seconds)])
        return sample


class _Counter:
    """A `collate_fn` that knows how many samples it was last given."""

    def __init__(self, collate: Any, is_batched: bool) -> None:
        self._collate, self._is_batched = collate, is_batched
        self.samples = 0

    def __call__(self, samples: Any) -> Any:
        self.samples = len(samples) if self._is_batched and type(samples) is list else 1
        return self._collate(samples)


class InProcess(Base):
    def __init__(self, loader: Any, record: Record, options: Options) -> None:
        super().__init__(loader, record, options)
        if self._timeout != 0 and loader.num_workers == 0:
            raise AssertionError("a DataLoader without workers requires timeout == 0")
        self._begin()
        if self._started and not self._resume():
            record.loaded = None
            self._draw_seeds(loader)
            self._begin()
        self._announce(loader)
        if not self._iterable and getitems_of(self._dataset) is None:
            self._fetcher.dataset = _Timed(self._dataset, self._meter)

    @property
    def workers(self) -> list[Any]:
        return []

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        InProcess.__init__(self, loader, self._record, self._options)

    def _begin(self) -> None:
        progress = self._progress
        dataset: Any = self._dataset
        if progress.dataset_state is not None and not progress.finished:
            dataset.load_state_dict(copy.deepcopy(progress.dataset_state))
        if isinstance(dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(dataset, self._world_size, self._rank)
        self._started, self._left = progress.started, self._allowance
        self._counter = _Counter(self._collate_fn, self._auto_collation)
        # This calls an iterable dataset's `__iter__`, which may shuffle.
        with progress.mark("open") if self._iterable else nullcontext():
            self._fetcher = _DatasetKind.create_fetcher(  # type: ignore[no-untyped-call]
                self._dataset_kind, dataset, self._auto_collation, self._counter, self._drop_last
            )

    def _resume(self) -> bool:
        if not self._iterable:
            return self._pass_over_consumed_keys()
        if self._progress.dataset_state is None and not self._progress.finished:
            with self._progress.mark("draw"):
                for keys in itertools.islice(self._sampler_iter, self._progress.batches):
                    # The trainer has had this batch's error already.
                    with suppress(Exception):
                        self._fetcher.fetch(keys)
        return not self._progress.finished

    def __next__(self) -> Any:
        began = perf_counter()
        self._before_next()
        if not self._started:
            self._started = True
            with self._progress.mark("draw"):
                pass
        loader, self._unsure = self._unsure, None
        try:
            batch = self._next_items() if self._iterable else self._next_by_key()
        except StopIteration:
            self._finish()
            if loader is None:
                raise
            self._reset(loader)
            return next(self)
        self._count()
        # As in torch without workers, this is done on the caller's thread.
        batch = pin_memory(batch) if self._pin_memory else batch  # type: ignore[no-untyped-call]
        self._meter.note_wait(began, self._counter.samples)
        return batch

    def _next_items(self) -> Any:
        self._progress.batches += 1
        try:
            return self._fetcher.fetch(next(self._sampler_iter))
        finally:
            # After a short batch the dataset has ended, and may have gone back to its start.
            self._progress.finished |= self._fetcher.ended

    def _next_by_key(self) -> Any:
        while True:
            keys = next(self._sampler_iter)
            self._progress.batches += 1
            if self._allowance and self._auto_collation and isinstance(keys, Iterator):
                keys = list(keys)
            try:
                return self._fetch(keys)
            except Exception:
                if not self._allowance:
                    raise
                each = list(keys) if self._auto_collation else [keys]
                good = list(self._good(each))
                if len(good) == len(each):
                    raise
            if good:
                return self._fetch(good)

    def _fetch(self, keys: Any) -> Any:
        try:
            batch = self._fetcher.fetch(keys)
        except StopIteration as error:
            raise RuntimeError("a sample raised StopIteration") from error
        # `__getitems__` may return a finished batch.
        if self._auto_collation and type(keys) is list:
            self._counter.samples = len(keys)
        return batch

    def _good(self, keys: Any) -> Iterator[Any]:
        for key in keys:
            try:
                self._fetcher.fetch([key] if self._auto_collation else key)
            except Exception as error:
                if not self._left:
                    raise
                self._left -= 1
                self._journal.skip(self._dataset, key, error)
            else:
                yield key
