"""Files that are bad, change, claim too much, or cost their reader its life."""

import io
import json
import os
import signal
import struct
import subprocess
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardfeed
import torch
from formats import FORMATS, compress, flags, held, ids, read, refusal, without_folders
from harness import COMMAND, cli, descendants, flat, wait_until

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 123456\n"
MIB = 1 << 20


def written(folder, name, sizes):
    source, options = FORMATS[name](folder, sizes)
    return source, options, sorted(folder.iterdir())


def tells_of_a_crash(message):
    """Whether a reader died or panicked, where it should have said what is wrong with the file."""
    signs = ["SIG", "allocation", "the parser failed", "a bug in shardfeed"]
    return any(sign in message for sign in signs)


def truncate(path):
    content = path.read_bytes()
    # Only an open quote can show that a CSV file was cut.
    end = content.rindex(b'"row') + 3 if path.suffix == ".csv" else len(content) // 2 | 1
    path.write_bytes(content[:end])


def flip(path, at):
    """Changes a bit at an offset, or where these bytes start."""
    content = bytearray(path.read_bytes())
    content[at if isinstance(at, int) else content.index(at)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", FORMATS)
def test_empty_truncated_and_lfs_files_are_listed_and_left_out(tmp_path, name):
    source, options, paths = written(tmp_path, name, [2, 3, 30, 5, 4])
    paths[0].write_bytes(b"")
    truncate(paths[2])
    paths[3].write_text(POINTER)
    with shardfeed.load(source, bad_files="skip", batch_size=4, workers=1, **options) as loader:
        assert (loader.samples, flat(map(ids, loader))) == (7, [2, 3, 4, 40, 41, 42, 43])
        errors = {Path(error.file).name: without_folders(str(error)) for error in loader.skipped}
    assert list(errors) == [paths[0].name, paths[2].name, paths[3].name]
    assert "empty" in errors[paths[0].name]
    assert "LFS" in errors[paths[3].name]
    assert not any(map(tells_of_a_crash, errors.values())), errors


def test_a_bad_file_is_named_by_load_inspect_and_the_log(start_server, tmp_path):
    source, _, paths = written(tmp_path / "data", "parquet", [3, 3])
    truncate(paths[1])
    message = refusal(source)
    assert paths[1].name in message and "bad_files" in message, message

    done = cli("inspect", source, "--json")
    assert done.returncode == 1
    assert [Path(bad["file"]).name for bad in json.loads(done.stdout)["bad_files"]] == [
        paths[1].name
    ]

    server = start_server(source, "--workers", 1, "--bad-files", "skip")
    assert server.connect().samples == 3
    server.wait_logged(paths[1].name)


def test_skipping_every_file_is_an_error(tmp_path):
    (tmp_path / "only.npy").touch()
    assert "only.npy" in refusal(tmp_path, bad_files="skip")


@pytest.mark.parametrize(
    ("name", "at"),
    [
        ("jsonl-gz", -8),
        ("tar-gz", -8),
        ("npz", struct.pack("<2q", 30, 31)),
        ("tar", b"000004.bin"),
        ("pt-dict", b"values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_checksum_makes_a_file_bad(tmp_path, name, at):
    source, _, paths = written(tmp_path, name, [3, 3])
    flip(paths[1], at)
    message = refusal(source)
    assert paths[1].name in message, message
    assert "checksum" in message.lower() or "crc" in message.lower(), message


def test_a_failed_zstd_checksum_makes_a_file_bad(tmp_path):
    line = b'{"a": 1}\n'
    # One frame that promises a checksum, with one raw block.
    header = b"\x28\xb5\x2f\xfd\x24" + bytes([len(line), len(line) << 3 | 1, 0, 0])
    (tmp_path / "a.jsonl.zst").write_bytes(header + line + bytes(4))
    message = refusal(tmp_path)
    assert "a.jsonl.zst" in message and "checksum" in message, message


def test_a_parquet_page_that_fails_its_checksum_is_never_delivered(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"id": range(400)}), tmp_path / "a.parquet", 4, **options)
    flip(tmp_path / "a.parquet", struct.pack("<2q", 205, 206))
    with pytest.raises((shardfeed.SampleError, shardfeed.DatasetError), match=r"a\.parquet"):
        read(tmp_path)


def test_a_library_that_panics_on_a_damaged_file_is_said_to_have_failed(tmp_path, capfd):
    for number in range(2):
        table = pa.table({"id": [number]})
        pq.write_table(table, tmp_path / f"{number}.parquet", compression="none")
    # The dictionary's page now says that it is a data page, and lacks the header of one.
    damaged = tmp_path / "0.parquet"
    assert damaged.read_bytes().startswith(b"PAR1\x15\x04")
    damaged.write_bytes(b"PAR1\x15\x00" + damaged.read_bytes()[6:])

    with shardfeed.load(tmp_path, on_error="skip", workers=1) as loader:
        assert [batch["id"].tolist() for batch in loader] == [[1]]
        (error,) = loader.skipped
    assert Path(error.file) == damaged
    assert "the parser failed" in str(error) and tells_of_a_crash(str(error))
    assert "panicked" not in capfd.readouterr().err


def grow(path):
    before = path.stat()
    path.write_bytes(path.read_bytes() * 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def touch(path):
    os.utime(path, (0, path.stat().st_mtime + 10))


@pytest.mark.parametrize(
    ("name", "change"),
    [("pt", truncate), ("jsonl", grow), ("parquet", touch), ("tar-gz", Path.unlink)],
)
def test_a_file_that_changed_since_indexing_is_an_error_after_earlier_batches(
    tmp_path, name, change
):
    source, _, paths = written(tmp_path, name, [8, 8])
    got = []
    with shardfeed.load(source, batch_size=4, workers=1) as loader:
        change(paths[1])
        with pytest.raises(shardfeed.SampleError, match=paths[1].name) as raised:
            for batch in loader:
                got += ids(batch)
    assert got == list(range(8))
    assert Path(raised.value.file).name == paths[1].name


def test_a_file_that_a_worker_has_read_before_is_checked_again(start_server, tmp_path):
    source, _, (path,) = written(tmp_path / "data", "npy", [8])
    server = start_server(source, "--workers", 1)
    with server.connect(batch_size=8) as loader:
        assert flat(map(ids, loader)) == list(range(8))
    np.save(path, -np.load(path))
    touch(path)
    with pytest.raises(shardfeed.SampleError, match=path.name):
        list(server.connect(batch_size=4))


@pytest.mark.parametrize("options", [{}, {"cast": "int64"}, {"transform": "python:copy:copy"}])
def test_a_mapped_file_that_is_cut_short_is_an_error_and_no_death(tmp_path, options):
    np.save(path := tmp_path / "a.npy", rows := np.arange(1 << 16, dtype="int32").reshape(-1, 16))
    options = {"batch_size": 500, "shuffle": True, "workers": 1, "output": "numpy", **options}
    with shardfeed.load(str(path), **options) as loader:
        got = np.concatenate(list(loader))
        assert np.array_equal(got[got[:, 0].argsort()], rows)
        (worker,) = loader.workers
        mapped = str(path) in Path(f"/proc/{worker.pid}/maps").read_text()
        assert mapped == ("transform" not in options)

        os.truncate(path, 200)
        with pytest.raises(shardfeed.SampleError, match=r"a\.npy.*has changed"):
            list(loader)
        assert (loader.failures, loader.workers[0].pid) == ([], worker.pid)


def test_a_mapped_file_whose_twin_takes_its_place_is_let_go(tmp_path):
    for name, value in ("a.npy", 0), ("twin", 1):
        with open(tmp_path / name, "wb") as file:
            np.save(file, np.full((4096, 16), value, "int32"))
        os.utime(tmp_path / name, (0, 0))
    path = tmp_path / "a.npy"
    with shardfeed.load(path, batch_size=512, shuffle=True, workers=1, output="numpy") as loader:
        assert not np.any(list(loader))
        (tmp_path / "twin").rename(path)
        assert np.all(list(loader))


def test_a_batch_of_many_small_fields_takes_little_more_than_its_size(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (1000, 8192), "uint8")
    np.savez(path := tmp_path / "a.npz", **{f"f{n}": row[:, None] for n, row in enumerate(values)})
    with shardfeed.load(path, batch_size=8192, workers=1, output="numpy") as loader:
        (batch,) = loader
        status = Path(f"/proc/{loader.workers[0].pid}/status").read_text()
    assert np.array_equal([batch[f"f{n}"][:, 0] for n in range(len(values))], values)
    assert int(status.partition("VmHWM:")[2].split()[0]) << 10 < 100 * MIB


def sparse(path, start, size, end=b""):
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size - len(end))
        file.seek(0, os.SEEK_END)
        file.write(end)


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


def safetensors_of(shape, size):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}})
    return struct.pack("<Q", len(header)) + header.encode() + bytes(64)


