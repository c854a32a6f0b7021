"""`connect`, and the loader that it returns."""

import json
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardfeed import _native
from shardfeed._arguments import integer
from shardfeed._errors import SampleError, StateMismatch, WorkerDied
from shardfeed._reading import Reading
from shardfeed._service import Service

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Worker:
    """A worker process, as its own host or container sees it."""

    index: int
    pid: int
    host: str


def connect(
    address: str | Sequence[str],
    dataset: str | None = None,
    *,
    batch_size: int | None = 1,
    shuffle: bool = False,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    tail: Literal["spread", "drop", "pad", "uneven"] | None = None,
    drop_last: bool = False,
    in_order: bool = True,
    queue: str | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_skipped: int = 100,
    output: Literal["torch", "numpy"] | None = None,
    pin_memory: bool = False,
    progress: bool = False,
    reconnect_timeout: float = 120,
    token: _Path | None = None,
    tls_ca: _Path | None = None,
    tls_cert: _Path | None = None,
    tls_key: _Path | None = None,
) -> "Loader":
    """Returns a loader for a dataset of `shardfeed serve`, once the dataset is ready.

    Args:
        address: `HOST:PORT` or `unix:PATH`, or a list of them. Every address that a name has is
            used as a replica.
        dataset: Its name. May be left out if the server has only one.
        batch_size: Samples per step and rank. None gives single samples, not collated.
        shuffle: Whether each epoch has an order of its own.
        seed: With the epoch, decides the order and the dataset's random draws.
        rank: This trainer's share. By default from torch.distributed, else `RANK`, else 0.
        world_size: The number of shares. By default from there too, else `WORLD_SIZE`, else 1.
        tail: What becomes of samples that do not fill a last step. "spread", the default, shares
            them out so that all ranks take equally many steps. "drop" leaves them out. "pad" fills
            the step from the epoch's start. "uneven" gives them to the lowest ranks.
        drop_last: The same as `tail="drop"`.
        in_order: If False, batches come as they finish.
        queue: Loaders that give the same name share one stream, first come first served.
        on_error: "skip" leaves out a sample that raises or keeps killing workers.
        max_skipped: How many samples one pass may leave out.
        output: The type of all arrays. By default "torch" if that is installed, else "numpy".
        pin_memory: Whether to copy tensors to pinned memory. Without an accelerator it only warns.
        progress: Whether to show a progress bar.
        reconnect_timeout: Seconds without a reachable server before `Unavailable` is raised.
        token: The server's token, or the `Path` of a file whose last line it is. By default the
            file that `SHARDFEED_TOKEN_FILE` names, else `SHARDFEED_TOKEN`.
        tls_ca: Use TLS, trusting the authorities in this PEM file. By default `SHARDFEED_TLS_CA`.
        tls_cert: This client's certificate. By default `SHARDFEED_TLS_CERT`.
        tls_key: The key of that certificate. By default `SHARDFEED_TLS_KEY`.
    """
    reading = Reading(
        batch_size=batch_size,
        shuffle=shuffle,
        seed=seed,
        rank=rank,
        world_size=world_size,
        tail=tail,
        drop_last=drop_last,
        in_order=in_order,
        queue=queue,
        on_error=on_error,
        max_skipped=max_skipped,
        output=output,
        pin_memory=pin_memory,
        progress=progress,
    )
    connection = _connection(address, reconnect_timeout, tls_ca, tls_cert, tls_key) | _token(token)
    return Loader(_native.Loader.connect(connection, dataset or "", reading.options), reading, None)


def _connection(
    address: str | Sequence[str],
    reconnect_timeout: float,
    tls_ca: _Path | None,
    tls_cert: _Path | None,
    tls_key: _Path | None,
) -> dict[str, Any]:
    if not reconnect_timeout >= 0:
        raise ValueError(f"reconnect_timeout must be at least 0, not {reconnect_timeout}")
    given = {"tls_ca": tls_ca, "tls_cert": tls_cert, "tls_key": tls_key}
    tls = {
        name: path or os.getenv(f"SHARDFEED_{name.upper()}") or None for name, path in given.items()
    }
    addresses = [address] if isinstance(address, str) else list(address)
    # In a server's own environment the two variables are the server's, and its socket has no TLS.
    meant = tls_cert or tls_key or not all(str(one).startswith("unix:") for one in addresses)
    if meant and (tls["tls_cert"] or tls["tls_key"]) and not all(tls.values()):
        raise ValueError("a client certificate needs all of tls_ca, tls_cert and tls_key")
    return {"addresses": addresses, "reconnect_timeout": reconnect_timeout, **tls}


