"""Compressed files and row groups that are cut into blocks."""

import gzip
import json
import re
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardfeed
import zstandard
from formats import FORMATS, flags, ids, inspect, refusal, samples, warned, write, write_lines
from harness import cli, digests, flat

COMPRESSED = ["jsonl-gz", "jsonl-zst", "csv-gz", "tsv-zst", "tar-gz", "tar-zst"]
LINE = b'{"text": "' + b"x" * (4096 - 13) + b'"}\n'


def epoch(source, **options):
    options = {"batch_size": 64, "workers": 2, "output": "numpy", **options}
    with shardfeed.load(source, **options) as loader:
        return list(loader)


@pytest.mark.parametrize("name", [*COMPRESSED, "parquet"])
def test_blocks_give_the_same_rows_with_and_without_a_cache(tmp_path, name):
    folder, _ = FORMATS[name](tmp_path / "set", [700, 1, 300])
    for path in (tmp_path / "set").glob("*.parquet"):
        pq.write_table(pq.read_table(path), path, row_group_size=400)
    assert inspect(folder)["blocks"] <= 4 < 15 < inspect(folder, block_bytes="1KiB")["blocks"]
    whole = epoch(folder)
    assert digests(epoch(folder, block_bytes="1KiB")) == digests(whole)

    options = {"block_bytes": "1KiB", "shuffle": True, "shuffle_window": "16KiB"}
    shuffled = epoch(folder, **options)
    assert sorted(flat(map(ids, shuffled))) == list(range(1001))
    with pytest.warns(RuntimeWarning, match="cache_dir is off"):
        assert digests(epoch(folder, cache_dir="none", **options)) == digests(shuffled)
    files = shardfeed.Files(folder, block_bytes="1KiB")
    assert str(files[650]) == str(shardfeed.Files(folder)[650])


def test_text_as_people_save_it_is_cut_where_its_rows_end(tmp_path):
    records = [{"id": number, "text": f"é\n{number}"} for number in range(500)]
    rows = "".join(f'{it["id"]},"{it["text"]}"\r\n' for it in records)
    for name, content, options in [
        ("a.json.gz", gzip.compress(json.dumps(records, indent=1).encode()), {}),
        ("b.json.gz", gzip.compress(json.dumps({"a": 1, "b": records}).encode()), {"select": "b"}),
        ("c.csv", f"id,text\r\n{rows}".encode("utf-16"), {}),
        ("d.csv.gz", gzip.compress(f"id,text\r\n{rows}".strip().encode("utf-8-sig")), {}),
        (
            "e.csv",
            f"title\nid,text\n{rows}".encode("cp1252"),
            {"encoding": "cp1252", "header_bytes": 6},
        ),
    ]:
        path = write(tmp_path / name, content)
        assert inspect(path, block_bytes="1KiB", **options)["blocks"] > 4
        assert samples(path, block_bytes="1KiB", **options) == records, name


def test_a_large_row_group_of_any_types_is_cut(tmp_path):
    count = 3000
    table = pa.table(
        {
            "kind": pa.array([f"k{n % 7}" for n in range(count)]).dictionary_encode(),
            "tokens": [list(range(n % 5)) if n % 11 else None for n in range(count)],
            "pair": [{"a": n, "b": [str(n)]} for n in range(count)],
            "time": pa.array(range(count), pa.timestamp("ms")),
            "blob": [b"b" * (n % 90) for n in range(count)],
        }
    )
    pq.write_table(table, path := tmp_path / "a.parquet", data_page_size=512, write_batch_size=50)
    for options in {}, {"columns": ["blob", "tokens"]}:
        assert inspect(path, block_bytes="4KiB", **options)["blocks"] > 20
        assert samples(path, block_bytes="4KiB", **options) == samples(path, **options)


def test_it_is_the_default_only_where_there_is_no_order_to_keep(tmp_path):
    records = [{"id": n, "text": np.random.default_rng(n).bytes(500).hex()} for n in range(6000)]
    lines = write_lines(tmp_path / "plain", records).read_bytes()
    path = write(tmp_path / "set/train.jsonl.gz", gzip.compress(lines, 1))
    array = write(tmp_path / "a.json.gz", gzip.compress(json.dumps(records).encode(), 1))
    mixed = write(tmp_path / "b.jsonl.gz", gzip.compress(lines + b'{"id": "x"}', 1))
    assert inspect(path)["blocks"] == 1
    assert [inspect(it)["blocks"] for it in (array, mixed)] == [2, 2]
    assert inspect(path.parent, split="train")["blocks"] == inspect(path, raw="id")["blocks"] == 2

    def state(source, **options):
        with shardfeed.load(source, workers=1, **options) as loader:
            return loader.state_dict()

    assert state(array) == state(array, block_bytes="4MiB") != state(array, block_bytes="1MiB")
    assert state(path) == state(path, block_bytes="1GiB") != state(path, block_bytes="4MiB")


