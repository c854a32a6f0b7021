"""The shuffle of files: how well it mixes, what decides it, and what it reads."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardfeed
import torch
from formats import FORMATS, flags, ids, inspect, read, write_tar
from harness import flat, wait_until

# At 64 bytes a row, 64 rows are left over from four whole windows of 128 KiB.
SIZES = [3000, 150, 1200, 40, 2000, 700, 366, 800]


def label_distances(order):
    """For each 256 rows, the total variation distance of their labels from the dataset's.

    A row's label is its file. A uniform shuffle gives about 0.06, and sorted rows at least 0.4.
    """
    labels = np.repeat(np.arange(len(SIZES)), SIZES)[order]
    batches = labels[len(order) % 256 :].reshape(-1, 256)
    shares = np.array([np.bincount(batch, minlength=len(SIZES)) / 256 for batch in batches])
    return np.abs(shares - np.divide(SIZES, len(order))).sum(axis=1) / 2


def neighbour_shares(order):
    """For each 64 rows, the share whose successor in the files is among them.

    A shuffle of blocks alone gives over 0.8, and so does a last window of what is left over.
    """
    return np.array([np.isin(rows + 1, rows).mean() for rows in np.reshape(order, (-1, 64))])


@pytest.mark.parametrize("name", ["npy", "parquet", "jsonl"])
def test_sorted_uneven_files_mix_well_up_to_the_last_window(tmp_path, name):
    source, _ = FORMATS[name](tmp_path, SIZES)
    assert inspect(source, shuffle_window="128KiB")["windows"] >= 4
    options = {"batch_size": 1024, "shuffle": True, "workers": 2, "shuffle_window": "128KiB"}
    with shardfeed.load(source, **options) as loader:
        for _ in range(2):
            order = flat(map(ids, loader))
            assert sorted(order) == list(range(sum(SIZES)))
            assert label_distances(order).mean() < 0.15
            assert label_distances(order).max() < 0.25
            assert neighbour_shares(order).max() < 0.25


@pytest.mark.filterwarnings("ignore:.*raise shuffle_window:RuntimeWarning")
@pytest.mark.parametrize("name", ["pt-select", "csv"])
def test_the_order_depends_on_seed_and_epoch_and_not_on_workers(start_server, tmp_path, name):
    source, options = FORMATS[name](tmp_path / "data", [90, 7, 150, 53])
    arguments = [source, "--shuffle-window", "2KiB", *flags(options)]

    def orders(server, batch_size):
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]:
            with server.connect(batch_size=batch_size, shuffle=True, seed=seed) as loader:
                loader.set_epoch(epoch)
                yield tuple(flat(map(ids, loader)))

    expected = list(orders(start_server(*arguments, "--workers", 1), 300))
    assert len(set(expected)) == 3
    assert list(orders(start_server(*arguments, "--workers", 4), 7)) == expected


def test_a_shuffle_with_few_blocks_in_a_window_is_warned_of(tmp_path, recwarn):
    source, _ = FORMATS["jsonl-gz"](tmp_path, [50] * 12)
    read(source, shuffle=True, shuffle_window="1MiB")
    assert not [warning for warning in recwarn if "shuffle_window" in str(warning.message)]
    with pytest.warns(RuntimeWarning, match="shuffle_window"):
        read(source, shuffle=True, shuffle_window="8KiB")


# 96 MiB, which is more than the workers' shared memory holds.
FILES, ROWS, ROW_BYTES = 6, 1024, 16 << 10
FILLING = "x" * ROW_BYTES


def write_parquet(path, numbers):
    table = pa.table({"id": numbers, "text": [FILLING] * ROWS, "other": [FILLING[::2]] * ROWS})
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, path, row_group_size=16, **options)
    return ROWS * ROW_BYTES


def write_jsonl(path, numbers):
    return path.write_text("".join(f'{{"id": {n}, "text": "{FILLING}"}}\n' for n in numbers))


def write_shard(path, numbers):
    write_tar(path, ({"__key__": str(n), "txt": FILLING.encode()} for n in numbers))
    return path.stat().st_size


def write_activations(path, numbers):
    prompts = torch.tensor(numbers)[:, None].repeat(1, 128).split(64)
    torch.save([[rows.clone() for _ in range(4)] for rows in prompts], path)
    return sum(rows.nbytes for rows in prompts)


def bytes_read(pids):
    return sum(int(Path(f"/proc/{pid}/io").read_text().split()[1]) for pid in pids)


def maps(pid, folder):
    return str(folder) in Path(f"/proc/{pid}/maps").read_text()


def bytes_cached(paths):
    """What the page cache holds of these files."""
    mincore = ctypes.CDLL(None).mincore
    pages = 0
    for path in paths:
        mapped = np.memmap(path, mode="r")
        cached = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
        size = ctypes.c_size_t(mapped.size)
        assert mincore(mapped.ctypes._as_parameter_, size, cached.ctypes._as_parameter_) == 0
        pages += np.count_nonzero(cached & 1)
    return pages * mmap.PAGESIZE


def evict(paths):
    for path in paths:
        with open(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if bytes_cached(paths):
        pytest.skip("the temporary folder's file system keeps its files in memory")


@pytest.mark.parametrize(
    ("extension", "write", "options", "numbers"),
    [
        ("parquet", write_parquet, {"columns": ["id", "text"]}, lambda batch: batch["id"]),
        ("jsonl", write_jsonl, {}, lambda batch: batch["id"]),
        ("tar", write_shard, {}, lambda batch: batch["__key__"]),
        ("pt", write_activations, {"select": 2}, lambda batch: batch[:, 0]),
    ],
    ids=["parquet", "jsonl", "tar", "pt"],
)
def test_four_workers_read_little_more_than_four_ranks_need(
    start_server, tmp_path, extension, write, options, numbers
):
    (folder := tmp_path / "data").mkdir()
    paths = [folder / f"{index}.{extension}" for index in range(FILES)]
    needed = sum(write(path, range(i * ROWS, (i + 1) * ROWS)) for i, path in enumerate(paths))
    server = start_server(folder, "--workers", 4, "--shuffle-window", "4MiB", *flags(options))
    ranks = [server.connect(batch_size=16, shuffle=True, rank=r, world_size=4) for r in range(4)]
    wait_until(lambda: len(ranks[0].workers) == 4, "a full pool")
    pids = [worker.pid for worker in ranks[0].workers]

    # A read through a mapping is no system call, and shows only in the pages that it brings in.
    maps_files = extension == "pt"
    if maps_files:
        evict(paths)
    before = bytes_read(pids)
    got, has_mapped = [], False
    for step in zip(*ranks, strict=True):
        got += [int(n) for batch in step for n in numbers(batch)]
        has_mapped = has_mapped or any(maps(pid, folder) for pid in pids)
    read_by_calls = bytes_read(pids) - before
    ratio = max(read_by_calls, bytes_cached(paths) if maps_files else 0) / needed
    for path in paths:
        path.unlink()

    assert sorted(got) == list(range(FILES * ROWS))
    assert has_mapped == maps_files
    # The lower bound shows that the count sees the reads.
    assert 0.8 < ratio <= 1.25


def write_rows(path, mebibytes):
    """Rows of 4 KiB, each of which starts with its number."""
    path.write_text(
        "".join(f'{{"id": {n}, "text": "{"x" * 4070}"}}\n' for n in range(mebibytes << 8))
    )
    return path


def test_one_rank_of_many_decodes_only_its_blocks_or_is_told_of_serve(tmp_path, start_server):
    path = write_rows(tmp_path / "a.jsonl", 32)
    server = start_server(path, "--workers", 2, "--shuffle-window", "4MiB")
    assert len(list(server.connect(batch_size=2, rank=5, world_size=1024))) == 4
    dataset = server.status()["datasets"][0]
    assert 0 < dataset["decoded_bytes"] < dataset["epoch_bytes"] / 100

    options = {"shuffle": True, "rank": 5, "world_size": 64, "workers": 1}
    with shardfeed.load(path, **options) as loader, pytest.warns(RuntimeWarning) as heard:
        for number in 0, 1:
            loader.set_epoch(number)
            list(loader)
    assert ["shardfeed serve" in str(warning.message) for warning in heard] == [True]


@pytest.mark.parametrize("buffer", ["300MiB", "64MiB"])
def test_jobs_decode_once_each_while_their_windows_fit(tmp_path, start_server, recwarn, buffer):
    path = write_rows(tmp_path / "a.jsonl", 384)
    server = start_server(path, "--workers", 2, "--shuffle-window", "96MiB", "--buffer", buffer)
    jobs = [server.connect(batch_size=256, shuffle=True, seed=seed) for seed in range(3)]
    steps = zip(*jobs, strict=True)
    if buffer == "64MiB":
        next(steps)
        assert any("--buffer 290MiB" in str(warning.message) for warning in recwarn)
        return
    # The next epoch is begun ahead of time, so the count is taken before this one ends.
    for _ in range(len(jobs[0]) * 7 // 8):
        next(steps)
    dataset = server.status()["datasets"][0]
    assert dataset["decoded_bytes"] <= 3 * dataset["epoch_bytes"]
    assert not recwarn
