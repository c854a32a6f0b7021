"""Fashion-MNIST as an ordinary torch dataset. Nothing here knows of shardfeed."""

import gzip
import os
import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"


class FashionMNIST(Dataset[tuple[Tensor, int]]):
    """Pairs of a uint8 image of 28 by 28 pixels and its class, from 0 to 9."""

    def __init__(self, train: bool, folder: str | None = None) -> None:
        root = Path(folder or os.getenv("FASHION_MNIST") or DEBIAN_FOLDER)
        split = "train" if train else "t10k"
        self.images = read_idx(root / f"{split}-images-idx3-ubyte.gz")
        self.labels = read_idx(root / f"{split}-labels-idx1-ubyte.gz")
        self.train = train

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        return augment(image) if self.train else image, int(self.labels[index])


def read_idx(path: Path) -> Tensor:
    """An idx file of bytes has a magic number, a big-endian size per dimension, and the values."""
    data = bytearray(gzip.decompress(path.read_bytes()))
    dimensions = data[3]
    shape = np.frombuffer(data, ">u4", count=dimensions, offset=4)
    return torch.from_numpy(np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape))


def augment(image: Tensor) -> Tensor:
    """Mirrors half of the images, and shifts each by up to a pixel."""
    if random.random() < 0.5:
        image = image.flip(1)
    return image.roll(torch.randint(-1, 2, (2,)).tolist(), dims=(0, 1))


def train(folder: str | None = None) -> FashionMNIST:
    return FashionMNIST(train=True, folder=folder)


def test(folder: str | None = None) -> FashionMNIST:
    return FashionMNIST(train=False, folder=folder)
