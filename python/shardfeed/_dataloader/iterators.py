"""What a `DataLoader`'s iterators share."""

import collections
import itertools
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from shardfeed._dataloader import samplers
from shardfeed._dataloader.options import Options
from shardfeed._dataloader.record import Record
from shardfeed._frameworks import lightning
from shardfeed._meter import Meter
from shardfeed._recipe import is_iterable


class Base(_BaseDataLoaderIter):
    """torch's base class makes the draws that a seeded script relies on."""

    def __init__(self, loader: Any, record: Record, options: Options) -> None:
        self._record, self._options = record, options
        self._journal = record.journal
        self._iterable = is_iterable(loader.dataset)
        self._allowance = options.allowance
        self._draw_seeds(loader)

    def _draw_seeds(self, loader: Any) -> None:
        self._progress = self._record.new_progress(loader)
        with self._progress.mark("iter" if loader.num_workers == 0 else "seed"):
            super().__init__(loader)
        self._sampler_iter = samplers.guarded(self._sampler_iter)
        self._first_shared_seed = self._shared_seed

    def _pass_over_consumed_keys(self) -> bool:
        """Returns whether this pass is still the saved epoch's."""
        with self._progress.mark("draw"):
            collections.deque(itertools.islice(self._sampler_iter, self._progress.batches), 0)
            following = list(itertools.islice(self._sampler_iter, 1))
        self._sampler_iter = itertools.chain(following, self._sampler_iter)
        return (bool(following) and not self._progress.finished) or self._progress.asked_for_again

    def _announce(self, loader: Any) -> None:
        """The pass is ready for its first `next`."""
        record = self._record
        self._meter = record.meter = Meter()
        record.progress, record.trained = self._progress, None
        self._is_read_ahead: bool | None = None
        # Only that can tell whether an iterable dataset was saved at its very end.
        unsure = self._iterable and self._progress.resumes and self._progress.batches
        self._unsure: Any = loader if unsure else None

    def _before_next(self) -> None:
        record = self._record
        if record.loaded is self._progress.saved:
            record.loaded = None
        if self._is_read_ahead is None:
            self._is_read_ahead = is_read_ahead(record)
        if self._is_read_ahead:
            # The caller trains on the last batch only now, so a checkpoint lies before the next.
            record.trained = self._progress.frozen()

    def _finish(self) -> None:
        self._progress.finished, self._record.trained = True, None

    def _count(self) -> None:
        """torch's own `__next__` is slower, so it counts only where it has a warning to give."""
        claimed = self._IterableDataset_len_called
        if claimed is not None and self._num_yielded >= claimed:
            super().__next__()
        else:
            self._num_yielded += 1

    def _next_data(self) -> Any:
        return None


def is_read_ahead(record: Record) -> bool:
    return lightning.reads_ahead(lambda loader: getattr(loader, "_record", None) is record)
