"""`DataLoader`: torch's, with supervised workers."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch.utils.data

from shardfeed._arguments import choice, integer
from shardfeed._dataloader.iterators import InProcess
from shardfeed._dataloader.journal import Journal
from shardfeed._dataloader.progress import Progress
from shardfeed._dataloader.remote_iterator import OnServers
from shardfeed._dataloader.worker_iterator import WithWorkers
from shardfeed._errors import SampleError, WorkerDied
from shardfeed._loader.loader import Worker
from shardfeed._recipe import is_iterable
from shardfeed._relay import has_threads
from shardfeed._remote_dataset import RemoteDataset

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """`torch.utils.data.DataLoader`, whose workers' deaths are survived or explained.

    It takes torch's arguments, and draws from torch's generator as torch's does. Without a
    `prefetch_factor`, what is made ahead is bounded in bytes.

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
        self.retries = integer("retries", retries, 0, 2**31)
        self.sample_timeout = sample_timeout
        self.on_error = choice("on_error", on_error, "raise", "skip")
        self.max_skipped = integer("max_skipped", max_skipped)
        self._journal = Journal()
        self._progress: Progress | None = None
        self._loaded: dict[str, Any] | None = None
        self._latest: weakref.ref[WithWorkers] | None = None

    def __iter__(self) -> Any:
        # When Lightning resumes, it asks for the iterator before it sets the sampler's epoch.
        return super().__iter__() if self._loaded is None else _Deferred(self, super().__iter__)

    def __del__(self) -> None:
        # A persistent iterator refers to this dict, so its workers would wait for the collector.
        vars(self).pop("_iterator", None)

    def _get_iterator(self) -> InProcess | WithWorkers:
        # A subclass may change its samples, and so is read as any dataset is.
        kind: type = type(self.dataset)
        is_remote = kind is RemoteDataset
        is_threaded = is_iterable(self.dataset) and has_threads(self.dataset)
        if not is_remote and (self.num_workers == 0 or is_threaded):
            return InProcess(self)
        iterator = OnServers(self) if is_remote else WithWorkers(self)
        self._latest = weakref.ref(iterator)
        return iterator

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
        return self._journal.failures

    @property
    def skipped(self) -> list[SampleError | WorkerDied]:
        """The error of each sample that `on_error="skip"` has left out."""
        return self._journal.skipped

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator is. `torch.save` can store it."""
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        return (self._progress or Progress(self, None)).save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next iterator carry on from a saved state, or start the epoch after it."""
        self._loaded, self._progress = Progress(self, None).check(state), None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_latest": None, "_progress": None}


class _Deferred:
    """An iterator that is made at its first `next`."""

    def __init__(self, loader: DataLoader[Any], make: Callable[[], Any]) -> None:
        self._loader, self._make = loader, make
        self._iterator: Any = None

    @property
    def workers(self) -> list[Worker]:
        return [] if self._iterator is None else list(self._iterator.workers)

    def __iter__(self) -> "_Deferred":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = self._make()
        return next(self._iterator)


class _Iterable(torch.utils.data.IterableDataset[Any]):
    """Has torch check its arguments as for an iterable dataset."""

    def __iter__(self) -> Any:
        return iter(())
