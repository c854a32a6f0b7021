"""What a user of this release has written. `data` is the folder that data.zip is unpacked in."""

import random
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import shardfeed
from PIL import Image
from released.states import Saved
from released.v0_1 import cases as earlier


def mix(names="abc", **options):
    def make(data, rank):
        files = shardfeed.Files(data / "array.json", split="[:9]", transform=number_of)
        parts = {"a": list(range(100, 107)), "b": files, "c": list(range(200, 204))}
        reading = {"batch_size": 3, "rank": rank, "world_size": 2, "workers": 1, "seed": 5}
        return shardfeed.load({name: parts[name] for name in names}, **reading, **options)

    return make


def number_of(row):
    return row["a"]


def from_another_mix(loader):
    options = {"batch_size": 6, "workers": 1, "seed": 5, "shuffle": True, "epoch_size": 24}
    with shardfeed.load({"a": list(range(100, 107)), "d": [1, 2]}, **options) as other:
        next(iter(other))
        loader.load_state_dict(other.state_dict())


SCHEDULE = {0: {"a": 0.7, "b": 0.3}, 40: {"b": 1 / 3, "c": 1e-5, "a": 5}}
LOADER_STATES = {
    "parts": Saved(mix(), step=1, ranks=2),
    "shuffled-parts": Saved(mix(shuffle=True), step=1, ranks=2),
    "schedule": Saved(mix(shuffle=True, weights=SCHEDULE, epoch_size=24), step=2, ranks=2),
    "changed-mix": Saved(
        mix(shuffle=True, weights={"a": 1, "c": 2}), step=1, ranks=2, prepare=from_another_mix
    ),
}
DATALOADER_STATES = {}


def order_of(*names, field=None, **options):
    def observe(data):
        files = shardfeed.Files([data / name for name in names], shuffle_window="4KiB", **options)
        reading = {"batch_size": 6000, "shuffle": True, "seed": 7, "output": "numpy"}
        with shardfeed.load(files, workers=1, **reading) as loader:
            (batch,), fingerprint = loader, loader.state_dict()["fingerprint"]
        rows = np.array(batch if field is None else batch[field], "<i8").ravel()
        return {"fingerprint": fingerprint, "first": rows[:8].tolist(), "crc32": zlib.crc32(rows)}

    return observe


def packs_of(**options):
    def observe(data):
        text = {"tokenizer": data / "words", "eos": "</s>", "seq_len": 512, **options}
        return order_of("prose.jsonl", field="input_ids", **text)(data)

    return observe


def random_chat(row):
    ids = [row["a"], random.randrange(100), np.random.randint(100)]
    return {"input_ids": ids, "labels": [-100, -100, ids[2]]} if row["a"] % 5 else None


CROPS = {"size": [4, 10], "crop": "random", "scale": [0.1, 0.1], "ratio": [2.5, 2.5], "flip": True}
ORDERS = {
    "classes": order_of("photos", field="label"),
    "crops": order_of("photos", field="image", image=CROPS),
    "cut-packs": packs_of(pack="cut", bos="<s>"),
    "fitted-packs": packs_of(pack="fit", too_long="chunk", split="[:95%]", split_seed=1),
    "packed-tokens": order_of("tokens.bin", field="position_ids", pack="cut", seq_len=50, eos=77),
    "packs-of-a-callable": order_of(
        "array.json", field="labels", tokenizer=random_chat, pack="fit", seq_len=16, eos=0
    ),
    "json-array": order_of("array.json", field="a"),
    "json-document": order_of("document.json", field="a", select="data"),
    "split": order_of("splits", field="a", split="train"),
    "list": order_of("splits/train.jsonl", "array.json", "splits/test.jsonl", field="a"),
    "csv-without-header": order_of("bare.csv", field="0", header=False),
    "text": order_of("texts", field="text", format="text"),
    "row-dims": order_of("grid.npy", row_dims=1),
    "stated-tokens": order_of("tokens.bin", seq_len=3),
    "tuple": order_of("pair.pt", field=0),
    "cut-shards": order_of("shards", field="a", block_bytes="1KiB"),
    "seeded-slice": order_of("array.json", field="a", split="[90%:]", split_seed=5),
    "slice-of-shards": order_of("shards", field="a", block_bytes="1KiB", split="[10%:80%]"),
    "filter": order_of("groups.parquet", field="a", filter=lambda row: row["a"] % 2000 < 90),
    "cut-row-groups": order_of("groups.parquet", field="a", block_bytes="1KiB"),
    "pickled-arrays": order_of("arrays.pt", field="a"),
    "pickled-labels": order_of("labels.pt", field="a", columns=["a", "b"]),
}

numbers = earlier.numbers


@shardfeed.register_type
@dataclass
class Span:
    start: int
    text: str


def every_kind(samples=None):
    """The batch in batch.binpb."""
    # Importing it takes a second, and the other cases do without.
    from torchvision import tv_tensors

    picture = Image.frombytes("P", (3, 1), bytes([0, 1, 0]))
    picture.putpalette([1, 2, 3, 4, 5, 6])
    return earlier.every_kind() | {
        "big": [2**63, -(10**30)],
        "path": Path("cats/1.jpg"),
        "picture": picture,
        "boxes": tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 9)),
        "mask": tv_tensors.Mask([[0, 1], [1, 0]]),
        "registered": Span(3, "cat"),
    }


def check_settings(server, folder):
    """What shardfeed.toml does that its batches do not show."""
    with server.connect("held_out") as loader:
        assert next(iter(loader)) == {"a": [296]}
    with pytest.raises(shardfeed.DatasetError, match='client has "grid", "held_out", "prices" '):
        server.connect("mixed", token="a-teams-token")
