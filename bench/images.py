"""Photos that are cut from real photographs, and shardfeed's side of the races over them."""

import io
import itertools
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import shardfeed
import torch
from PIL import Image

from bench import DATA
from bench.feeds import Epochs, Opener, Side
from bench.files import written
from bench.workloads import Workload

SIDE, CLASSES, SHARDS = 224, 32, 8
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SMALL, LARGE = (500, 375), (2000, 1500)
COUNTS = {SMALL: 2048, LARGE: 256}
# The photographs with enough detail to take about 100 KB at the small size.
DETAILED = "Dragonfly", "Picture_0B", "Picture_1A", "aitzgorri", "life", "picosdeeuropa"


@dataclass(frozen=True, kw_only=True)
class Photos(Workload):
    size: tuple[int, int]
    normalized: bool
    in_shards: bool

    def folder(self) -> Path:
        return _folder(self.size)


@cache
def _photographs() -> list[Image.Image]:
    """tests/setup has unpacked them."""
    paths = sorted((DATA.parent.parent / ".venv/usr/share/backgrounds").iterdir())
    return [Image.open(path).convert("RGB") for path in paths if path.name.startswith(DETAILED)]


def _folder(size: tuple[int, int]) -> Path:
    def write(path: Path, chance: np.random.Generator) -> None:
        whole = _photographs()[chance.integers(len(DETAILED))]
        width = min(whole.width, whole.height * 4 / 3) * chance.uniform(0.7, 1)
        left, top = chance.uniform(0, [whole.width - width, whole.height - width * 3 / 4])
        box = left, top, left + width, top + width * 3 / 4
        path.parent.mkdir(exist_ok=True)
        whole.resize(size, box=box, reducing_gap=2).save(path, quality=96, subsampling=2)

    names = [f"{number % CLASSES:02}/{number:04}.jpg" for number in range(COUNTS[size])]
    return written(f"photos-{size[0]}", names, write)


def _shards(size: tuple[int, int]) -> Path:
    def write(path: Path, _: np.random.Generator) -> None:
        with tarfile.open(path, "w") as shard:
            for photo in sorted(_folder(size).glob("*/*"))[int(path.stem) :: SHARDS]:
                members = {"cls": photo.parent.name.encode(), "jpg": photo.read_bytes()}
                for extension, data in members.items():
                    (info := tarfile.TarInfo(f"{photo.stem}.{extension}")).size = len(data)
                    shard.addfile(info, io.BytesIO(data))

    return written(f"photo-shards-{size[0]}", [f"{n}.tar" for n in range(SHARDS)], write)


def _samples(size: tuple[int, int], normalized: bool) -> list[tuple[torch.Tensor, int]]:
    """Their labels, and the form of their images."""
    image = torch.empty(3, SIDE, SIDE, dtype=torch.float32 if normalized else torch.uint8)
    return [(image, int(path.parent.name)) for path in sorted(_folder(size).glob("*/*"))]


def _photos(size: tuple[int, int], normalized: bool, in_shards: bool) -> Photos:
    words = [f"{size[0]}\N{MULTIPLICATION SIGN}{size[1]}", "float32" if normalized else "uint8"]
    return Photos(
        ", ".join(["`photos`", *words, *(["tar shards"] if in_shards else [])]),
        partial(_samples, size, normalized),
        batch_size=64,
        checked=slice(1, None),
        size=size,
        normalized=normalized,
        in_shards=in_shards,
    )


@contextmanager
def decoded(workload: Photos) -> Iterator[Opener]:
    image: dict[str, Any] = {"size": SIDE, "crop": "random", "flip": True}
    image.update({"mean": MEAN, "std": STD} if workload.normalized else {})
    source = _shards(workload.size) if workload.in_shards else workload.folder()
    fields = ("jpg", "cls") if workload.in_shards else ("image", "label")
    # With the default, all of so small a set of shards would stay decoded in memory.
    options: dict[str, Any] = {"shuffle_window": "32MiB"} if workload.in_shards else {}
    options.update(batch_size=workload.batch_size, shuffle=True, workers=workload.workers)

    def open_loader() -> Epochs:
        loader = loaders.enter_context(shardfeed.load(source, image=image, **options))
        return Epochs(lambda: ([batch[name] for name in fields] for batch in loader))

    with ExitStack() as loaders:
        yield open_loader


DECODED = Side("shardfeed, local", decoded)
# By the start of their rows' names.
PHOTOS = {
    f"photos-{name}-{'float32' if normalized else 'uint8'}": _photos(size, normalized, in_shards)
    for (name, size, in_shards), normalized in itertools.product(
        [("small", SMALL, False), ("large", LARGE, False), ("tar", SMALL, True)], [True, False]
    )
}