def write_repeated(path, mebibytes, noise=0):
    """Frames of a mebibyte each. `noise` is the bytes in each that do not compress."""
    text = np.random.default_rng(0).bytes(noise).hex().encode()
    first = b'{"text": "' + text + b'"}\n'
    return write(path, zstandard.compress(first + LINE * 255) * mebibytes)


def test_a_shard_of_over_two_gibibytes_is_read_in_little_memory(tmp_path):
    path = write_repeated(tmp_path / "a.jsonl.zst", 2100, noise=8000)
    options = {"batch_size": 1024, "shuffle": True, "shuffle_window": "64MiB", "workers": 2}
    with shardfeed.load(path, **options) as loader:
        assert len(loader) == 2100 // 4
        for _, batch in zip(range(40), loader, strict=False):
            assert {len(text) for text in batch["text"]} <= {4083, 16000}
        peaks = [
            int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
            for pid in (worker.pid for worker in loader.workers)
        ]
    assert max(peaks) < 2 * (64 << 20) + (256 << 20)
    # Release 0.1 left it out, and states refer to that.
    assert "block_bytes" in refusal(path, bad_files="skip")


def test_only_block_bytes_lets_a_file_expand_without_limit(tmp_path):
    path = write_repeated(tmp_path / "a.jsonl.zst", 80)
    assert "block_bytes" in refusal(path, shuffle_window="1MiB")
    assert inspect(path, shuffle_window="1MiB", block_bytes="64KiB")["samples"] == 80 * 256


def test_sorted_shards_mix_with_a_cache_smaller_than_the_corpus(tmp_path, cache_dir):
    folder, _ = FORMATS["jsonl-zst"](tmp_path / "set", [4000] * 32)
    options = {"shuffle": True, "shuffle_window": "512KiB", "batch_size": 500}
    with pytest.warns(RuntimeWarning, match="block_bytes"):
        assert len({number // 4000 for number in ids(epoch(folder, **options)[0])}) <= 2

    def used():
        return sum(path.stat().st_size for path in cache_dir.rglob("*.*"))

    roomy = epoch(folder, block_bytes="8KiB", **options)
    size = used() // 2
    for batch in roomy:
        assert len({number // 4000 for number in ids(batch)}) >= 7
    for path in cache_dir.rglob("*.blocks"):
        path.unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert digests(epoch(folder, block_bytes="8KiB", cache_size=size, **options)) == digests(
            roomy
        )
    assert size / 2 < used() <= size


def test_a_cache_too_small_for_a_group_is_said_at_the_start(tmp_path):
    folder, _ = FORMATS["csv-gz"](tmp_path / "set", [3000] * 2)
    found = warned(
        folder, "need about", "cache_size is 8.0 KiB", block_bytes="8KiB", cache_size="8KiB"
    )
    assert [row["id"] for row in found] == list(range(6000))


def test_a_cache_that_proves_too_small_is_warned_of_and_one_run_is_enough_in_order(tmp_path):
    rng = np.random.default_rng(0)
    pool = [rng.bytes(200).hex() for _ in range(500)]
    for part in range(6):
        table = pa.table({"text": [pool[n] for n in rng.integers(500, size=4000)]})
        pq.write_table(table, tmp_path / f"{part}.parquet", compression="zstd")
    # The files take a tenth of what their blocks do.
    options = {"block_bytes": "64KiB", "cache_size": "2MiB", "shuffle_window": "1MiB"}
    assert len(samples(tmp_path, **options)) == 24_000
    assert len(warned(tmp_path, "raise cache_size", shuffle=True, **options)) == 24_000
    assert "removed from the cache again" in cli("prepare", tmp_path, *flags(options)).stderr


def test_a_block_of_categories_or_views_holds_only_its_own_values(tmp_path, cache_dir):
    texts = pa.array(np.random.default_rng(n).bytes(50).hex() for n in range(5000))
    nested = pa.ListArray.from_arrays(range(5001), texts.dictionary_encode())
    table = pa.table({"a": texts.dictionary_encode(), "b": texts.cast("string_view"), "c": nested})
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert samples(path, block_bytes="32KiB") == samples(path)
    assert sum(it.stat().st_size for it in cache_dir.rglob("*.blocks")) < path.stat().st_size


def test_cutting_changes_no_row_of_objects_whose_keys_are_data(tmp_path):
    lines = (json.dumps({"m": {f"k{n % 2000}": n}}) for n in range(100_000))
    path = write(tmp_path / "a.jsonl.gz", gzip.compress("\n".join(lines).encode()))
    assert (
        shardfeed.Files(path, block_bytes="64KiB")[1]
        == shardfeed.Files(path)[1]
        == {"m": {"k1": 1}}
    )
