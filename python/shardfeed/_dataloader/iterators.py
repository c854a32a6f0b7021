"""What a `DataLoader`'s iterators share, and the one that has no workers."""

import collections
import copy
import itertools
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from shardfeed._dataloader.progress import Progress
from shardfeed._recipe import is_iterable


class Base(_BaseDataLoaderIter):
    """torch's base class makes the draws that a seeded script relies on."""

    def __init__(self, loader: Any) -> None:
        # Not the loader itself, whose end must end a persistent iterator's workers.
        self._loader_state = vars(loader)
        self._journal = loader._journal
        self._iterable = is_iterable(loader.dataset)
        self._allowance = loader.max_skipped if loader.on_error == "skip" else 0
        self._progress = Progress(loader, loader._loaded)
        with self._progress.mark("iter" if loader.num_workers == 0 else "seed"):
            super().__init__(loader)

    def _pass_over_consumed_keys(self) -> bool:
        """Returns whether this pass is still the saved epoch's."""
        with self._progress.mark("draw"):
            collections.deque(itertools.islice(self._sampler_iter, self._progress.batches), 0)
            following = list(itertools.islice(self._sampler_iter, 1))
        self._sampler_iter = itertools.chain(following, self._sampler_iter)
        return bool(following) or self._progress.asked_for_again

    def _watch_for_end(self, loader: Any) -> None:
        """Only the first `next` can tell whether an iterable dataset was saved at its very end."""
        unsure = self._iterable and self._progress.resumes and self._progress.batches
        self._unsure: Any = loader if unsure else None

    def _use_up_loaded_state(self) -> None:
        if self._loader_state["_loaded"] is self._progress.saved:
            self._loader_state["_loaded"] = None

    def _hand_over(self, batch: Any) -> Any:
        self._num_yielded += 1
        claimed = self._IterableDataset_len_called
        if self._iterable and claimed is not None and self._num_yielded == claimed + 1:
            text = f"Length of IterableDataset {self._dataset} was reported to be {claimed}"
            warnings.warn(f"{text}, but it has given more", stacklevel=3)
        return pin_memory(batch) if self._pin_memory else batch  # type: ignore[no-untyped-call]


class InProcess(Base):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if self._timeout != 0 and loader.num_workers == 0:
            raise AssertionError("a DataLoader without workers requires timeout == 0")
        self._begin()
        if self._started and not self._resume():
            loader._loaded = None
            super().__init__(loader)
            self._begin()
        loader._progress = self._progress
        self._watch_for_end(loader)

    @property
    def workers(self) -> list[Any]:
        return []

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        InProcess.__init__(self, loader)

    def _begin(self) -> None:
        progress = self._progress
        dataset: Any = self._dataset
        if progress.dataset_state is not None and not progress.finished:
            dataset.load_state_dict(copy.deepcopy(progress.dataset_state))
        if isinstance(dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(dataset, self._world_size, self._rank)
        self._started, self._left = progress.started, self._allowance
        # This calls an iterable dataset's `__iter__`, which may shuffle.
        with progress.mark("open") if self._iterable else nullcontext():
            self._fetcher = _DatasetKind.create_fetcher(  # type: ignore[no-untyped-call]
                self._dataset_kind, dataset, self._auto_collation, self._collate_fn, self._drop_last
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
        self._use_up_loaded_state()
        if not self._started:
            self._started = True
            with self._progress.mark("draw"):
                pass
        loader, self._unsure = self._unsure, None
        try:
            return self._hand_over(self._next_items() if self._iterable else self._next_by_key())
        except StopIteration:
            self._progress.finished = True
            if loader is None:
                raise
        self._reset(loader)
        return next(self)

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
            return self._fetcher.fetch(keys)
        except StopIteration as error:
            raise RuntimeError("a sample raised StopIteration") from error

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
