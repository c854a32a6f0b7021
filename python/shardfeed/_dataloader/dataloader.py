"""`DataLoader`: torch's, with supervised workers."""

import copy
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch.utils.data

from shardfeed import _patch
from shardfeed._dataloader import choices
from shardfeed._dataloader.in_process import InProcess
from shardfeed._dataloader.iterators import is_read_ahead
from shardfeed._dataloader.options import Options
from shardfeed._dataloader.progress import Progress
from shardfeed._dataloader.record import Record
from shardfeed._dataloader.remote_iterator import OnServers
from shardfeed._dataloader.worker_iterator import WithWorkers
from shardfeed._errors import SampleError, WorkerDied
from shardfeed._frameworks import lightning
from shardfeed._loader.loader import Worker
from shardfeed._recipe import is_iterable

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """`torch.utils.data.DataLoader`, whose workers' deaths are survived or explained.

    It takes torch's arguments, and draws from torch's generator as torch's does. Without a
    `prefetch_factor`, it runs ahead by about a second of the trainer's pace, as memory allows.

    Args:
        retries: Further tries of a sample whose worker died.
        sample_timeout: Seconds, or a time such as "30s", after which a stuck worker is replaced.
        on_error: "skip" leaves out a sample that raises or keeps killing workers.
        max_skipped: How many samples one pass may leave out.
    """

    __module__ = "shardfeed"

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        retries: int = 2,
        sample_timeout: float | str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: int = 100,
    ) -> None:
        plain = is_iterable(dataset) and not isinstance(dataset, torch.utils.data.IterableDataset)
        super().__init__(
            _Iterable() if plain else dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        if plain:
            vars(self)["dataset"] = dataset
        self.prefetch_factor = prefetch_factor
        self.in_order = in_order
        options = Options(retries, sample_timeout, on_error, max_skipped).checked()
        self.retries, self.sample_timeout, self.on_error, self.max_skipped = options
        self._record = Record()
        self._latest: weakref.ref[WithWorkers] | None = None

    def __iter__(self) -> Any:
        # Whoever resumes may ask for the iterator before setting the sampler's epoch.
        loaded, loop = self._record.loaded, lightning.resuming_loop()
        if loaded is None and loop is None:
            return super().__iter__()
        if loaded is not None and loop is not None and lightning.was_at_last_batch(loop):
            loaded["finished"] = True
        return _Deferred(self, super().__iter__)

    def _get_iterator(self) -> InProcess | WithWorkers:
        iterator = make_iterator(self, self._record, self._options())
        if isinstance(iterator, WithWorkers):
            self._latest = weakref.ref(iterator)
        return iterator

    def _options(self) -> Options:
        return Options(self.retries, self.sample_timeout, self.on_error, self.max_skipped)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it puts a loader of torch's in this one's place."""
        is_asked = sys._getframe(1).f_code.co_name == "prepare_data_loader"
        if is_asked and self.num_workers > 0 and _patch.current_options() != self._options():
            warnings.warn(
                "Accelerate's prepare replaces a shardfeed.DataLoader by a loader of torch's; to "
                "keep shardfeed's workers, call shardfeed.patch() first, and give it any retries, "
                "sample_timeout, on_error and max_skipped",
                stacklevel=2,
            )
        return False

    @property
    def workers(self) -> list[Worker]:
        """The worker processes of the latest iterator, each with `index`, `pid` and `host`."""
        iterator = None if self._latest is None else self._latest()
        return [] if iterator is None else iterator.workers

    @property
    def failures(self) -> list[WorkerDied]:
        """The deaths that its iterators have survived, oldest first."""
        # Asking for the workers also fetches new deaths.
        _ = self.workers
        return self._record.journal.failures

    @property
    def skipped(self) -> list[SampleError | WorkerDied]:
        """The error of each sample that `on_error="skip"` has left out."""
        return self._record.journal.skipped

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator is. `torch.save` can store it."""
        record = self._record
        if record.loaded is not None:
            return copy.deepcopy(record.loaded)
        return (record.trained or record.progress or Progress(self, None)).save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next iterator carry on from a saved state, or start the epoch after it."""
        record = self._record
        record.loaded, record.progress, record.trained = (
            Progress(self, None).check(state),
            None,
            None,
        )

    def stats(self) -> dict[str, Any]:
        """Of the latest pass: `waiting_share`, `samples_per_second` and the `slowest` samples."""
        return self._record.meter.stats()

    def __getstate__(self) -> dict[str, Any]:
        # A copy has heard of nothing yet.
        return {**vars(self), "_iterator": None, "_latest": None, "_record": self._record.loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _record=Record(loaded=state["_record"]))

    def __repr__(self) -> str:
        facts = f"batch_size={self.batch_size}, {choices.describe(self)}"
        return f"<shardfeed.DataLoader of {type(self.dataset).__name__}: {facts}>"


def make_iterator(loader: Any, record: Record, options: Options) -> InProcess | WithWorkers:
    if choices.is_served(loader):
        return OnServers(loader, record, options)
    # A patched loader has worked with torch's forks.
    if record.is_patched or not (reason := choices.why_in_process(loader)):
        return WithWorkers(loader, record, options)
    if loader.num_workers > 0 and loader.worker_init_fn is not None:
        text = f"worker_init_fn is not called: the dataset is read in this process, since {reason}"
        warnings.warn(text, stacklevel=5)
    return InProcess(loader, record, options)


class _Deferred:
    """An iterator that is made at its first `next`."""

    def __init__(self, loader: DataLoader[Any], make: Callable[[], Any]) -> None:
        self._loader, self._make = loader, make
        self._iterator: Any = None

    @property
    def workers(self) -> list[Worker]:
        return list(getattr(self._iterator, "workers", ()))

    def __iter__(self) -> "_Deferred":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(()) if self._is_asked_for_saved_end() else self._make()
        return next(self._iterator)

    def _is_asked_for_saved_end(self) -> bool:
        record = self._loader._record
        resuming = is_read_ahead(record) and lightning.resuming()
        is_saved_epoch = resuming.is_mid_epoch if resuming else lightning.asks_beyond_last_batch()
        return bool(is_saved_epoch and (record.loaded or {}).get("finished"))


class _Iterable(torch.utils.data.IterableDataset[Any]):
    """Has torch check its arguments as for an iterable dataset."""

    def __iter__(self) -> Any:
        return iter(())
