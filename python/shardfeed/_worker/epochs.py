"""Makes a dataset's `set_epoch` independent of the epochs that a worker has seen before."""

from typing import Any

import numpy as np


class EpochAttributes:
    """The attributes that `set_epoch` names, as they were when the dataset was built.

    A `set_epoch` that shuffles a list in place would otherwise give a new worker another order than
    an old one, and so repeat some samples and lose others.
    """

    def __init__(self, dataset: Any) -> None:
        self._attributes = getattr(dataset, "__dict__", {})
        values = named_by(dataset, "set_epoch")
        self._kept = [(name, value, _contents(value)) for name, value in values.items()]

    def restore(self) -> None:
        for name, value, contents in self._kept:
            self._attributes[name] = value
            # Writing an array that has not changed would copy it into every worker.
            if contents is not None and (isinstance(value, list) or (value != contents).any()):
                value[:] = contents


def named_by(dataset: Any, method: str) -> dict[str, Any]:
    """The attributes whose names occur in one of the dataset's methods."""
    code = getattr(getattr(type(dataset), method, None), "__code__", None)
    attributes = getattr(dataset, "__dict__", {})
    return {
        name: attributes[name] for name in (code.co_names if code else ()) if name in attributes
    }


def _contents(value: Any) -> Any:
    """A copy of what could be an order: a list, or an array or tensor of one dimension."""
    if isinstance(value, list) or (type(value) is np.ndarray and value.ndim == 1):
        return value.copy() if isinstance(value, list) or value.flags.writeable else None
    is_tensor = type(value).__module__ == "torch" and getattr(value, "ndim", None) == 1
    return value.clone() if is_tensor else None
