"""The datasets that loaders race over, and how each is read."""

import gzip
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from bench.photos import labels, photos


@dataclass(frozen=True)
class Workload:
    name: str
    # A class or function at the top of a module, so that a server can import it by name.
    build: Callable[[], Any]
    batch_size: int
    shuffle: bool = True
    workers: int = 2
    unit: Literal["samples/s", "rows/s", "GB/s"] = "samples/s"
    # The fields that are the same each time a sample is loaded.
    checked: slice = field(default_factory=lambda: slice(None))
    # A dataset with the same checked fields, where `build`'s is slow to read.
    reference: Callable[[], Any] | None = None


class Fashion(Dataset[tuple[Tensor, int]]):
    """The 60,000 training images of Fashion-MNIST, as they are stored."""

    def __init__(self) -> None:
        self.images = torch.from_numpy(self._read("images-idx3", header=16)).view(-1, 28, 28)
        self.labels: list[int] = self._read("labels-idx1", header=8).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index], self.labels[index]

    @staticmethod
    def _read(part: str, header: int) -> np.typing.NDArray[np.uint8]:
        debian = Path("/usr/share/datasets/fashion-mnist")
        unpacked = Path(__file__).parent.parent / ".venv" / debian.relative_to("/")
        folder = Path(os.getenv("FASHION_MNIST") or (unpacked if unpacked.is_dir() else debian))
        data = gzip.decompress((folder / f"train-{part}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header).copy()


class Large(Dataset[tuple[Tensor, int]]):
    """6,400 views of 512 random images: 308 MB, so that they do not come from a CPU cache."""

    def __init__(self) -> None:
        self.images = torch.rand(512, 3, 224, 224, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return 6400

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index % len(self.images)], index


def tiny() -> TensorDataset:
    values = torch.rand(8000, 2, 3, 5, generator=torch.Generator().manual_seed(0))
    return TensorDataset(values, torch.arange(8000))


class Straggler(Dataset[tuple[Tensor, int]]):
    """Samples that sleep for 1 ms, and one in a hundred, picked at random, for 150 ms."""

    def __init__(self) -> None:
        self.slow = set(random.Random(0).sample(range(3200), 32))

    def __len__(self) -> int:
        return 3200

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        time.sleep(0.15 if index in self.slow else 0.001)
        return _straggler_sample(index)


def _straggler_sample(index: int) -> tuple[Tensor, int]:
    return torch.full((8,), index), index


def _straggler_samples() -> list[tuple[Tensor, int]]:
    return [_straggler_sample(index) for index in range(len(Straggler()))]


TINY = Workload("`tiny`", tiny, batch_size=2)
STRAGGLER = Workload(
    "`straggler`", Straggler, batch_size=16, shuffle=False, workers=8, reference=_straggler_samples
)
JPEG = Workload("`jpeg`", photos, batch_size=64, checked=slice(1, None), reference=labels)
FASHION = Workload("`fashion`", Fashion, batch_size=256)
LARGE = Workload("`large`", Large, batch_size=64, unit="GB/s")
