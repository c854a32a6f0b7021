"""Values that a batch's tree cannot hold, between a trainer and the workers that it has started.

Nothing here is ever applied to what comes over gRPC.
"""

import io
import pickle
import sys
from typing import Any

import numpy as np


class _Tensors:
    """Keeps the contents of tensors out of the pickle, so that they are copied only once."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or type(value) is not torch.Tensor or not _is_dense(torch, value):
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)
        # In the order of its strides, so that a layout such as channels_last is kept.
        order = sorted(range(value.dim()), key=value.stride, reverse=True)
        stored = value.resolve_conj().resolve_neg().permute(order).contiguous()
        raw = stored.as_strided([stored.numel()], [1]).view(torch.uint8).numpy()
        return _tensor, (raw, value.dtype, tuple(stored.shape), np.argsort(order).tolist())


def _is_dense(torch: Any, tensor: Any) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad or vars(tensor)
    return tensor.is_cpu and tensor.layout == torch.strided and not special and tensor.numel() > 0


def _tensor(raw: Any, dtype: Any, shape: tuple[int, ...], order: list[int]) -> Any:
    return sys.modules["torch"].from_numpy(raw).view(dtype).view(shape).permute(order)


_pickler: Any = type("Pickler", (_Tensors, pickle.Pickler), {})


def pickle_classes_by_value() -> None:
    """For a worker that is no fork of the trainer, and got the classes of `__main__` that way."""
    import cloudpickle

    global _pickler
    _pickler = type("Pickler", (_Tensors, cloudpickle.Pickler), {})


def pack(value: Any) -> tuple[bytes, list[Any]]:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _pickler(file, 5, buffer_callback=buffers.append).dump(value)
    return file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def unpack(data: bytes, buffers: list[Any]) -> Any:
    return pickle.loads(data, buffers=buffers)


def unpack_keys(data: bytes, wanted: list[int]) -> Any:
    """The keys whose numbers are wanted. If all are, they come in the sampler's own container."""
    numbers, keys = pickle.loads(data)
    if len(wanted) == len(numbers):
        return keys
    return [key for number, key in zip(numbers, keys, strict=True) if number in wanted]
