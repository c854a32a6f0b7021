"""The exceptions. Their attributes live in `__dict__`, so they pickle like any exception."""

import json


class Error(RuntimeError):
    """The base of shardfeed's errors."""

    __module__ = "shardfeed"


class WorkerDied(Error):
    """A worker process ended, or was ended for being stuck.

    It is raised once a sample has used up its retries. `Loader.failures` lists the deaths that
    were survived.
    """

    __module__ = "shardfeed"

    pid: int
    worker: int | None
    """Its place in the pool. None for the pool's template and keeper processes."""
    host: str
    signal: int | None
    signal_name: str | None
    exit_code: int | None
    core_dumped: bool
    out_of_memory: bool
    """True only on evidence. A SIGKILL alone is none."""
    timed_out: bool
    sample: int | None
    """The dataset index that it was loading."""
    file: str | None
    """The file that it was reading, in a source made of files."""
    shard: int | None
    """The serial number of the work that it held."""
    attempts: int
    """How many workers the sample has cost. 0 if this death was not held against it."""
    stack: str
    """The Python stack, innermost frame last. Empty if there was no time to write it."""
    stderr: str
    """The last lines that it wrote there."""
    hint: str
    """What to do about it. May be empty."""


class SampleError(Error):
    """The dataset's code raised an exception, or returned something that cannot be sent."""

    __module__ = "shardfeed"

    sample: int | None
    """The dataset index. None if no one sample is to blame, as when `collate` raises."""
    file: str | None
    type: str
    """The original exception's class, with its module unless it is built in."""
    message: str
    traceback: str


class DatasetError(Error):
    """The dataset does not exist on the server, or cannot be built."""

    __module__ = "shardfeed"


class StateMismatch(Error):
    """The dataset, seed or shuffle is not that of the saved state, or of the earlier batches."""

    __module__ = "shardfeed"


class Unavailable(Error):
    """No server could be reached, or the process that held a queue has gone."""

    __module__ = "shardfeed"


class Unauthenticated(Error):
    """The server does not trust this client, or this client does not trust the server."""

    __module__ = "shardfeed"


def make(name: str, text: str, attributes: str) -> Error:
    """For the native code, which gives the attributes as JSON."""
    error: Error = globals()[name](text)
    vars(error).update(json.loads(attributes) or {})
    return error
