"""Writes small valid files for the fuzzer to start from, a folder for each target."""

import gzip
import io
import struct
import sys
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch
from PIL import Image

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: &all ["data/*.csv"]}
  - {split: test, path: *all}
- {config_name: other, data_dir: data}
---
"""


def written(write: Callable[[io.BytesIO], object]) -> bytes:
    write(file := io.BytesIO())
    return file.getvalue()


def write_arrow(new: Any, table: Any, compression: str | None, file: io.BytesIO) -> None:
    with new(file, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=2)


def write_tar(kind: int, file: io.BytesIO) -> None:
    with tarfile.open(fileobj=file, mode="w", format=kind) as shard:
        for name in ("x.a", "x.b.c", "d" * 120 + "/y.a", "._y.a"):
            member = tarfile.TarInfo(name)
            member.size = 3
            shard.addfile(member, io.BytesIO(b"abc"))


def write_sparse_tar(file: io.BytesIO) -> None:
    data = b"2\n0\n2\n900\n1\n".ljust(512, b"\0") + b"abc"
    member = tarfile.TarInfo("GNUSparseFile.0/x.a")
    member.size = len(data)
    facts = {"major": "1", "minor": "0", "name": "x.a", "realsize": "1000"}
    member.pax_headers = {f"GNU.sparse.{key}": value for key, value in facts.items()}
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as shard:
        shard.addfile(member, io.BytesIO(data))


def seeds() -> Iterator[tuple[str, bytes]]:
    x = torch.arange(24.0).reshape(2, 3, 4)
    named = {"a": x[0].clone(), "b": torch.arange(3)}
    nested = [{"a": x.transpose(0, 2)}, {"a": x[:, 0].expand(3, 2, 4).permute(2, 0, 1)[..., :2]}]
    values = [
        x,
        [x.bfloat16(), x[:, 1:].bfloat16()],
        named,
        nested,
        [(x[0, 0], x[0, :, 0])],
        (x, ["one", "two"], [[1, 2.5], [3]]),
        {"a": x.numpy(), "b": np.float32(1), "c": np.array(["ab", "c"]), "d": np.str_("e")},
        [{"a": 1, "b": x}, {"a": np.int16(2), "b": x}],
        torch.utils.data.TensorDataset(x, torch.arange(2)),
    ]
    for value in values:
        for zipped, protocol in ((True, 2), (False, 2), (False, 5)):
            options: Any = {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
            yield "pt", written(partial(torch.save, value, **options))
    yield "tokens", np.arange(10).tobytes()
    yield "tokens", written(partial(np.save, arr=np.arange(10)))
    yield "tokens", struct.pack("<3i1012x4H", 20240520, 1, 4, *range(4))
    yield "idx", b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 4, 1, 2, 8, 0, 0, 1)
    yield "safetensors", safetensors.torch.save(named)
    for array in (x.numpy(), np.asfortranarray(x.numpy().astype(">i2")), np.array(["ab", "c"])):
        yield "npy", written(partial(np.save, arr=array))
        yield "npz", written(partial(np.savez, a=array, b=np.arange(2)))
        yield "npz", written(partial(np.savez_compressed, a=array))

    columns = {
        "a": [[[1, 2]], [[3, 4]], [[5, 6]]],
        "b": pa.array(["x", None, "y"]).dictionary_encode(),
        "c": [{"d": 1.5, "e": [b"f"]}, None, {"d": None, "e": []}],
        "h": [[1] * 20, [2, 3], [4]],
        "g": pa.array([1, 2, None], pa.timestamp("ms")),
        "t": pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((3, 2, 2), "f4")),
    }
    for compression in (None, "zstd"):
        table = pa.table(columns)
        yield "parquet", written(partial(pq.write_table, table, compression=compression))
        yield (
            "parquet",
            written(partial(pq.write_table, table.select(["h"]), data_page_version="2.0")),
        )
        yield "parquet", written(partial(pq.write_table, table.select(["g"]), flavor="spark"))
        for new in (pa.ipc.new_file, pa.ipc.new_stream):
            yield "arrow", written(partial(write_arrow, new, table, compression))

    texts = {
        "csv": [
            'a,b,c\n1,"x\ny",\n2.5,z,true\n',
            "Title;;\r\na;b;c\r\n1,5;NA;007\r\n",
            "sep=|\na|b\n1|2",
            'a\ta\n0\t"x \\"y"\t1,5\n1\t"p\n2\tq"\t2\n',
        ],
        "jsonl": [
            '{"a": [[1, 2.5]], "b": {"c": null}}\n{"a": [[NaN, 4]], "d": ["x", "\\u00e9"]}\n',
            '[{"a": [{"b": "\\ud83d"}], "c": 12345678901234567890123},\n {"a": 1e3, "a": true}]',
            '{\n "v": {"w": "]"},\n "a": [{"b": -Infinity}, {"b": "\\"\\ud83d\\ude00"}]\n}\n',
        ],
        "text": ["one\ntwo \u00e9\n"],
    }
    for target, samples in texts.items():
        for text in samples:
            for data in (text.encode(), text.encode("utf-16"), gzip.compress(text.encode())):
                yield target, data
    for kind in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        shard = written(partial(write_tar, kind))
        yield from (("tar", shard[:7168]), ("tar", gzip.compress(shard)))
    yield "tar", written(write_sparse_tar)[:3584]
    picture = Image.effect_mandelbrot((37, 21), (-2, -1, 1, 1), 30)
    colours = Image.merge("RGB", [picture, picture.rotate(180), picture.rotate(90)])
    kinds: list[tuple[str, str, dict[str, Any]]] = [
        *(("JPEG", "RGB", {"subsampling": it, "optimize": it == 1}) for it in range(3)),
        ("JPEG", "RGB", {"restart_marker_blocks": 2}),
        ("JPEG", "RGB", {"progressive": True}),
        *(("JPEG", mode, {}) for mode in ("L", "CMYK")),
        *(("PNG", mode, {}) for mode in ("1", "P", "LA", "RGB")),
        *(("WEBP", mode, {"lossless": it}) for mode in ("RGB", "RGBA") for it in (False, True)),
    ]
    for name, mode, options in kinds:
        yield "image", written(partial(colours.convert(mode).save, format=name, **options))
    yield "jpeg", colours.tobytes()
    yield "card", CARD.encode()
    yield "braces", b"a-{008..011}/{b,c}.tar"


if __name__ == "__main__":
    for number, (target, data) in enumerate(seeds()):
        folder = Path(sys.argv[1], target)
        folder.mkdir(parents=True, exist_ok=True)
        # For a format, the first two bytes pick the options.
        for choices in (0, 3, 7, 0x58, 0xA0, 0x120, 0x1200, 0x1800):
            prefix = b"" if target in ("braces", "card", "idx") else struct.pack("<H", choices)
            (folder / f"seed-{number}-{choices}").write_bytes(prefix + data)
