"""One known dataset, written in every format by the library that people write it with.

`FORMATS[name](folder, sizes)` writes a file of each size and returns a source and its options. The
rows are numbered from 0 across the files, and `ids(batch)` tells which ones a batch holds.
"""

import fcntl
import gzip
import io
import json
import os
import re
import signal
import warnings
from collections.abc import Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import shardfeed
import torch
import webdataset
from harness import cli

WIDTH = 8
GROUP = 10


def values(numbers):
    """The rows with these numbers, which together count from 0 without a gap."""
    return np.asarray(numbers, np.int64)[:, None] * WIDTH + np.arange(WIDTH)


def text(number):
    return f'row {number}, "é"\n' + "x" * (number % 7)


def ids(batch):
    """The numbers of a batch's rows, each of which must be whole."""
    if not isinstance(batch, Mapping):
        batch = {"id": np.asarray(batch)[:, 0].astype(np.int64) // WIDTH, "values": batch}
    elif "__key__" in batch:
        batch = {
            "id": [int(key) for key in batch["__key__"]],
            "values": [np.frombuffer(member, np.int64) for member in batch["bin"]],
            "text": [member.decode() for member in batch["txt"]],
        }
    numbers = np.asarray(batch["id"]).tolist()
    assert "values" in batch or "text" in batch
    if "values" in batch:
        assert np.array_equal(batch["values"], values(numbers))
    if "text" in batch:
        assert batch["text"] == [text(number) for number in numbers]
    return numbers


def flags(options):
    """Keywords of `load`, as the command line takes them."""
    return [
        f"--{name.replace('_', '-')}={','.join(value) if isinstance(value, list) else value}"
        for name, value in options.items()
    ]


def read(source, **options):
    """A small dataset in one batch."""
    with shardfeed.load(source, **{"batch_size": 100_000, "workers": 1, **options}) as loader:
        (batch,) = loader
        return batch


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def hear(source, **options):
    """Every sample as Python's own values, and the warnings that came with them."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with shardfeed.load(
            source, batch_size=None, workers=1, output="numpy", **options
        ) as loader:
            found = plain(list(loader))
    return found, [str(one.message) for one in heard if one.category is RuntimeWarning]


def samples(source, **options):
    """Of a source that must give no warning."""
    found, told = hear(source, **options)
    assert told == [], told
    return found


def warned(source, *words, **options):
    """The samples of a source that must give one warning, with these words."""
    found, told = hear(source, **options)
    assert len(told) == 1, told
    assert [word for word in words if word not in without_folders(told[0])] == [], told
    return found


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_lines(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def inspect(source, **options):
    done = cli("inspect", source, "--json", *flags(options))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(source, error=shardfeed.DatasetError, **options):
    """Why `load` refuses a source. Temporary folders are left out, since they repeat test names."""
    with pytest.raises(error) as raised:
        shardfeed.load(str(source), workers=1, **options).close()
    return without_folders(str(raised.value))


def without_folders(message):
    return re.sub(r"\S*/test_\w+\d", "", message)


def assert_same(got, expected, where="batch"):
    """Equal in structure, order of keys, types and values, with NaN equal to itself."""
    if isinstance(expected, np.ndarray):
        expected = torch.from_numpy(expected.astype(expected.dtype.newbyteorder("="), order="C"))
    if isinstance(expected, torch.Tensor):
        assert isinstance(got, torch.Tensor), f"{where} is {got!r}"
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), where
        assert repr(got.tolist()) == repr(expected.tolist()), where
        return
    assert type(got) is type(expected), f"{where} is {got!r}"
    if isinstance(expected, dict):
        assert list(got) == list(expected), where
        for key in expected:
            assert_same(got[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), where
        for index, item in enumerate(expected):
            assert_same(got[index], item, f"{where}[{index}]")
    else:
        assert repr(got) == repr(expected), where


@contextmanager
def held(path):
    """Makes whoever opens the file wait, by a lease. Gives a function that lists their pids."""
    with open(path) as file:
        try:
            # The holder is told of each opener by a signal. This one is ignored by default.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except BlockingIOError:
            raise
        except OSError as error:
            pytest.skip(f"cannot take a lease on a file here: {error}")
        own = rf" {os.getpid()} \S+:{os.fstat(file.fileno()).st_ino} .*\n((?:.*->.*\n)*)"

        def waiting():
            found = re.search(own, Path("/proc/locks").read_text())
            return [int(pid) for pid in re.findall(r"READ +(\d+)", found[1])] if found else []

        try:
            yield waiting
        finally:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def compress(data, extension):
    if extension == ".zst":
        return pa.compress(data, "zstd", asbytes=True)
    return gzip.compress(data, mtime=0) if extension in (".gz", ".tgz") else data


def write_tar(path, samples):
    with webdataset.TarWriter(stream := io.BytesIO(), encoder=False, mtime=0) as writer:
        for sample in samples:
            writer.write(sample)
    path.write_bytes(compress(stream.getvalue(), path.suffix))


def _pt(path, numbers, **options):
    torch.save(torch.from_numpy(values(numbers)), path, **options)


def _activations(path, numbers):
    """A list of prompts, each a list of layers, each with a row for every token."""
    prompts = torch.from_numpy(values(numbers)).float().split(3)
    torch.save([[-rows, rows.clone(), rows + 1] for rows in prompts], path)


def _named(numbers):
    return {"id": np.asarray(numbers, np.int64), "values": values(numbers)}


def _pt_dict(path, numbers):
    torch.save({name: torch.from_numpy(array) for name, array in _named(numbers).items()}, path)


def _npy(path, numbers):
    np.save(path, values(numbers))


def _npz(path, numbers, save=np.savez):
    save(path, **_named(numbers))


def _safetensors(path, numbers):
    safetensors.numpy.save_file(_named(numbers), path)


def _tokens(path, numbers):
    path.write_bytes(b"head" + values(numbers).astype("<u4").tobytes())


def _table(numbers):
    return pa.table(
        {
            "id": pa.array(numbers, pa.int64()),
            "values": pa.array(values(numbers).tolist(), pa.list_(pa.int64())),
            "text": pa.array(map(text, numbers), pa.string()),
        }
    )


def _parquet(path, numbers, compression="snappy"):
    pq.write_table(_table(numbers), path, row_group_size=GROUP, compression=compression)


def _arrow(path, numbers, new=pa.ipc.new_file, compression=None):
    table, options = _table(numbers), pa.ipc.IpcWriteOptions(compression=compression)
    with new(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=GROUP)


def _jsonl(path, numbers):
    lines = pd.DataFrame(_table(numbers).to_pydict()).to_json(orient="records", lines=True)
    path.write_bytes(compress(lines.encode(), path.suffix))


def _csv(path, numbers, sep=","):
    lines = _table(numbers).drop_columns("values").to_pandas().to_csv(index=False, sep=sep)
    path.write_bytes(compress(lines.encode(), path.suffix))


def _tar(path, numbers):
    samples = (
        {"__key__": f"{number:06}", "bin": row.tobytes(), "txt": text(number).encode()}
        for number, row in zip(numbers, values(numbers), strict=True)
    )
    write_tar(path, samples)


def _format(extension, write_file, **options):
    def write(folder, sizes):
        folder.mkdir(parents=True, exist_ok=True)
        first = 0
        for index, size in enumerate(sizes):
            write_file(folder / f"part-{index:03}{extension}", list(range(first, first + size)))
            first += size
        return str(folder), dict(options)

    return write


FORMATS = {
    "pt": _format(".pt", _pt),
    "pt-legacy": _format(".pth", partial(_pt, _use_new_zipfile_serialization=False)),
    "pt-select": _format(".pt", _activations, select=1),
    "pt-dict": _format(".pt", _pt_dict),
    "npy": _format(".npy", _npy),
    "npz": _format(".npz", _npz),
    "npz-deflate": _format(".npz", partial(_npz, save=np.savez_compressed)),
    "safetensors": _format(".safetensors", _safetensors),
    "tokens": _format(".bin", _tokens, dtype="uint32", seq_len=WIDTH, header_bytes=4, cast="int64"),
    "parquet": _format(".parquet", _parquet),
    "parquet-zstd": _format(".pq", partial(_parquet, compression="zstd")),
    "arrow": _format(".arrow", _arrow),
    "arrow-lz4": _format(".feather", partial(_arrow, compression="lz4")),
    "arrow-stream": _format(".arrow", partial(_arrow, new=pa.ipc.new_stream)),
    "jsonl": _format(".jsonl", _jsonl),
    "jsonl-gz": _format(".jsonl.gz", _jsonl),
    "jsonl-zst": _format(".ndjson.zst", _jsonl),
    "csv": _format(".csv", _csv),
    "csv-gz": _format(".csv.gz", _csv),
    "tsv-zst": _format(".tsv.zst", partial(_csv, sep="\t")),
    "tar": _format(".tar", _tar),
    "tar-gz": _format(".tgz", _tar),
    "tar-zst": _format(".tar.zst", _tar),
}
