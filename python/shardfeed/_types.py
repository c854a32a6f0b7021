"""Types that cross gRPC as a plain value with a label.

A label is looked up only among the registered types and the few that are built in.
"""

import dataclasses
import functools
import importlib
import json
import pathlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardfeed._errors import Error

_T = TypeVar("_T")
# A name and its details, as in batch.proto.
Label = tuple[str, str]

_INCOMPLETE = "null"
_PATH, _IMAGE, _TV = "pathlib:Path", "PIL.Image:Image", "torchvision.tv_tensors"
_TV_CLASSES = ("BoundingBoxes", "Image", "KeyPoints", "Mask", "Video")
# Nothing that matters to a batch is lost with these.
_LIKE_THEIR_BASE = ("numpy:memmap", "torch.nn.parameter:Parameter")


class _Registered(NamedTuple):
    flatten: Callable[[Any], Any]
    unflatten: Callable[[Any], Any]


_by_class: dict[type, _Registered] = {}
_by_name: dict[str, _Registered] = {}


def register_type(
    cls: type[_T],
    flatten: Callable[[_T], Any] | None = None,
    unflatten: Callable[[Any], _T] | None = None,
) -> type[_T]:
    """Lets instances of a class be part of a served batch. Call it in the server and the trainer.

    It returns the class, so it also works as a decorator.

    Args:
        cls: Its subclasses are not included. A dataclass needs no further argument.
        flatten: Turns an instance into anything that a batch may hold, such as a dict of tensors.
        unflatten: Makes an instance of that again.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not {cls!r}")
    if cls.__module__ == "builtins":
        raise TypeError(f"the built-in type {cls.__name__} cannot be registered")
    if flatten is None and unflatten is None and dataclasses.is_dataclass(cls):
        flatten, unflatten = _fields_of, functools.partial(_from_fields, cls)
    if not (callable(flatten) and callable(unflatten)):
        raise TypeError(
            f"pass both flatten and unflatten for {cls.__name__}; only a dataclass needs neither"
        )
    _by_class[cls] = _by_name[_name_of(cls)] = _Registered(flatten, unflatten)
    return cls


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _fields_of(value: Any) -> dict[str, Any]:
    """With any other attributes, such as those of `__post_init__`."""
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _from_fields(cls: Any, values: Any) -> Any:
    """As unpickling does, it runs neither `__init__` nor `__post_init__` a second time."""
    for field in dataclasses.fields(cls):
        if field.init and field.name not in values:
            raise TypeError(f"the server's class lacks the field {field.name!r}")
    made = cls.__new__(cls)
    for name, value in values.items():
        object.__setattr__(made, name, value)
    return made


def flatten(value: Any, may_pickle: bool) -> tuple[Label, Any] | None:
    """The label and the plain value, or None if it needs no label."""
    if registered := _by_class.get(type(value)):
        return (_name_of(type(value)), ""), registered.flatten(value)
    if (base := _base_array(value)) is not None:
        label = _label_of_array(value)
        return label and (label, base)
    if may_pickle:
        return None
    if isinstance(value, pathlib.Path):
        return (_PATH, ""), str(value)
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return (_IMAGE, ""), _image_fields(value)
    return None


def label_of_stack(first: Any) -> Label | None:
    """As in torch, stacked arrays lose their subclass. A plain tensor still counts as an image."""
    label = _label_of_array(first)
    return None if label is None or label[0] == f"{_TV}:Image" else (label[0], _INCOMPLETE)


def _base_array(value: Any) -> Any:
    torch, numpy = sys.modules.get("torch"), sys.modules["numpy"]
    if torch is not None and isinstance(value, torch.Tensor):
        return value.as_subclass(torch.Tensor)
    return numpy.asarray(value) if isinstance(value, numpy.ndarray) else None


def _label_of_array(array: Any) -> Label | None:
    kind = type(array)
    if kind.__module__.startswith(_TV) and kind.__name__ in _TV_CLASSES:
        details = {name: getattr(part, "name", part) for name, part in vars(array).items()}
        text = json.dumps(details, default=_numbers)
        return f"{_TV}:{kind.__name__}", text
    return None if _name_of(kind) in _LIKE_THEIR_BASE else (_name_of(kind), _INCOMPLETE)


def _numbers(value: Any) -> Any:
    """A canvas's size may hold NumPy's or torch's."""
    return value.tolist()


def _image_fields(image: Any) -> dict[str, Any]:
    fields = {"mode": image.mode, "size": image.size, "pixels": image.tobytes()}
    if image.palette is not None:
        fields["palette"] = image.palette.mode, bytes(image.getpalette(image.palette.mode))
    plain = (str, bytes, int, float)
    fields["info"] = {
        name: value
        for name, value in image.info.items()
        if all(type(part) in plain for part in (value if type(value) is tuple else [value]))
    }
    return fields


def unflatten(name: str, details: str, value: Any) -> tuple[Any, str | None]:
    """The value with its type, or else as it is and with the reason."""
    module, _, short = name.rpartition(":")
    lost = f"has lost its type {short!r}"
    if details == _INCOMPLETE and module == _TV:
        return value, f"{lost} in a stack; wrap it again, or give a collate that does not stack it"
    if details == _INCOMPLETE:
        return value, f"{lost}; call shardfeed.register_type, and do not let it be stacked"
    if registered := _find(name, short):
        try:
            return registered.unflatten(value), None
        except Exception as error:
            raise Error(f"cannot unflatten the {short} of this batch: {error!r}") from error
    try:
        if name == _PATH:
            return pathlib.Path(value), None
        if name == _IMAGE:
            return _image(value), None
        if module == _TV and short in _TV_CLASSES:
            if not hasattr(value, "as_subclass"):
                return value, f'{lost}, which needs output="torch"'
            return _tv_tensor(short, json.loads(details), value), None
    except (ImportError, AttributeError) as error:
        return value, f"{lost}, which this Python lacks: {error}"
    return value, f"{lost}; call shardfeed.register_type for it in the trainer too"


def _find(name: str, short: str) -> _Registered | None:
    """A module has another name where it is the script, so the class's own will do if unique."""
    if name in _by_name or name in (_PATH, _IMAGE) or name.startswith(_TV):
        return _by_name.get(name)
    alike = [known for known in _by_name if known.rpartition(":")[2] == short]
    return _by_name[alike[0]] if len(alike) == 1 else None


def _image(fields: dict[str, Any]) -> Any:
    pillow = importlib.import_module("PIL.Image")
    image = pillow.frombytes(fields["mode"], fields["size"], fields["pixels"])
    if "palette" in fields:
        image.putpalette(fields["palette"][1], fields["palette"][0])
    image.info.update(fields["info"])
    return image


def _tv_tensor(name: str, details: dict[str, Any], tensor: Any) -> Any:
    """The constructors would check it again, and their arguments differ between versions."""
    tv_tensors = importlib.import_module(_TV)
    made = tensor.as_subclass(getattr(tv_tensors, name))
    vars(made).update(details)
    if "format" in details:
        made.format = tv_tensors.BoundingBoxFormat[details["format"]]
    if "canvas_size" in details:
        made.canvas_size = tuple(details["canvas_size"])
    return made
