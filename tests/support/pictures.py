"""Images for the tests, and what Pillow makes of them."""

import functools
import io

import numpy as np
import pytest
from formats import write
from harness import ROOT
from PIL import Image


def photographs():
    """Debian's wallpapers: real files, from several programs, most of them progressive."""
    found = sorted((ROOT / ".venv/usr/share/backgrounds").glob("*.jpg"))
    return found or pytest.skip("tests/setup has not unpacked the photographs")


@functools.cache
def photograph(size=(203, 151)):
    with Image.open(next(it for it in photographs() if it.name.startswith("Dragonfly"))) as image:
        image.draft("RGB", size)
        return image.resize(size)


def noise(size=(203, 151), seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def saved(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def by_pillow(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def difference(tensor, image):
    """The mean, in levels."""
    expected = np.asarray(image).transpose(2, 0, 1).astype(int)
    assert tuple(tensor.shape) == expected.shape
    return np.abs(np.asarray(tensor) - expected).mean()


def write_folder(folder, count=12, classes=("cat", "dog", "eel")):
    """Each image is noise of its own, and has a size of its own."""
    for number in range(count):
        data = saved(noise((40 + number, 30), number), quality=90)
        write(folder / classes[number * len(classes) // count] / f"{number:03}.jpg", data)
    return folder
