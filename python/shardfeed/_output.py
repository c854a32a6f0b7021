"""The types in which batches reach the trainer."""

import collections
import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable
from typing import Any

from shardfeed._arguments import choice
from shardfeed._errors import Error

# The types that NumPy itself lacks, each with one of its size.
_STAND_INS = {"bfloat16": "int16", "complex32": "int32"}


def choose(output: str | None) -> str:
    has_torch = sys.modules.get("torch") is not None or importlib.util.find_spec("torch")
    if output is None:
        return "torch" if has_torch else "numpy"
    if choice("output", output, "torch", "numpy") == "torch" and not has_torch:
        raise ValueError('output="torch" needs torch, which is not installed')
    return output


def carrier(name: str, output: str) -> tuple[Any, Callable[[Any], Any] | None]:
    """The NumPy type to hold a tensor's bytes in, and what then makes the result of the array."""
    import numpy as np

    stand_in = "uint8" if name.startswith(("float8_", "float4_")) else _STAND_INS.get(name)
    if output == "torch" and name not in ("float128", "complex256"):
        import torch

        if stand_in is None:
            return np.dtype(name), torch.from_numpy
        if not hasattr(torch, name):
            raise Error(f"the batch holds {name}, which torch {torch.__version__} does not have")
        dtype = getattr(torch, name)
        return np.dtype(stand_in), lambda array: torch.from_numpy(array).view(dtype)
    if stand_in is None:
        return np.dtype(name), None
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name)), None
    except (ImportError, AttributeError):
        raise Error(
            f"the batch holds {name}, which NumPy does not have; install ml_dtypes if that has it, "
            'or use output="torch"'
        ) from None


def named_tuple(module: str, name: str, fields: tuple[str, ...], items: list[Any]) -> Any:
    """Uses the trainer's own class if it is loaded. Nothing is imported, and none of it is run."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if not is_tuple or getattr(found, "_fields", None) != fields:
        found = _look_alike(name.rpartition(".")[2], fields)
    return tuple.__new__(found, items)


@functools.lru_cache(maxsize=256)
def _look_alike(name: str, fields: tuple[str, ...]) -> Any:
    # `namedtuple` accepts only identifiers, so nothing from the network becomes code.
    made: Any = collections.namedtuple("Batch", fields, rename=True)  # type: ignore[misc]
    made.__name__ = made.__qualname__ = name
    return made


def can_pin(output: str) -> bool:
    """Whether there is a device to pin memory for."""
    if output != "torch":
        raise ValueError('pin_memory=True needs output="torch"')
    import torch

    if getattr(torch, "accelerator", torch.cuda).is_available():
        return True
    warnings.warn("pin_memory=True has no effect without an accelerator", stacklevel=4)
    return False
