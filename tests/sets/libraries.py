"""Datasets as their libraries' manuals build them, from files in a folder.

Each factory imports its own library, since that takes seconds.
"""

import os
import time
from functools import partial
from pathlib import Path


def image_folder(folder):
    from torchvision import datasets, transforms

    transform = transforms.Compose([transforms.Resize((6, 6)), transforms.ToTensor()])
    return datasets.ImageFolder(folder, transform)


def _rows(folder, **options):
    import datasets

    files = sorted(map(str, Path(folder).glob("*.jsonl")))
    cache = str(Path(folder) / "cache")
    return datasets.load_dataset(
        "json", data_files=files, split="train", cache_dir=cache, **options
    )


def table(folder):
    return _rows(folder).with_format("torch")


def stream(folder):
    rows = _rows(folder, streaming=True).shuffle(seed=1, buffer_size=5)
    return rows.map(partial(gate, folder)).with_format("torch")


def tars(folder):
    import webdataset

    shards = webdataset.WebDataset(f"{folder}/{{0..3}}.tar", shardshuffle=False)
    samples = shards.decode("torchrgb").rename(index="cls", image="png")
    return samples.map(partial(gate, folder))


def gate(folder, sample):
    """While `folder/shut` exists, sample 30 waits, having put its worker's pid in `folder/held`."""
    folder = Path(folder)
    if sample["index"] == 30 and (folder / "shut").exists():
        draft = folder / f"held-{os.getpid()}"
        draft.write_text(str(os.getpid()))
        draft.rename(folder / "held")
        while (folder / "shut").exists():
            time.sleep(0.005)
    return sample