def tar_header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("a.bin")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def zipped(path, name, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)


def pickled(path, pickle):
    """A .pt file with this in place of its pickle."""
    torch.save([], stream := io.BytesIO())
    with zipfile.ZipFile(stream) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, pickle if name.endswith("data.pkl") else old.read(name))


def nested(value, depth, copies=1):
    for _ in range(depth):
        value = [value] * copies
    return value


def repeated(path, piece, times):
    """Frames of gzip and zstd may follow each other."""
    path.write_bytes(compress(piece, path.suffix) * times)


def long_line(path, start):
    sparse(path, start + b"x" * (65 * MIB), 4096 * MIB)


def swelling_parquet(path):
    column = pa.DictionaryArray.from_arrays(np.zeros(4096, np.int32), ["x" * MIB])
    pq.write_table(pa.table({"text": column}), path, compression="zstd", store_schema=False)


def swelling_arrow(path):
    """A compressed buffer starts with the size that it decodes to."""
    table = pa.table({"a": np.zeros(12_345, np.int64)})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(stream := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table)
    size = struct.pack("<q", table.nbytes)
    assert stream.getvalue().count(size) == 1
    path.write_bytes(stream.getvalue().replace(size, struct.pack("<q", 1 << 42)))


def capped(mebibytes):
    """A command prefix under which a larger allocation fails, in all the command's processes."""
    return ["sh", "-c", f'ulimit -d {mebibytes << 10} && exec "$@"', "sh"]


