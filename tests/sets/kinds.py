"""One dataset for each kind of value. A case's samples are `make(0)`, `make(1)` and so on."""

import collections
import enum
import types
import warnings

import ml_dtypes
import numpy as np
import torch
from torchvision import tv_tensors
from transformers import BatchEncoding

warnings.filterwarnings("ignore", "ComplexHalf")

Point = collections.namedtuple("Point", "x name")
Colour = enum.IntEnum("Colour", "RED GREEN BLUE BLACK")

TORCH_TYPES = [
    *["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"],
    *["float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"],
    *["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"],
]
NUMPY_TYPES = "?bBhHiIlLqefdFD"


def grid(i):
    return torch.arange(i, i + 6.0).reshape(2, 3)


CASES = {
    "torch types": lambda i: [grid(i).to(getattr(torch, name)) for name in TORCH_TYPES],
    "numpy types": lambda i: [grid(i).numpy().astype(code) for code in NUMPY_TYPES],
    "numpy scalars": lambda i: [np.dtype(code).type(i) for code in "?bBhilefdFD"],
    "python scalars": lambda i: (i, i / 3, i % 2 == 0, -(2**63), float("inf"), Colour(i + 1)),
    "mixed scalars": lambda i: ([1, 2.5, 3, 4][i], [0.5, 1, True, 2][i], [True, 2, 3, 4][i]),
    "mixed types": lambda i: grid(i).to([torch.int32, torch.float32][i % 2]),
    "scalar arrays": lambda i: (torch.tensor(i), np.array(i / 2)),
    "empty": lambda i: (torch.zeros(0), np.zeros((3, 0)), "", b"", [], {}),
    "strided": lambda i: (grid(i).T, grid(i)[:, ::2], grid(i).numpy().T, grid(i)[0].expand(4, 3)),
    "offsets": lambda i: (grid(i)[1], grid(i)[1:, 1:], grid(i)[:, 1:2].T[:, :1], grid(i)[2:].T),
    "lazy views": lambda i: ((grid(i) * 1j).conj(), (grid(i)[0, :1] * 1j).conj().imag),
    "subclasses": lambda i: (torch.nn.Parameter(grid(i)).detach(), tv_tensors.Image(grid(i))),
    "large": lambda i: (torch.full((700, 1000), i), i),
    "nested": lambda i: {"a": [i, (i, {"b": grid(i)})], 7: Point(grid(i), f"p{i}"), None: (1,)},
    "text": lambda i: (f"naïve 語 🙂\0{i}", {"path": f"caf\udce9-{i}"}, bytes([i, 255])),
    "bare text": lambda i: f"sample {i}",
    "mappings": lambda i: collections.OrderedDict(z=i, a=types.MappingProxyType({"k": i})),
    "encoding": lambda i: BatchEncoding({"input_ids": torch.tensor([i, 5]), "mask": [1, i]}),
}

# What torch's own collation refuses, with what is to arrive in NumPy for one sample.
BEYOND_TORCH = {
    "big-endian": (lambda i: np.arange(3, dtype=">i4") + i, np.int32),
    "reversed": (lambda i: np.arange(3.0)[::-1] + i, np.float64),
    "long double": (lambda i: np.arange(3, dtype=np.longdouble) / 3 + i, np.longdouble),
    "ml_dtypes": (lambda i: (np.arange(3) + i).astype(ml_dtypes.bfloat16), ml_dtypes.bfloat16),
}

SINGLE = (None, 3, 2.5, True, "é", b"\xff", [1, (2, {"k": None})], Point(1, "p"), {(1, 2): 3})

NAMES = [*CASES, *BEYOND_TORCH]
MAKERS = [*CASES.values(), *(make for make, _ in BEYOND_TORCH.values())]


class Kinds:
    """Batch n of size 4 is case n. After those come `SINGLE`, and a list nested too deeply."""

    def __len__(self):
        return 4 * len(MAKERS) + 2

    def __getitem__(self, index):
        if index < 4 * len(MAKERS):
            return MAKERS[index // 4](index % 4)
        endless = []
        endless.append(endless)
        return SINGLE if index == 4 * len(MAKERS) else endless


def of_an_older_torch():
    del torch.Tensor.__dlpack_c_exchange_api__
    return Kinds()
