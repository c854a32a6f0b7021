"""Writes the files of data.zip. They are stored, since their bytes are other libraries' choice."""

import gzip
import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import torch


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
    "jsonl.gz": lambda path, rows: path.write_bytes(
        gzip.compress(lines('{"a": %d}\n', rows), mtime=0)
    ),
    "bin": lambda path, rows: rows.tofile(path),
    "npy": lambda path, rows: np.save(path, rows[:, None]),
    "npz": lambda path, rows: np.savez_compressed(path, a=rows[:, None]),
    "safetensors": lambda path, rows: safetensors.numpy.save_file({"a": rows[:, None]}, path),
    "pt": lambda path, rows: torch.save(list(torch.tensor(rows)[:, None].split(30)), path),
    "tar": write_tar,
    "arrow": write_arrow,
    "parquet": write_parquet,
}


def write(folder):
    # The numbers up to 6,000 in each format, in three files.
    for extension, writer in WRITERS.items():
        (folder / extension).mkdir()
        for number, rows in enumerate(np.split(np.arange(6000), [700, 2500])):
            writer(folder / extension / f"{number}.{extension}", rows)

    (folder / "layers").mkdir()
    prompts = torch.arange(5 * 3 * 4 * 2, dtype=torch.int16).reshape(5, 3, 4, 2)
    torch.save([tuple(prompt) for prompt in prompts], folder / "layers" / "good.pt")
    (folder / "layers" / "empty.pt").touch()
    (folder / "tokens.raw").write_bytes(b"head" + np.arange(20, dtype="<u2").tobytes())
    (folder / "prices.txt").write_bytes("größe:name:preis\n1:a:5\n2:b:7\n".encode("cp1252"))