TERABYTES = {
    "shape.npy": lambda path: path.write_bytes(npy_header((1 << 30, 1 << 10)) + bytes(64)),
    "overflow.npy": lambda path: path.write_bytes(npy_header((1 << 62, 1 << 62)) + bytes(64)),
    "shape.npz": lambda path: zipped(path, "a.npy", npy_header((1 << 30, 1 << 10)) + bytes(64)),
    "shape.safetensors": lambda path: path.write_bytes(safetensors_of([1 << 30, 1 << 10], 1 << 42)),
    "member.tar": lambda path: path.write_bytes(tar_header(1 << 42) + bytes(2048)),
    "member.tgz": lambda path: repeated(path, tar_header(1 << 42) + bytes(2048), 1),
    "string.pt": lambda path: pickled(path, b"\x80\x04\x8d" + struct.pack("<Q", 1 << 42) + b"a."),
    "row.pt": lambda path: torch.save(torch.zeros(1).expand(2, 1 << 40), path),
    "buffer.arrow": swelling_arrow,
}
SIZE, DEPTH = "64 MiB", "24"
BEYOND_A_LIMIT = {
    "header.safetensors": (SIZE, lambda p: sparse(p, struct.pack("<Q", 1 << 31) + b"{", 1 << 32)),
    "header.npy": ("limit", lambda path: sparse(path, b"\x93NUMPY\2\0\0\0\0\x80{", 1 << 32)),
    "footer.parquet": (SIZE, lambda path: sparse(path, b"PAR1", 1 << 32, b"\0\0\0\x7fPAR1")),
    "footer.arrow": (SIZE, lambda path: sparse(path, b"ARROW1", 1 << 32, b"\0\0\0\x7fARROW1")),
    "name.tar": (SIZE, lambda p: sparse(p, tar_header(1 << 31, tarfile.GNUTYPE_LONGNAME), 1 << 32)),
    "line.jsonl": (SIZE, lambda path: long_line(path, b'{"a": "')),
    "row.csv": (SIZE, lambda path: long_line(path, b'a,b\n1,2\n3,"')),
    "deep.jsonl": (DEPTH, lambda path: path.write_text('{"a":' * 50_000 + "1" + "}" * 50_000)),
    "deep.pt": (DEPTH, lambda p: pickled(p, b"\x80\2" + b"]" * 50_001 + b"a" * 50_000 + b".")),
    "cycle.pt": (DEPTH, lambda path: pickled(path, b"\x80\2]q\0h\0a.")),
    "deep.parquet": (DEPTH, lambda path: pq.write_table(pa.table({"a": [nested(1, 30)]}), path)),
    "wide.jsonl": ("16384", lambda p: p.write_text(json.dumps(dict.fromkeys(range(20_000), 1)))),
    "wide.csv": ("16384", lambda p: p.write_text(",".join(f"c{n}" for n in range(20_000)) + "\n")),
    "shared.pt": ("4194304", lambda path: torch.save(nested(torch.zeros(1, 1), 10, 16), path)),
    "bomb.jsonl.zst": (SIZE, lambda path: repeated(path, b'{"a": "%s"}\n' % (b"x" * MIB), 2048)),
    "bomb.csv.gz": (SIZE, lambda path: repeated(path, b"a," + b"x" * MIB + b"\n", 128)),
    "bomb.npz": (SIZE, lambda p: zipped(p, "a.npy", npy_header((20, MIB)) + bytes(80 * MIB))),
}


