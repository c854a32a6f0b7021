"""Lightning reads a loader that has no length one batch ahead, and begins before it sets the epoch.

It tells the loader neither, so the loader looks at who is calling it.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Resuming(NamedTuple):
    epoch: int
    """The one that Lightning is about to set."""
    is_mid_epoch: bool


def reads_ahead(is_own: Callable[[Any], bool]) -> bool:
    """Whether the caller will hold each batch back until it has the next. Call it from `next`."""
    fetcher = _caller("loops.fetchers", "__next__")
    if getattr(fetcher, "prefetch_batches", 0) != 1 or fetcher.length is not None:
        return False
    return any(map(is_own, fetcher.combined_loader.flattened))


def resuming() -> Resuming | None:
    """Set if the batch that is read ahead now is the first after a checkpoint.

    From a checkpoint of an epoch's last step, Lightning would count that epoch as done, and then
    take the next for done as well, with none of its batches read. So it is told to expect more of
    the saved epoch, finds its end, and goes on as an unbroken run does.
    """
    if (loop := resuming_loop()) is None:
        return None
    epochs = loop.epoch_progress.current
    is_mid_epoch = loop.restarting and epochs.processed < epochs.started
    if is_mid_epoch:
        loop.epoch_loop.batch_progress.is_last_batch = False
    return Resuming(epochs.processed, is_mid_epoch)


def resuming_loop() -> Any:
    """Set while Lightning makes its first iterator after a checkpoint, before it sets the epoch."""
    loop = _caller("loops.fit_loop", "setup_data")
    return None if loop is None or loop.trainer.ckpt_path is None else loop


def was_at_last_batch(loop: Any) -> bool:
    """With `limit_train_batches`, that need not be the loader's last."""
    return bool(loop.epoch_loop.batch_progress.is_last_batch)


def asks_beyond_last_batch() -> bool:
    """From a checkpoint of an epoch's last step, Lightning 2.4 asks for one more batch of it."""
    loop = _caller("loops.training_epoch_loop", "advance")
    if loop is None or not (loop.restarting and loop.batch_progress.is_last_batch):
        return False
    # A training step or a callback may read a loader of its own.
    return _caller("loops.fetchers", "__next__") is loop.trainer.fit_loop._data_fetcher


def _caller(module: str, method: str) -> Any:
    """The nearest object of Lightning's that is in this method."""
    names = [f"{package}.{module}" for package in _PACKAGES if package in sys.modules]
    frame: FrameType | None = sys._getframe() if names else None
    while frame is not None:
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") in names:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
