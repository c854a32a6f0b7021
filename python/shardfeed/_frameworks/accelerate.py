"""Accelerate's `prepare` leaves a `Loader` as it is, and knows nothing of its epochs or ranks."""

import sys
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any


class Epoch:
    """Tells `accumulate` which step is the last, as a prepared loader does."""

    # Of `gather_for_metrics`: nothing is known of any padding.
    remainder = -1

    def __init__(self, state: Any, is_over: Callable[[], bool]) -> None:
        self._is_over = weakref.WeakMethod(is_over)
        self._state = state
        state._add_dataloader(self)

    @property
    def end_of_dataloader(self) -> bool:
        is_over = self._is_over()
        return is_over is not None and is_over()

    def end(self) -> None:
        if self in self._state.dataloader_references:
            self._state._remove_dataloader(self)


def begin_epoch(is_over: Callable[[], bool]) -> Epoch | None:
    """None unless gradients are being accumulated. `is_over` is a method of the pass."""
    kind = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    if kind is None or not kind._shared_state or kind().num_steps == 1:
        return None
    return Epoch(kind(), is_over)


def warn_of_scheduler(ranks: int) -> None:
    """A prepared scheduler takes a step for each process, since it expects unsplit lengths."""
    kind = getattr(sys.modules.get("accelerate.scheduler"), "AcceleratedScheduler", None)
    frame: FrameType | None = sys._getframe() if kind is not None and ranks > 1 else None
    while frame is not None:
        for value in list(frame.f_locals.values()):
            if type(value) is kind and value.step_with_optimizer and not value.split_batches:
                warnings.warn(
                    f"Accelerate advances a prepared scheduler {ranks} times in each step, but "
                    "len(loader) counts the steps of one rank, so a schedule of that length ends "
                    f"{ranks} times too early; leave the scheduler out of prepare, and step it "
                    "when accelerator.sync_gradients is true",
                    stacklevel=4,
                )
                return
        frame = frame.f_back
