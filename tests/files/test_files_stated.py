"""What a file says of itself is honoured, and a valid file is not called damaged."""

import datetime
import gzip
import io
import struct
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import shardfeed
import zstandard
from formats import assert_same, read, refusal, samples, warned, write

TOKENS = np.arange(100, 108)
WINDOWS = TOKENS.reshape(2, 4)


def megatron(folder, dtype="<i4", code=4):
    """Two sequences in one document, as Megatron-LM's `indexed_dataset.py` lays them out."""
    lengths, width = [5, 3], np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), 2)
    write(folder / "a.idx", head + struct.pack("<2i2q2q", *lengths, 0, 5 * width, 0, 2))
    return write(folder / "a.bin", TOKENS.astype(dtype).tobytes())


def llm_c(folder, dtype="<u2", magic=20240520, version=1):
    head = struct.pack("<3i", magic, version, len(TOKENS)).ljust(1024, b"\0")
    return write(folder / "a.bin", head + TOKENS.astype(dtype).tobytes())


def npy(folder, dtype="<u2"):
    np.save(folder / "a.npy", TOKENS.astype(dtype))
    return folder / "a.npy"


@pytest.mark.parametrize(
    ("make", "facts"),
    [
        (megatron, ("<i4", 4)),
        (megatron, ("<u2", 8)),
        (llm_c, ("<u2", 20240520, 1)),
        (llm_c, ("<u4", 20240801, 7)),
        (npy, ("<i8",)),
    ],
)
def test_tokens_have_the_type_that_their_file_states(tmp_path, make, facts):
    path = make(tmp_path, *facts)
    assert_same(read(path, seq_len=4), WINDOWS.astype(facts[0]))
    assert samples(tmp_path, seq_len=4) == WINDOWS.tolist()
    write(path, path.read_bytes()[:-8])
    assert "says that it has 8 tokens" in refusal(path, seq_len=4)


@pytest.mark.parametrize("make", [megatron, llm_c, npy])
def test_a_dtype_against_the_files_own_word_holds_with_a_warning(tmp_path, make):
    path = make(tmp_path)
    found = warned(path, path.name, "leave out dtype", format="tokens", dtype="uint16", seq_len=4)
    assert found == np.fromfile(path, "<u2").reshape(-1, 4).tolist()


def test_options_that_agree_with_the_file_give_no_warning(tmp_path):
    assert (
        samples(llm_c(tmp_path), dtype="uint16", header_bytes=1024, seq_len=4) == WINDOWS.tolist()
    )
    assert samples(megatron(tmp_path), dtype="int32", seq_len=4) == WINDOWS.tolist()


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_an_arrow_tensor_has_its_shape(tmp_path, name):
    save = pq.write_table if name == "a.parquet" else pyarrow.feather.write_feather
    images = np.arange(96, dtype="f4").reshape(2, 3, 2, 8)
    save(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images)}), tmp_path / name)
    assert_same(read(tmp_path / name), {"x": images})
    turned = pa.FixedShapeTensorArray.from_numpy_ndarray(images.transpose(0, 2, 1, 3))
    save(pa.table({"x": turned}), tmp_path / name)
    assert warned(tmp_path / name, "[1, 0, 2]") == [{"x": image} for image in images.tolist()]


