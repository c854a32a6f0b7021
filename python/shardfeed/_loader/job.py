"""The job that this process is a rank of, and whether its ranks agree on what they read."""

import ipaddress
import os
import socket
import sys
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any

from shardfeed import _native

# The passes that this process has made as one of several ranks, by the dataset's fingerprint.
_passes: Counter[str] = Counter()
# The loader and the epoch of the latest of them, unless it has ended.
_unfinished: dict[str, tuple[int, int]] = {}


def name(given: str | None) -> str:
    """What a server groups this process under."""
    if given is None:
        return _of_torchrun() or _of_slurm() or _of_group() or _of_process()
    if not isinstance(given, str):
        raise TypeError(f"job must be a string, not {type(given).__name__}")
    if not 1 <= len(given.encode()) <= 256:
        raise ValueError(f"job must have 1 to 256 bytes, not {len(given.encode())}")
    return given


def _of_torchrun() -> str | None:
    run_id = os.getenv("TORCHELASTIC_RUN_ID")
    if run_id and run_id != "none":
        return run_id[:64]
    host, port = os.getenv("MASTER_ADDR"), os.getenv("MASTER_PORT")
    if not (host and port):
        return None
    # Jobs on different machines may each meet at their own loopback address.
    return f"{socket.gethostname() if _is_loopback(host) else host}:{port}"[-64:]


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _of_slurm() -> str | None:
    job, step = os.getenv("SLURM_JOB_ID"), os.getenv("SLURM_STEP_ID")
    return job and (f"slurm-{job}.{step}" if step else f"slurm-{job}")


def _of_group() -> str | None:
    store = _store()
    # The store is in rank 0's process, which may have ended.
    with suppress(RuntimeError):
        return None if store is None else _first_name_in(store)
    return None


@cache
def _first_name_in(store: Any) -> str:
    return str(store.compare_set("shardfeed/job", "", _of_process()).decode())


def _of_process() -> str:
    return f"{socket.gethostname()}/{os.getpid()}"


def _store() -> Any:
    """That of the process group, if one has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.distributed_c10d._get_default_store()
    return None


def note_end(loader: _native.Loader) -> None:
    _unfinished.pop(loader.fingerprint(), None)


def compare(loader: _native.Loader, current: _native.Pass, is_served: bool) -> None:
    """Has a pass compared with the other ranks', and waits for none of them.

    A server does that for its trainers. Otherwise the first rank leaves its settings in the process
    group's store, where the others find them.
    """
    dataset, this = loader.fingerprint(), (id(loader), current.epoch())
    # One rank alone may look at some batches of an epoch before all of them start it.
    if _unfinished.get(dataset) != this:
        _passes[dataset] += 1
    _unfinished[dataset], number = this, _passes[dataset] - 1
    own = current.announce(number)
    if is_served or (store := _store()) is None:
        return
    restart = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
    # The store is in rank 0's process, which may have ended.
    with suppress(RuntimeError):
        first = store.compare_set(f"shardfeed/{restart}/{dataset}/{number}", "", own.hex())
        if text := _native.disagreement(own, bytes.fromhex(first.decode())):
            warnings.warn(text, RuntimeWarning, stacklevel=4)
