"""`RemoteDataset`: a server's dataset, for any sampler."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

from shardfeed import _native, _output
from shardfeed._errors import DatasetError
from shardfeed._indexing import callers_seed, within
from shardfeed._loader.connect import connect

_Path = str | os.PathLike[str]
# As many as always fit in one request.
_INDICES_AT_ONCE = 4096


class RemoteDataset:
    """A dataset of `shardfeed serve` as an ordinary map-style dataset.

    Each access is a call to the server. `shardfeed.DataLoader` over one is much faster: it sends
    the sampler's indices ahead, and has the server collate. The arguments are those of `connect`.
    """

    __module__ = "shardfeed"

    def __init__(
        self,
        address: str | Sequence[str],
        dataset: str | None = None,
        *,
        job: str | None = None,
        reconnect_timeout: float = 120,
        token: _Path | None = None,
        tls_ca: _Path | None = None,
        tls_cert: _Path | None = None,
        tls_key: _Path | None = None,
        tls_server_name: str | None = None,
    ) -> None:
        self._loader = connect(
            address,
            dataset,
            job=job,
            reconnect_timeout=reconnect_timeout,
            token=token,
            tls_ca=tls_ca,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_server_name=tls_server_name,
        )
        if self._loader._native.lanes() is not None:
            self._loader.close()
            raise DatasetError(
                f"{self._loader._native.dataset()!r} is iterable, and has no indices"
            )

    def __len__(self) -> int:
        return self._loader.samples or 0

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        # Loaders prefer this method, and would go around what a subclass does to a sample.
        if type(self).__getitem__ is not RemoteDataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def __repr__(self) -> str:
        return f"<shardfeed.RemoteDataset of {self._loader._native.dataset()!r}>"

    def _read(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        numbers, seed = [within(index, len(self)) for index in indices], callers_seed()
        current = _native.DataLoaderPass.remote(
            self._loader._native, None, _output.choose(None), True, 0
        )
        firsts = range(0, len(numbers), _INDICES_AT_ONCE)
        current.supply([(seed + at, numbers[at : at + _INDICES_AT_ONCE], None) for at in firsts])
        samples = []
        while (readiness := current.poll(False)) != _native.Readiness.Drained:
            if readiness == _native.Readiness.Ready:
                samples += current.take()[1]
        return samples