def refusal_under_a_cap(path):
    command = [*capped(768), COMMAND, "inspect", str(path), "--shuffle-window", "1MiB"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    path.unlink()
    message = without_folders(done.stdout + done.stderr)
    assert (done.returncode, path.name in message) == (1, True), message
    assert not tells_of_a_crash(message), message
    return message


@pytest.mark.parametrize("name", TERABYTES)
def test_a_header_that_claims_terabytes_is_refused_under_a_memory_cap(tmp_path, name):
    TERABYTES[name](tmp_path / name)
    refusal_under_a_cap(tmp_path / name)


@pytest.mark.parametrize("name", BEYOND_A_LIMIT)
def test_a_file_beyond_a_limit_is_refused_with_it_under_a_memory_cap(tmp_path, name):
    limit, write = BEYOND_A_LIMIT[name]
    write(tmp_path / name)
    message = refusal_under_a_cap(tmp_path / name)
    assert limit in message.replace(",", "").replace(".0 M", " M")


def test_a_dictionary_that_swells_to_gigabytes_kills_no_worker(start_server, tmp_path):
    swelling_parquet(path := tmp_path / "words.parquet")
    server = start_server(path, "--workers", 1, "--shuffle-window", "1MiB", prefix=capped(768))
    with pytest.raises((shardfeed.DatasetError, shardfeed.SampleError), match=r"words.*limit"):
        next(iter(server.connect()))
    assert "SIG" not in server.log


@pytest.mark.parametrize("nesting", [0, 1, 2])
def test_a_dictionary_page_that_claims_too_many_values_kills_no_reader(tmp_path, nesting):
    values = np.arange(10_000).reshape(-1, *[1] * nesting).tolist()
    pq.write_table(pa.table({"id": values}), path := tmp_path / "a.parquet", compression="none")
    # Its count grows by a byte to 134 million, at the cost of the optional flag `is_sorted`.
    honest, lying = bytes.fromhex("15a09c0115001200"), bytes.fromhex("15feffff7f150000")
    assert path.read_bytes().count(honest) == 1
    path.write_bytes(path.read_bytes().replace(honest, lying))
    with pytest.raises(shardfeed.Error, match=r"(?s)a\.parquet.*does not agree with its header"):
        read(path)


def kill_openers(waiting, parent, until):
    """Kills each process below `parent` that opens a held file, so that no retry gets through."""

    def ended():
        for pid in waiting():
            assert pid != parent, "the file is opened outside a reader"
            if pid in descendants(parent):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        return until()

    wait_until(ended, "the readers' deaths to be reported", timeout=30)


def test_a_reader_killed_in_inspect_is_reported_with_its_file_alone(spawn, tmp_path):
    source, _, paths = written(tmp_path, "jsonl", [2] * 12)
    with held(paths[5]) as waiting:
        process = spawn([COMMAND, "inspect", source, "--json", "--bad-files", "skip"])
        kill_openers(waiting, process.pid, until=lambda: process.poll() is not None)
    report = json.load(process.stdout)
    (bad,) = report["bad_files"]
    assert (process.returncode, report["samples"], Path(bad["file"]).name) == (0, 22, paths[5].name)
    assert "SIGKILL" in bad["message"]


def test_a_reader_killed_in_indexing_is_a_dataset_error_with_its_file(
    start_server, background, tmp_path
):
    source, _, paths = written(tmp_path / "data", "pt", [2] * 4)
    address = f"unix:{tmp_path}/s"
    with held(paths[2]) as waiting:
        server = start_server(source, "--workers", 1, listen=address, wait=False)
        connecting = background(server.connect)
        kill_openers(waiting, server.pid, until=connecting.done)
    with pytest.raises(shardfeed.DatasetError, match="SIGKILL") as raised:
        connecting.result()
    assert paths[2].name in str(raised.value)


@pytest.mark.parametrize("name", ["pt-select", "parquet"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_worker_that_keeps_dying_in_a_read_is_reported_with_its_file(
    start_server, background, tmp_path, name, shuffle
):
    source, options, paths = written(tmp_path / "data", name, [6] * 4)
    server = start_server(source, "--workers", 1, "--retries", 1, *flags(options))
    loader = server.connect(batch_size=24, shuffle=shuffle)
    with held(paths[2]) as waiting:
        reading = background(list, loader)
        kill_openers(waiting, server.pid, until=reading.done)
    with pytest.raises(shardfeed.WorkerDied, match=paths[2].name) as raised:
        reading.result()
    death = raised.value
    assert (Path(death.file).name, death.signal_name) == (paths[2].name, "SIGKILL")
    assert death.sample in range(12, 18)
    assert flat(map(ids, server.connect(batch_size=24))) == list(range(24))
