"""Python values as JSON text, for states that go to a trainer and come back.

Reading one runs none of the user's code, so it may come from anywhere.
"""

import base64
import collections
import json
import pathlib
import sys
from typing import Any

import numpy as np

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}


class NotPlain(Exception):
    pass


def dumps(value: Any, objects: bool = False) -> str:
    """With `objects`, it also takes instances that are no more than their attributes."""
    try:
        return json.dumps(_encode(value, objects), separators=(",", ":"))
    except (RecursionError, TypeError, ValueError) as error:
        raise NotPlain(error) from None


def loads(text: str | bytes, objects: bool = False) -> Any:
    try:
        return json.loads(text, object_hook=lambda tagged: _decode(tagged, objects))
    except Exception as error:
        raise NotPlain(error) from None


def _encode(value: Any, objects: bool) -> Any:
    """Each JSON object has one key, which names a type."""
    kind, torch = type(value), sys.modules.get("torch")
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        # A generator's state is hundreds of numbers.
        return value if {*map(type, value)} <= {int} else [_encode(item, objects) for item in value]
    if kind in _SEQUENCES.values():
        return {kind.__name__: _encode(list(value), objects)}
    if kind in _MAPPINGS.values():
        return {kind.__name__: [_encode(list(pair), objects) for pair in value.items()]}
    if kind is collections.deque:
        return {"deque": [_encode(list(value), objects), value.maxlen]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is pathlib.PosixPath:
        return {"path": str(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        parts = [value.dtype.str, list(value.shape), _encode(value.tobytes(), objects)]
        return {"array" if kind is np.ndarray else "scalar": parts}
    if torch is not None and kind is torch.Tensor and value.is_cpu and not value.requires_grad:
        return {"tensor": _encode(value.numpy(), objects)}
    if objects and _is_simple(kind) and _find(kind.__module__, kind.__qualname__) is kind:
        return {"object": [kind.__module__, kind.__qualname__, _encode(vars(value), objects)]}
    raise NotPlain(kind.__name__)


def _decode(tagged: dict[str, Any], objects: bool) -> Any:
    ((tag, content),) = tagged.items()
    match tag:
        case "deque":
            return collections.deque(*content)
        case "bytes":
            return base64.b64decode(content)
        case "path":
            return pathlib.Path(content)
        case "array" | "scalar":
            dtype, shape, data = content
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if tag == "array" else array[()]
        case "tensor":
            import torch

            return torch.from_numpy(content)
        case "object" if objects and _is_simple(kind := _find(content[0], content[1])):
            made = object.__new__(kind)
            vars(made).update(content[2])
            return made
    return (_SEQUENCES | _MAPPINGS)[tag](content)


def _find(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _is_simple(kind: Any) -> bool:
    special = {"__new__", "__del__", "__slots__", "__reduce__", "__reduce_ex__", "__getstate__"}
    is_python_class = isinstance(kind, type) and "__dict__" in dir(kind)
    return is_python_class and not any(special & {*vars(base)} for base in kind.__mro__[:-1])
