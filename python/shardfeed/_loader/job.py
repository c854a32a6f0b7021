"""The job that this process is a rank of, and whether its ranks agree on what they read."""

import ipaddress
import os
import socket
import sys
import warnings
from collections import Counter
from contextlib import suppress

from shardfeed import _native

# The passes that this process has made as one of several ranks, by the dataset's fingerprint.
_passes: Counter[str] = Counter()


def name(given: str | None) -> str:
    """What a server groups this process under."""
    if given is None:
        return _of_torchrun() or _of_slurm() or f"{socket.gethostname()}/{os.getpid()}"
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


def compare(loader: _native.Loader, current: _native.Pass, is_served: bool) -> None:
    """Has a pass compared with the other ranks', and waits for none of them.

    A server does that for its trainers. Otherwise the first rank leaves its settings in the process
    group's store, where the others find them.
    """
    dataset = loader.fingerprint()
    number = _passes[dataset]
    _passes[dataset] += 1
    own = current.announce(number)
    distributed = sys.modules.get("torch.distributed")
    if is_served or not (
        distributed and distributed.is_available() and distributed.is_initialized()
    ):
        return
    restart = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
    store = distributed.distributed_c10d._get_default_store()
    # The store is in rank 0's process, which may have ended.
    with suppress(RuntimeError):
        first = store.compare_set(f"shardfeed/{restart}/{dataset}/{number}", "", own.hex())
        if text := _native.disagreement(own, bytes.fromhex(first.decode())):
            warnings.warn(text, RuntimeWarning, stacklevel=4)