def _token(token: _Path | None) -> dict[str, Any]:
    if token is None:
        text, file = (os.getenv(f"SHARDFEED_{name}") or None for name in ("TOKEN", "TOKEN_FILE"))
        return {"token": None if file else text, "token_file": file}
    is_text = isinstance(token, str)
    return {"token": token if is_text else None, "token_file": None if is_text else token}


class Loader:
    """The batches of one rank, epoch after epoch. `connect` and `load` make one.

    Each full pass moves on to the next epoch. A pass starts at step 0, unless a state was just
    loaded or a step just set. A loader can be pickled, and used after a fork.
    """

    __module__ = "shardfeed"

    batch_sampler = None

    def __init__(
        self, native: _native.Loader, reading: Reading, service: Service | None, /
    ) -> None:
        self._native = native
        self._reading = reading
        self._service = service
        self.batch_size = reading.options["batch_size"]

    def __iter__(self) -> "_Pass":
        return _Pass(self)

    def __len__(self) -> int:
        """The steps that this rank takes in a whole epoch."""
        steps = self._native.steps(*self._reading.ranks.resolve())
        if steps is None:
            raise TypeError("the steps of an iterable dataset or a queue are not known in advance")
        return steps

    def __bool__(self) -> bool:
        return True

    @property
    def samples(self) -> int | None:
        """The length of the dataset. For an iterable one, what it claims, if anything."""
        return self._native.samples()

    @property
    def sampler(self) -> "_Sampler":
        """For frameworks that call `sampler.set_epoch`."""
        return _Sampler(self)

    @property
    def workers(self) -> list[Worker]:
        """The dataset's worker processes, each with `index`, `pid` and `host`."""
        return [Worker(*worker) for worker in self._native.workers()]

    @property
    def failures(self) -> list[WorkerDied]:
        """The deaths in the dataset's pool that this loader has survived, oldest first."""
        return self._native.failures()

    @property
    def skipped(self) -> list[SampleError | WorkerDied]:
        """The error of each sample or bad file that was left out, listed once."""
        return self._native.skipped()

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Chooses the next pass's epoch and, if given, how many of its steps to pass over.

        If a state of that epoch was just loaded, its position is kept.
        """
        steps = None if step is None else integer("step", step)
        self._native.set_epoch(integer("epoch", epoch), steps)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over: small, JSON-safe, equal on all ranks."""
        state: dict[str, Any] = json.loads(self._native.state(*self._reading.ranks.resolve()))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next pass carry on from a saved state. Ranks and batch size may have changed."""
        try:
            text = json.dumps(dict(state))
        except (TypeError, ValueError) as error:
            raise StateMismatch(f"this is not a shardfeed loader's state: {error}") from None
        self._native.load_state(text)

    def close(self) -> None:
        """Lets go of the server, or ends its own workers. Batches stay valid."""
        self._native.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_native": self._native.pack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        service = state["_service"] and state["_service"].native
        vars(self).update(state, _native=_native.Loader.unpack(state["_native"], service))

    def __repr__(self) -> str:
        return f"<shardfeed.Loader of {self._native.dataset()!r}>"


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


class _Pass:
    """An iterator that starts at its first `next`. Unlike a generator, it survives an exception."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._native: _native.Pass | None = None
        self._bar: Any = None
        self._taken = 0

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader, reading = self._loader, self._loader._reading
        if self._native is None:
            self._native = loader._native.start(*reading.ranks.resolve(), reading.output)
            if reading.progress:
                self._show_progress(self._native)
        batch = self._native.offer(reading.pin)
        if self._bar is not None:
            self._bar.update(self._taken + 1 - self._bar.n)
            if self._bar.n == self._bar.total:
                self._bar.close()
        # No call may follow, since an interrupt can come after any.
        self._taken += 1
        self._native.accepted = True
        return batch

    def _show_progress(self, native: _native.Pass) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(total=native.steps(), desc=f"epoch {native.epoch()}", unit="batch")
        weakref.finalize(self, self._bar.close)
