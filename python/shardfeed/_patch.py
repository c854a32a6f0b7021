"""`patch`: shardfeed's workers for loaders that somebody else makes.

`--patch` calls it from inside `import torch`, so the iterators are imported only when needed.
"""

import functools
import os
import sys
import warnings
from types import FrameType
from typing import Any, Literal

from shardfeed._dataloader.options import Options


class Patch:
    """Undoes a patch when it is called, by `undo`, or at the end of a `with` block."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def undo(self) -> None:
        """Iterators that exist keep their workers. A second call does nothing."""
        if self in _patches:
            _patches.remove(self)
            if not _patches:
                _loader_class()._get_iterator = _originals.pop()

    __call__ = undo

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


# Those in force. The options of the latest count.
_patches: list[Patch] = []
_originals: list[Any] = []


def patch(
    *,
    retries: int = 2,
    sample_timeout: float | str | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_skipped: int = 100,
) -> Patch:
    """Gives every torch `DataLoader` that has workers those of `shardfeed.DataLoader`, from now on.

    The keywords are those of `shardfeed.DataLoader`. It returns a handle that undoes the patch.
    """
    made = Patch(Options(retries, sample_timeout, on_error, max_skipped).checked())
    if not _patches:
        kind = _loader_class()
        _originals.append(kind._get_iterator)
        kind._get_iterator = _in_place_of(kind._get_iterator)
        _watch_forks()
    _patches.append(made)
    return made


def current_options() -> Options | None:
    return _patches[-1]._options if _patches else None


def _loader_class() -> Any:
    from torch.utils.data import DataLoader

    return DataLoader


def _in_place_of(original: Any) -> Any:
    @functools.wraps(original)
    def get_iterator(loader: Any) -> Any:
        if (options := current_options()) is None or loader.num_workers == 0:
            return original(loader)
        from shardfeed._dataloader.dataloader import make_iterator
        from shardfeed._dataloader.record import Record

        return make_iterator(loader, Record(is_patched=True), options)

    return get_iterator


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_warn_of_own_iterator)


def _warn_of_own_iterator() -> None:
    """A subclass that makes its own iterator never calls us, but it forks its workers."""
    frame: FrameType | None = sys._getframe(1) if _patches else None
    is_starting = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        # In a worker of either kind, the frames of its parent lie beyond these.
        if module.startswith("shardfeed.") or frame.f_code.co_name == "_worker_loop":
            return
        is_starting |= module == "multiprocessing.process"
        if is_starting and frame.f_code.co_name in ("_get_iterator", "__iter__"):
            loader = frame.f_locals.get("self")
            if isinstance(loader, _loader_class()) and loader.num_workers > 0:
                _warn_once(type(loader).__name__, _patches[0])
                return
        frame = frame.f_back


@functools.lru_cache(maxsize=64)
def _warn_once(kind: str, _while: Patch) -> None:
    warnings.warn(
        f"{kind} makes an iterator of its own, so shardfeed.patch leaves it alone, and "
        "the death of one of its workers still ends the run",
        stacklevel=1,
    )
