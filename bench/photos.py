"""An `ImageFolder` of made-up JPEG photos, with the usual training transforms."""

from typing import Any

import numpy as np
from PIL import Image

from bench import DATA

FOLDER = DATA / "photos"
COUNT, CLASSES, SIZE = 2000, 100, (500, 375)


def photos() -> Any:
    from torchvision import datasets, transforms

    if not FOLDER.exists():
        _write()
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    return datasets.ImageFolder(FOLDER, transforms.Compose(steps))


def labels() -> list[tuple[None, int]]:
    """The samples of `photos`, with no image decoded."""
    return [(None, label) for label in photos().targets]


def _write() -> None:
    """Coarse shapes under fine grain, which compress about as well as photos do."""
    chance, draft = np.random.default_rng(0), FOLDER.with_suffix(".draft")
    grain = chance.integers(0, 32, (SIZE[1], SIZE[0], 3), np.uint8)
    for number in range(COUNT):
        coarse = Image.fromarray(chance.integers(0, 224, (24, 32, 3), np.uint8))
        pixels = np.asarray(coarse.resize(SIZE, Image.Resampling.BILINEAR)) + grain
        path = draft / f"{number % CLASSES:03}" / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, quality=90)
    draft.rename(FOLDER)
