"""`load`: a loader with a service of its own."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

from shardfeed import _native
from shardfeed._loader import Loader
from shardfeed._reading import Reading
from shardfeed._recipe import Recipe, is_factory, is_iterable
from shardfeed._relay import Relay, has_threads
from shardfeed._service import Service


def load(
    source: Any,
    *,
    workers: int | None = None,
    retries: int = 2,
    sample_timeout: float | str | None = "2m",
    worker_memory: int | str | None = None,
    start: Literal["auto", "fork", "spawn"] = "auto",
    version: str | None = None,
    args: Mapping[str, Any] | None = None,
    collate: str | Callable[[list[Any]], Any] | None = None,
    transform: str | Callable[[Any], Any] | None = None,
    lanes: int | None = None,
    **options: Any,
) -> Loader:
    """Returns a loader whose workers belong to this process, and end with it.

    Args:
        source: A dataset, a callable that returns one, or the name of either, as for
            `shardfeed serve`.
        workers: The pool's size. By default, the CPUs allowed to this process.
        retries: Further tries of a sample whose worker died.
        sample_timeout: Seconds, or a time such as "30s", after which a stuck worker is replaced.
        worker_memory: Bytes, or a size such as "2GiB", above which a worker is recycled.
        start: "spawn" gives each worker a dataset of its own making, in a new interpreter.
        version: Your label for the data. A saved state fits only the same label.
        args: Keywords for a callable source.
        collate: Makes a batch of a list of samples. By default, as torch does it.
        transform: Is applied to each sample.
        lanes: The number of processes among which an iterable dataset is split.
        options: The keywords of `connect`, but for those of the connection and `queue`.
    """
    if options.get("queue") is not None:
        raise ValueError(
            "a queue needs a server that its consumers share; see connect and DataQueue"
        )
    reading = Reading(**options)
    settings = {
        "workers": workers,
        "retries": retries,
        "sample_timeout": "none" if sample_timeout is None else sample_timeout,
        "worker_memory": worker_memory,
        "start": start,
        "version": version,
        "args": json.loads(json.dumps(dict(args or {}), default=_stand_in), parse_constant=str),
        "collate": _name(collate),
        "transform": _name(transform),
        "lanes": lanes,
    }
    recipe = Recipe(_absolute(source), dict(args or {}), _absolute(collate), _absolute(transform))
    name = _name(source).rpartition(":")[2]
    parts = (recipe.source, recipe.collate, recipe.transform)
    # What is only named is imported in a new interpreter, so that it is built as a server would.
    spawn = start == "spawn" or all(isinstance(part, str | None) for part in parts)
    if not isinstance(source, str) and not is_factory(source):
        if is_iterable(source) and has_threads(source):
            recipe.source, spawn = Relay(source), False
            settings.update(lanes=lanes or 1, start="fork")
        elif start == "auto":
            settings["start"] = "fork"
    service = Service(name, recipe, settings, spawn=spawn)
    return Loader(_native.Loader.embed(service.native, reading.options), reading, service)


def _name(thing: Any) -> Any:
    if thing is None or isinstance(thing, str):
        return thing
    return f"python:object:{getattr(thing, '__name__', type(thing).__name__)}"


def _absolute(thing: Any) -> Any:
    """A name with its file's path made absolute. Any other object stays as it is."""
    if not isinstance(thing, str | os.PathLike):
        return thing
    scheme, _, rest = os.fspath(thing).partition(":")
    place, _, attribute = rest.rpartition(":")
    if scheme != "python" or not place or not attribute:
        raise ValueError(
            f"{thing!r} is neither python:path/to/file.py:name nor python:package.module:name"
        )
    is_file = place.endswith(".py") or "/" in place
    return f"python:{os.path.abspath(place) if is_file else place}:{attribute}"


def _stand_in(value: Any) -> str:
    """For the fingerprint, in place of an argument that JSON cannot hold."""
    return os.fspath(value) if isinstance(value, os.PathLike) else type(value).__name__
