"""The rare cases of collation, for which the native code calls back into Python.

A column is the values that one field has in a batch's samples.
"""

import importlib.util
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_NUMBERS = (int, float, np.number, np.bool_)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def plain(array: Any) -> Any:
    """The same values in main memory, in row-major order, in this machine's byte order."""
    if not _is_tensor(array):
        return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
    torch = sys.modules["torch"]
    if array.is_nested or array.layout != torch.strided:
        raise TypeError("a sparse or nested tensor cannot be sent; make it dense")
    tensor = array.detach().as_subclass(torch.Tensor).cpu()
    return tensor.resolve_conj().resolve_neg().contiguous()


def stack(column: list[Any]) -> Any:
    """Collates NumPy scalars, mixed types and unknown types."""
    first = column[0]
    if isinstance(first, np.generic) and len(set(map(type, column))) == 1:
        return np.array(column)
    if len(set(map(_likeness, column))) > 1:
        raise ValueError("the samples are not alike")
    numeric = isinstance(first, (*_NUMBERS, np.ndarray))
    # Only torch knows how it promotes mixed types, and which types the user has taught it.
    if "torch" in sys.modules or (numeric and importlib.util.find_spec("torch")):
        from torch.utils.data import default_collate

        if isinstance(first, np.ndarray):
            column = [plain(item) for item in column]
        return default_collate(column)
    if not numeric:
        raise TypeError(f"{_likeness(first)} cannot be collated; return arrays, or give a collate")
    stacked = np.stack(column)
    return (
        stacked.astype(np.float32) if isinstance(first, int) and stacked.dtype == float else stacked
    )


def _likeness(value: Any) -> str:
    """What values must have in common to be collated."""
    if isinstance(value, np.ndarray) or (_is_tensor(value) and not value.is_nested):
        return f"an array of shape {list(value.shape)}" if value.shape else "a number"
    if isinstance(value, _NUMBERS):
        return "a number"
    if isinstance(value, Mapping):
        return f"a mapping of {', '.join(sorted(map(repr, value)))}"
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return f"a sequence of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def explain(column: list[Any], cause: BaseException) -> tuple[BaseException, tuple[int, bool]]:
    """The error to report, the offset of the sample to blame, and whether to allow skipping it."""
    likenesses = [_likeness(value) for value in column]
    usual, count = Counter(likenesses).most_common(1)[0]
    if count == len(column):
        huge = (i for i, n in enumerate(column) if isinstance(n, int) and not -(2**63) <= n < 2**63)
        offset = next(huge, None)
        return cause, (offset or 0, offset is not None or len(column) == 1)
    # If every sample is different, they all need padding, and none of them is bad.
    odd = likenesses.index("None") if "None" in likenesses else None
    skippable = odd is not None or 2 * count > len(column)
    if odd is None:
        odd = next(offset for offset, likeness in enumerate(likenesses) if likeness != usual)
    other = usual if usual != likenesses[odd] else next(x for x in likenesses if x != usual)
    error = ValueError(
        f"it has {likenesses[odd]} where others in its batch have {other}; make them alike, or "
        "give a collate that can join them"
    )
    return error, (odd, skippable)
