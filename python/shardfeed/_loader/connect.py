"""`connect`: a loader that reads from servers."""

import os
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from shardfeed import _native
from shardfeed._loader.job import name as job_name
from shardfeed._loader.keywords import hiding_misplaced, refuse_keywords
from shardfeed._loader.loader import Loader
from shardfeed._loader.reading import Reading
from shardfeed._loader.weights import Weights

_Path = str | os.PathLike[str]


@hiding_misplaced
def connect(
    address: str | Sequence[str],
    dataset: str | None = None,
    *,
    batch_size: int | None = 1,
    shuffle: bool = False,
    seed: int = 0,
    weights: Weights | None = None,
    epoch_size: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    tail: Literal["spread", "drop", "pad", "uneven"] | None = None,
    drop_last: bool = False,
    in_order: bool = True,
    queue: str | None = None,
    ack: bool = False,
    job: str | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_skipped: int = 100,
    output: Literal["torch", "numpy"] | None = None,
    pin_memory: bool = False,
    prefetch_next_epoch: bool | None = None,
    progress: bool = False,
    reconnect_timeout: float = 120,
    token: _Path | None = None,
    tls_ca: _Path | None = None,
    tls_cert: _Path | None = None,
    tls_key: _Path | None = None,
    tls_server_name: str | None = None,
    **misplaced: NoReturn,
) -> Loader:
    """Returns a loader for a dataset of `shardfeed serve`, once the dataset is ready.

    Args:
        address: `HOST:PORT` or `unix:PATH`, or a list of them. Every address that a name has is
            used as a replica.
        dataset: Its name. May be left out if the server has only one.
        batch_size: Samples per step and rank. None gives single samples, not collated.
        shuffle: Whether each epoch has an order of its own.
        seed: With the epoch, decides the order and the dataset's random draws.
        weights: The shares of a dataset's parts, by name. Or a dict of such dicts, by the position
            in the run from which each counts.
        epoch_size: Samples in an epoch, over all ranks. Each epoch goes on where the last ended.
        rank: This trainer's share. By default from torch.distributed, else `RANK`, else 0.
        world_size: The number of shares. By default from there too, else `WORLD_SIZE`, else 1.
        tail: What becomes of samples that do not fill a last step. "spread", the default, shares
            them out so that all ranks take equally many steps. "drop" leaves them out. "pad" fills
            the step from the epoch's start. "uneven" gives them to the lowest ranks.
        drop_last: The same as `tail="drop"`.
        in_order: If False, batches come as they finish.
        queue: Loaders that give the same name share one stream, first come first served.
        ack: For a queue. A batch goes to another consumer unless this one asks the same iterator
            for the next, or is closed with no exception under way. A new loop gives back the
            batch that an earlier loop has left.
        job: The name under which the server groups ranks, in its status and for fair shares. By
            default from torchrun's or Slurm's variables, else from torch.distributed's process
            group, else this process's own.
        on_error: "skip" leaves out a sample that raises or keeps killing workers.
        max_skipped: How many samples one pass may leave out.
        output: The type of all arrays. By default "torch" if that is installed, else "numpy".
        pin_memory: Whether to copy tensors to pinned memory. Without an accelerator it only warns.
        prefetch_next_epoch: Whether to start on the next epoch before this one ends. Pass True
            only if nothing that the dataset reads changes between epochs. By default it is done
            for files that no Python code handles.
        progress: Whether to show a progress bar.
        reconnect_timeout: Seconds without a reachable server before `Unavailable` is raised.
        token: The server's token, or the `Path` of a file whose last line it is. By default the
            file that `SHARDFEED_TOKEN_FILE` names, else `SHARDFEED_TOKEN`.
        tls_ca: Use TLS, trusting the authorities in this PEM file. By default `SHARDFEED_TLS_CA`.
        tls_cert: This client's certificate. By default `SHARDFEED_TLS_CERT`.
        tls_key: The key of that certificate. By default `SHARDFEED_TLS_KEY`.
        tls_server_name: The name to expect in the server's certificate, if not the address's. By
            default `SHARDFEED_TLS_SERVER_NAME`.
    """
    refuse_keywords("connect", misplaced)
    reading = Reading(
        batch_size=batch_size,
        shuffle=shuffle,
        seed=seed,
        weights=weights,
        epoch_size=epoch_size,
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
        prefetch_next_epoch=prefetch_next_epoch,
        progress=progress,
        names_its_job=job is None,
    )
    connection = _connection(address, reconnect_timeout, tls_ca, tls_cert, tls_key) | _token(token)
    server_name = tls_server_name or os.getenv("SHARDFEED_TLS_SERVER_NAME") or None
    if tls_server_name and not connection["tls_ca"]:
        raise ValueError("tls_server_name needs tls_ca")
    connection |= {"tls_server_name": server_name, "job": job_name(job), "ack": bool(ack)}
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
