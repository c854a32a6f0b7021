"""The user's callable as a tokeniser, in the pieces that `python/src/tokenizer.rs` calls."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from shardfeed import _output
from shardfeed._errors import DatasetError
from shardfeed._generators import restore_globals, seed_globals
from shardfeed._worker.identity import Identity
from shardfeed._worker.names import callable_of
from shardfeed._worker.process import part_from_trainer

# Other libraries turn these into labels. To pass over them would train on the prompts.
_LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")


class Tokenizer:
    """`find` gives the callable or its name. It may import for seconds, so it waits for a use."""

    seed, restore = staticmethod(seed_globals), staticmethod(restore_globals)

    def __init__(self, find: Callable[[], Any]) -> None:
        self._find, self._identity = find, Identity()

    @cached_property
    def _callable(self) -> Any:
        return callable_of(self._find())

    def enter_fork(self) -> None:
        part_from_trainer()
        # The pool gives the parallelism, and these libraries' threads do not survive a fork.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if (torch := sys.modules.get("torch")) is not None:
            torch.set_num_threads(1)

    def load(self) -> str:
        """Finds the callable, and returns the library whose arrays its samples hold."""
        assert self._callable is not None
        return _output.choose(None)

    def watch(self) -> None:
        self.load()
        self._identity.watch_files()

    def identify(self) -> str:
        return self._identity.of(self._callable)

    def encode(self, sample: Any) -> tuple[bytes, bytes | None] | None:
        """The ids and the labels as int64."""
        answer = self._callable(sample)
        if answer is None:
            return None
        if not isinstance(answer, Mapping):
            return _integers(answer, "result"), None
        if "input_ids" not in answer:
            raise DatasetError(f"the tokenizer returned {list(answer)}, but no input_ids")
        labels, mask = answer.get("labels"), answer.get("attention_mask")
        for name in (name for name in _LOSS_MASKS if name in answer):
            if labels is None or (np.asarray(labels)[np.asarray(answer[name]) == 0] != -100).any():
                raise DatasetError(
                    f"the tokenizer returned {name}, which would be lost; return labels that are "
                    "-100 where it is 0"
                )
        if mask is not None and not np.all(np.asarray(mask)):
            raise DatasetError("the tokenizer's attention_mask has zeros; turn its padding off")
        ids = _integers(answer["input_ids"], "input_ids")
        return ids, None if labels is None else _integers(labels, "labels")


def of(given: Any) -> Tokenizer:
    return Tokenizer(lambda: given)


def choose(name: str, given: Callable[[], Any]) -> Tokenizer:
    """The option has a name even for an object, which then comes from the recipe."""
    return Tokenizer(given) if name.startswith("python:object:") else of(name)


def _integers(values: Any, what: str) -> bytes:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    # As with `return_tensors`, which makes a batch of one.
    array = array[0] if array.ndim == 2 and len(array) == 1 else array
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise DatasetError(
            f"the tokenizer's {what} must be a list of integers that fit in int32, and not "
            f"{repr(values)[:80]}"
        )
    return array.astype("<i8").tobytes()