def test_hive_keys_are_fields_when_named(tmp_path):
    table = pa.table({"x": [1.5, 2.5], "label": [0, -1], "town": ["São Paulo/SP", "7"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label", "town"])
    assert list(warned(tmp_path, '["label", "town"]', "columns")[0]) == ["x"]
    assert samples(tmp_path, columns=["town", "x", "label"]) == pq.read_table(tmp_path).to_pylist()
    assert samples(tmp_path, columns="label") == [{"label": -1}, {"label": 0}]


def test_a_hive_key_may_be_null_and_stand_beside_tensors(tmp_path):
    for label in "3", "__HIVE_DEFAULT_PARTITION__":
        np.savez(write(tmp_path / f"label={label}/a.npz", b""), x=np.ones((1, 2)))
    assert read(tmp_path, columns=["x", "label"])["label"] == [3, None]


def test_a_timestamp_that_nanoseconds_cannot_hold_is_an_error(tmp_path):
    def save(year, states_unit=False):
        table = pa.table({"at": [None, datetime.datetime(year, 1, 1)]})
        pq.write_table(table, tmp_path / "a.parquet", flavor="spark", store_schema=states_unit)

    save(1971)
    assert read(tmp_path)["at"] == [None, 365 * 86_400 * 10**9]
    save(9999, states_unit=True)
    assert read(tmp_path)["at"] == [None, np.datetime64("9999", "us").astype(int)]
    save(9999)
    with pytest.raises(shardfeed.SampleError, match=r'"at".*1677 to 2262'):
        read(tmp_path)


def test_a_column_of_an_unknown_logical_type_is_read_as_stored(tmp_path):
    table = pa.table({"word": ["a", "b"], "n": [1, 2]})
    pq.write_table(table, path := tmp_path / "a.parquet", store_schema=False)
    # After the name: the converted type UTF8, and the first member of the union of logical types.
    known, unknown = b"word\x25\x00\x4c\x1c\x00\x00", b"word\x6c\x0c\xc0\x02\x00\x00"
    assert path.read_bytes().count(known) == 1
    write(path, path.read_bytes().replace(known, unknown))
    assert samples(path) == pq.read_table(path).to_pylist()


def test_one_long_prompt_in_every_row(tmp_path):
    prompt, count = "Be helpful. " * 250, 25_000
    prompts = pa.DictionaryArray.from_arrays(np.zeros(count, "i4"), [prompt])
    pq.write_table(pa.table({"system": prompts}), tmp_path / "a.parquet", store_schema=False)
    with shardfeed.load(tmp_path, batch_size=5000, workers=1, shuffle_window="16MiB") as loader:
        assert [batch["system"].count(prompt) for batch in loader] == [5000] * 5


def test_zstd_with_the_longest_window(tmp_path):
    how = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=True)
    stream = zstandard.ZstdCompressor(compression_params=how).compressobj()
    path = write(tmp_path / "a.jsonl.zst", stream.compress(b'{"a": 1}\n') + stream.flush())
    assert samples(path) == [{"a": 1}]


def test_zeros_after_a_gzip_member_are_padding_and_other_bytes_are_damage(tmp_path):
    member = gzip.compress(b'{"a": 1}\n')
    assert len(samples(write(tmp_path / "a.jsonl.gz", (member + bytes(70_000)) * 2))) == 2
    assert "damaged" in refusal(write(tmp_path / "a.jsonl.gz", member + b"\0no gzip header"))


def shard(path, *names, link=None):
    with tarfile.open(path, "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        if link:
            member = tarfile.TarInfo("last.png")
            member.type, member.linkname = link, names[0]
            archive.addfile(member)
    return path


def test_dots_that_merge_samples_are_warned_of_and_dotted_fields_are_not(tmp_path):
    path = tmp_path / "a.tar"
    assert len(warned(shard(path, "22.05.png", "22.06.png", "23.01.png"), '"05.png"')) == 2
    assert len(warned(shard(path, "img.001.png", "img.002.png"), '"001.png"')) == 1
    assert len(samples(shard(path, "a.0.png", "a.1.png", "b.0.png", "b.seg.png"))) == 2


@pytest.mark.parametrize("link", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_linked_member_is_warned_of(tmp_path, link):
    assert len(warned(shard(tmp_path / "a.tar", "a.png", link=link), '"last.png"', "link")) == 1


def test_a_sparse_member_has_its_holes(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        file.write(b"HEAD")
        file.seek(1 << 20)
        file.write(b"TAIL")
    write(tmp_path / "b.npy", b"next")
    subprocess.run(
        ["tar", "--format=pax", "-Scf", "a.tar", "a.npy", "b.npy"], cwd=tmp_path, check=True
    )
    expected = [{"__key__": key, "npy": (tmp_path / f"{key}.npy").read_bytes()} for key in "ab"]
    assert samples(tmp_path / "a.tar") == expected
