"""Cuts a class of small photos from each JPEG of a folder, such as Debian's wallpapers."""

import argparse
import random
from pathlib import Path

from PIL import Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", type=int, default=60, help="photos in a class")
    options = parser.parse_args()

    chance = random.Random(0)
    for path in sorted(options.photographs.rglob("*.jpg")):
        (folder := options.folder / path.stem).mkdir(parents=True)
        whole = Image.open(path)
        whole.thumbnail((1000, 1000), reducing_gap=1)
        for number in range(options.each):
            width, height = (int(side * chance.uniform(0.3, 0.6)) for side in whole.size)
            left, top = (
                chance.randint(0, whole.width - width),
                chance.randint(0, whole.height - height),
            )
            photo = whole.crop((left, top, left + width, top + height))
            photo.save(folder / f"{number:03}.jpg", quality=90)


if __name__ == "__main__":
    main()
