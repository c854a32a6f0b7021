"""Writes what data.zip holds."""

import gzip
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
from PIL import Image

ROWS = 300


def write(folder):
    records = [{"a": n} for n in range(ROWS)]
    (folder / "array.json").write_text(json.dumps(records, indent=1))
    (folder / "document.json").write_text(json.dumps({"version": 1, "data": records}))
    (folder / "splits").mkdir()
    for name, part in ("train", records[:-4]), ("test", records[-4:]):
        (folder / f"splits/{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    (folder / "bare.csv").write_text("".join(f"{n},{-n}\n" for n in range(ROWS)))
    (folder / "prices.tsv").write_text("1,5\t2\n3,25\t4\n")
    (folder / "texts").mkdir()
    for n in range(9):
        (folder / f"texts/{n}.txt").write_text(str(n) * (n + 1))

    numbers = np.arange(4 * ROWS)
    np.save(folder / "grid.npy", numbers.reshape(ROWS, 2, 2))
    np.save(folder / "small.npy", numbers[:8].reshape(2, 2, 2))
    head = struct.pack("<3i", 20240520, 1, len(numbers)).ljust(1024, b"\0")
    (folder / "tokens.bin").write_bytes(head + numbers.astype("<u2").tobytes())
    torch.save((torch.arange(ROWS), torch.zeros(ROWS, 2)), folder / "pair.pt")
    torch.save({"a": numbers[:ROWS], "b": np.zeros((ROWS, 2))}, folder / "arrays.pt")
    torch.save({"a": list(range(ROWS)), "b": torch.zeros(ROWS, 2)}, folder / "labels.pt")

    (folder / "shards").mkdir()
    for shard in range(20):
        lines = (json.dumps({"a": 250 * shard + n}) for n in range(100 + 7 * shard))
        (folder / f"shards/{shard:02}.jsonl.gz").write_bytes(
            gzip.compress("\n".join(lines).encode())
        )
    # A pixel's levels are its place, and a crop of a tenth of the area needs no resizing.
    places = np.dstack([*np.indices((10, 40), np.uint8), np.zeros((10, 40), np.uint8)])
    for n in range(30):
        (path := folder / f"photos/{'bac'[n % 3]}/{n}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(places).save(path)

    # Enough tokens for two groups of documents.
    (folder / "words").mkdir()
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *"abcdefg"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "words/tokenizer.json"))
    texts = (" ".join("abcdefg"[n % 7] * (n * n % 997)) for n in range(2500))
    (folder / "prose.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    (folder / "short.jsonl").write_text('{"text": "a b"}\n{"text": "c d e f g"}\n{"text": "g"}')
    pq.write_table(pa.table({"a": np.arange(5000)}), folder / "groups.parquet", row_group_size=480)
