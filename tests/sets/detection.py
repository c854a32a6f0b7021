"""Samples of types that a batch holds only with a label."""

import dataclasses
from pathlib import Path

import numpy as np
import shardfeed
import torch
from PIL import Image
from torchvision import tv_tensors


@shardfeed.register_type
@dataclasses.dataclass(frozen=True, slots=True)
class Annotation:
    boxes: tv_tensors.BoundingBoxes
    source: Path
    area: float = dataclasses.field(init=False, default=1.5)


class Span:
    def __init__(self, first, last):
        self.first, self.last = first, last


shardfeed.register_type(Span, lambda span: (span.first, span.last), lambda ends: Span(*ends))


class Endless:
    pass


shardfeed.register_type(Endless, lambda it: it, lambda it: it)
endless = [Endless()]


class Tagged(torch.Tensor):
    pass


def picture(mode):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    image = Image.fromarray(pixels).convert(mode)
    image.info["transparency" if mode == "P" else "dpi"] = 3 if mode == "P" else (72, 72)
    return image


MODES = ["1", "L", "P", "RGB", "RGBA", "CMYK", "I", "F", "I;16"]


def boxes(index):
    size = (np.int64(9), 12)
    return tv_tensors.BoundingBoxes([[1, 1, 3, index + 2]], format="XYWH", canvas_size=size)


class Scenes:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {
            "image": tv_tensors.Image(torch.arange(324).view(3, 9, 12) + index),
            "mask": tv_tensors.Mask(torch.arange(108).view(9, 12) % (index + 2)),
            "boxes": boxes(index),
        }


class Everything(Scenes):
    def __getitem__(self, index):
        return {
            **super().__getitem__(index),
            "annotation": Annotation(boxes(index), Path("clips") / f"{index}.mp4"),
            "span": Span(index, "end"),
            "pictures": [picture(mode) for mode in MODES],
        }


class Lossy(Scenes):
    def __getitem__(self, index):
        return {
            "target": {"boxes": boxes(index)},
            "tagged": torch.ones(2).as_subclass(Tagged),
            "masked": np.ma.masked_array([1, 2], [0, 1]),
            "weight": torch.nn.Parameter(torch.ones(2)),
        }
