"""A `DataLoader`'s iterator over a `RemoteDataset`, whose workers are the server's."""

from typing import Any

from torch.utils.data import default_collate

from shardfeed._dataloader.keys import Keys
from shardfeed._dataloader.worker_iterator import WithWorkers
from shardfeed._indexing import within
from shardfeed._loader.loader import Worker
from shardfeed._native import DataLoaderPass, mix


class _Indices(Keys):
    def __init__(self, length: int, seed: int) -> None:
        super().__init__()
        self._length, self._seed = length, seed

    def pack(self, step: int, keys: Any) -> tuple[int, list[int], None]:
        each = keys.tolist() if hasattr(keys, "tolist") else list(keys)
        if not each:
            raise ValueError("the batch sampler has given a batch with no indices")
        if {*map(type, each)} != {int} or min(each) < 0 or max(each) >= self._length:
            each = [within(key, self._length) for key in each]
        # The server's seed and epoch stay, so that its workers never have to switch.
        return mix(self._seed, step), each, None


class OnServers(WithWorkers):
    @staticmethod
    def _needs_lanes(loader: Any) -> bool:
        return False

    def _new_keys(self) -> Keys:
        dataset: Any = self._dataset
        return _Indices(len(dataset), mix(int(self._base_seed), self._epoch))

    def _start_pass(self, loader: Any, arguments: dict[str, Any]) -> DataLoaderPass:
        self._collates_here = not self._auto_collation or self._collate_fn is not default_collate
        dataset: Any = self._dataset
        return DataLoaderPass.remote(
            dataset._loader._native,
            self._journal.native,
            "torch",
            self._collates_here,
            self._allowance,
        )

    def _hand_over(self, batch: Any) -> Any:
        if self._collates_here:
            batch = self._collate_fn(batch if self._auto_collation else batch[0])
        return super()._hand_over(batch)

    @property
    def workers(self) -> list[Worker]:
        """The server's worker processes, each with `index`, `pid` and `host`."""
        dataset: Any = self._dataset
        return list(dataset._loader.workers)
