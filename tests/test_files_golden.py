"""Saved states refer to the files' blocks and fingerprint, so neither may change."""

import gzip
import io
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardfeed
import torch

ROWS = np.arange(6000)
PARTS = np.split(ROWS, [700, 2500])


def lines(form, rows):
    return "".join(form % row for row in rows).encode()


def write_tar(path, rows):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as shard:
        for row in rows:
            shard.addfile(tarfile.TarInfo(f"{row}.a"), io.BytesIO())


def write_arrow(path, rows):
    table = pa.table({"a": rows})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=64)


def write_parquet(path, rows):
    encoding = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    pq.write_table(pa.table({"a": rows}), path, row_group_size=50, **encoding)


WRITERS = {
    "csv": lambda path, rows: path.write_bytes(b"a\n" + lines("%d\n", rows)),
    "jsonl": lambda path, rows: path.write_bytes(lines('{"a": %d}\n', rows)),
    "jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(lines('{"a": %d}\n', rows))),
    "bin": lambda path, rows: rows.tofile(path),
    "npy": lambda path, rows: np.save(path, rows[:, None]),
    "pt": lambda path, rows: torch.save(list(torch.tensor(rows)[:, None].split(30)), path),
    "tar": write_tar,
    "arrow": write_arrow,
    "parquet": write_parquet,
}

# The checksum of the order and, where the files' sizes are no library's choice, the fingerprint.
GOLDEN = {
    "csv": (1365805452, "c11c2b3208dbd376bf425242"),
    "jsonl": (1280322282, "af38d47dba292aaada79d55f"),
    "jsonl.gz": (1387558886, None),
    "bin": (800944130, "90d890931793182bbc6085be"),
    "npy": (800944130, "f3a37e753121a95cf2547b43"),
    "pt": (800944130, None),
    "tar": (2629009599, "5898bec7ea9c9e423acaca9a"),
    "arrow": (1843770829, None),
    "parquet": (2583209344, None),
}


def observe(folder, extension):
    for number, rows in enumerate(PARTS):
        WRITERS[extension](folder / f"{number}.{extension}", rows)
    options = {"dtype": "int64", "seq_len": 1} if extension == "bin" else {}
    reading = {"batch_size": len(ROWS), "shuffle": True, "seed": 7, "output": "numpy"}
    with shardfeed.load(folder, shuffle_window="16KiB", workers=1, **reading, **options) as loader:
        (batch,) = loader
        rows = batch.get("__key__", batch.get("a")) if isinstance(batch, dict) else batch
        return zlib.crc32(np.array(rows, "<i8").tobytes()), loader.state_dict()["fingerprint"]


@pytest.mark.filterwarnings("ignore:a shuffle window")
@pytest.mark.parametrize("extension", WRITERS)
def test_version_1_is_unchanged(tmp_path, extension):
    order, fingerprint = observe(tmp_path, extension)
    assert (order, GOLDEN[extension][1] and fingerprint) == GOLDEN[extension]
