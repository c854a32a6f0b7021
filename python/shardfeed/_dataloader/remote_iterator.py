"""A `DataLoader`'s iterator over a `RemoteDataset`, whose workers are the server's."""

import sys
from typing import Any

from torch.utils.data import default_collate

from shardfeed._dataloader.keys import Keys
from shardfeed._dataloader.worker_iterator import WithWorkers
from shardfeed._errors import SampleError
from shardfeed._indexing import within
from shardfeed._loader.loader import Worker
from shardfeed._native import DataLoaderPass, are_indices, mix
from shardfeed._pinning import Pinner


class _Indices(Keys):
    def __init__(self, length: int, seed: int) -> None:
        super().__init__()
        self._length, self._seed = length, seed
        # By step, until it is handed over.
        self.pending: dict[int, tuple[int, list[int], bytes | None]] = {}

    def pack(self, step: int, keys: Any) -> tuple[int, list[int], bytes | None]:
        each = keys.tolist() if hasattr(keys, "tolist") else list(keys)
        if not each:
            raise ValueError("the batch sampler has given a batch with no indices")
        if not are_indices(each, self._length):
            each = [within(key, self._length) for key in each]
        # The server's seed and epoch stay, so that its workers never have to switch.
        self.pending[step] = mix(self._seed, step), each, None
        return self.pending[step]

    def forget(self, step: int) -> None:
        self.pending.pop(step, None)


class OnServers(WithWorkers):
    @staticmethod
    def _needs_lanes(loader: Any) -> bool:
        return False

    def _new_keys(self) -> Keys:
        dataset: Any = self._dataset
        self._indices = _Indices(len(dataset), mix(int(self._base_seed), self._epoch))
        return self._indices

    def _new_pinner(self) -> Pinner:
        dataset: Any = self._dataset
        return Pinner(dataset._loader._native.note_wait)

    def _start_pass(self, loader: Any, arguments: dict[str, Any]) -> DataLoaderPass:
        self._collates_here = not self._auto_collation or self._collate_fn is not default_collate
        return self._connect(self._allowance)

    def _connect(self, max_skipped: int) -> DataLoaderPass:
        dataset: Any = self._dataset
        dataset._loader._update_job()
        return DataLoaderPass.remote(
            dataset._loader._native, self._journal.native, "torch", self._collates_here, max_skipped
        )

    def _wait(self, current: DataLoaderPass) -> bool:
        try:
            return super()._wait(current)
        except SampleError:
            # As in torch, the batch counts as taken and the epoch goes on.
            self._first += current.position()[0] + 1
            self._progress.batches = self._first
            self._pass = self._connect(max_skipped=0)
            self._pass.supply([it for at, it in self._indices.pending.items() if at >= self._first])
            raise

    def _note_position(self, current: DataLoaderPass) -> None:
        if current is self._pass:
            super()._note_position(current)

    def _free_batches(self) -> int:
        """Without workers torch draws nothing ahead, which would leave the server idle."""
        return super()._free_batches() if self._num_workers else sys.maxsize

    def _finish_batch(self, value: Any) -> Any:
        if self._collates_here:
            value = self._collate_fn(value if self._auto_collation else value[0])
        return super()._finish_batch(value)

    def _pin_next(self, pinner: Pinner, current: DataLoaderPass) -> None:
        """A `collate_fn` stays on the trainer's thread, since it may share its generators."""
        if not self._collates_here:
            super()._pin_next(pinner, current)

    @property
    def workers(self) -> list[Worker]:
        """The server's worker processes, each with `index`, `pid` and `host`."""
        dataset: Any = self._dataset
        return list(dataset._loader.workers)
