"""What is tested on S3 alone, since the other stores share its code."""

import functools
import io
import os
import random
import signal
import struct
import threading
import time
from collections import Counter

import numpy as np
import pytest
import s3
import shardfeed
import torch
from formats import FORMATS, ids, inspect, read, values, write_tar
from harness import digests, flat, python_command, reserved_port, wait_until
from uploads import has_one_of, npy, put_parts, refusal, upload

STORE = f"s3://{s3.BUCKET}"
TRIES = 3
# Each fault of the mock, and words of which an error has one.
CAUSES = {
    "silent": ("timed out", "timeout", "silent"),
    "stall": ("timed out", "timeout", "silent"),
    "busy": ("503", "slowdown"),
    "cut": ("body", "short", "connection"),
    "reset": ("connection",),
}


def test_a_real_store_refuses_a_replaced_object_and_wrong_keys(seaweed, use, start_server):
    put_parts(seaweed, "guarded", 3)
    server = start_server(f"{STORE}/guarded", "--workers", 1)
    # It has the same size and header, so only its ETag tells.
    seaweed.put("guarded/part-01.npy", npy(range(90, 100)))
    with pytest.raises(shardfeed.SampleError) as raised:
        list(server.connect(batch_size=10))
    assert raised.value.file.endswith("part-01.npy")
    assert has_one_of(raised.value, "changed", "replaced")

    use(AWS_SECRET_ACCESS_KEY="wrong-secret-77d2")
    with pytest.raises(shardfeed.DatasetError, match=f"{STORE}/guarded") as raised:
        read(f"{STORE}/guarded", bad_files="skip")
    assert has_one_of(raised.value, "403", "signature", "forbidden")
    assert "wrong-secret-77d2" not in str(raised.value)


def test_only_the_selected_layer_is_fetched(mock):
    prompts = [torch.rand(8, tokens, 768) for tokens in (100, 180, 140, 220)]
    torch.save(prompts, stream := io.BytesIO())
    mock.put("acts/group.pt", stream.getvalue())
    expected = torch.cat([prompt[5] for prompt in prompts])

    assert torch.equal(read(f"{STORE}/acts", select=5), expected)
    requests = mock.requests_for("acts/group.pt")
    # Of eight layers. This leaves room for the index, and for reading into the next epoch.
    assert expected.nbytes <= sum(request.sent for request in requests) < 2.5 * expected.nbytes
    assert all({"range", "if-match"} <= set(r.headers) for r in requests if r.sent)


def test_a_worker_killed_in_a_request_costs_nothing(mock, start_server):
    put_parts(mock, "set", 12)
    options = {"batch_size": 7, "shuffle": True}
    quiet = digests(start_server(f"{STORE}/set", "--workers", 2).connect(**options))

    loader = start_server(f"{STORE}/set", "--workers", 1).connect(**options)
    (worker,) = wait_until(lambda: loader.workers)
    killed = threading.Event()

    def kill_once(request):
        if request.key == "set/part-05.npy" and not killed.is_set():
            os.kill(worker.pid, signal.SIGKILL)
            killed.set()

    mock.fault = kill_once
    assert digests(loader) == quiet
    assert [(death.pid, death.signal) for death in loader.failures] == [(worker.pid, 9)]


def test_a_lambda_transforms_samples_in_forked_workers(mock):
    numbers = put_parts(mock, "set", 3)
    offset = 5
    batch = read(f"{STORE}/set", workers=2, transform=lambda row: row + offset)
    assert np.array_equal(batch, values(numbers) + offset)


def test_without_keys_requests_are_anonymous(mock, monkeypatch):
    put_parts(mock, "set", 2)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert inspect(f"{STORE}/set")["samples"] == 20
    assert not any("authorization" in request.headers for request in mock.requests)


@pytest.mark.parametrize("fault", CAUSES)
def test_a_fault_that_lasts_is_an_error_until_it_ends(mock, use, start_server, background, fault):
    numbers = put_parts(mock, "read", 2)
    put_parts(mock, "indexed", 2)
    use(
        AWS_MAX_ATTEMPTS=TRIES,
        SHARDFEED_CACHE_DIR="none",
        AWS_READ_TIMEOUT="1s" if fault in ("silent", "stall") else "",
    )
    server = start_server(f"{STORE}/read", "--workers", 1, "--bad-files", "skip")
    mock.fault = lambda request: fault if str(request.key).endswith("01.npy") else None

    indexing = background(refusal, f"{STORE}/indexed", "--bad-files", "skip")
    with pytest.raises(shardfeed.SampleError) as raised:
        list(server.connect(batch_size=10))
    for prefix, text in ("read", str(raised.value)), ("indexed", indexing.result(120)):
        assert f"{STORE}/{prefix}/part-01.npy" in text
        assert has_one_of(text, *CAUSES[fault]), text
        assert s3.SECRET not in text + server.log
    assert 1 < len(mock.requests_for("indexed/part-01.npy")) <= TRIES
    # Reading ahead may ask for the block too.
    assert 1 < sum(r.fault is not None for r in mock.requests_for("read/part-01.npy")) <= 3 * TRIES

    mock.fault = lambda request: None
    assert flat(map(ids, server.connect(batch_size=10))) == numbers


def test_expired_credentials_are_named_but_not_shown(mock, use, start_server):
    put_parts(mock, "set", 2)
    use(SHARDFEED_CACHE_DIR="none", AWS_SESSION_TOKEN="IQoJb3JpZ2luX2Vj/token+5be07c14==")
    server = start_server(f"{STORE}/set", "--workers", 1)

    mock.fault = lambda request: "expired"
    with pytest.raises(shardfeed.SampleError) as raised:
        list(server.connect(batch_size=10))
    listing = refusal(f"{STORE}/set")
    mock.fault = lambda request: request.key and "expired"
    indexing = refusal(f"{STORE}/set", "--bad-files", "skip")

    for text in f"{raised.value} {vars(raised.value)}", listing, indexing:
        assert f"{STORE}/set" in text
        assert "expired" in text.lower()
        assert not has_one_of(text + server.log, "5be07c14", s3.SECRET)


def test_skipping_leaves_out_a_bad_object_but_never_an_unreachable_one(mock, use, tmp_path):
    use(AWS_MAX_ATTEMPTS=TRIES, SHARDFEED_CACHE_DIR="none")
    FORMATS["parquet"](tmp_path / "set", [10, 10])
    (tmp_path / "set" / "part-002.parquet").write_bytes(b"PAR1 and no more")
    source = upload(mock, tmp_path / "set")
    with shardfeed.load(source, bad_files="skip", workers=1, batch_size=7) as loader:
        assert flat(map(ids, loader)) == list(range(20))
        assert ["part-002.parquet" in str(error) for error in loader.skipped] == [True]

    mock.fault = lambda request: "reset" if request.key == "set/part-001.parquet" else None
    with pytest.raises(shardfeed.DatasetError, match=r"part-001\.parquet"):
        read(source, bad_files="skip")


def test_a_store_that_refuses_connections_is_an_error(use):
    with reserved_port() as port:
        use(**s3.settings(port))
        text = refusal(f"{STORE}/set", "--bad-files", "skip")
    assert f"{STORE}/set" in text
    assert has_one_of(text, "refused", "connect")


def test_files_reads_a_list_of_objects_before_and_after_a_fork(seaweed):
    put_parts(seaweed, "listed/a", 1)
    put_parts(seaweed, "listed/b", 3)
    files = shardfeed.Files([f"{STORE}/listed/b/part-0{{1,2}}.npy", f"{STORE}/listed/a"])
    assert ids(files[0][None]) == [10]
    loader = torch.utils.data.DataLoader(files, 5, num_workers=2, multiprocessing_context="fork")
    assert flat(map(ids, loader)) == [*range(10, 30), *range(10)]
    assert ids(files[-1][None]) == [9]
    with pytest.raises(shardfeed.DatasetError, match="one bucket"):
        len(shardfeed.Files([f"{STORE}/listed/a", __file__], format="npy"))


def test_a_card_and_an_index_beside_tokens_are_read_from_the_store(seaweed):
    card = "---\nconfigs:\n- data_files:\n  - {split: gold, path: b.bin}\n---\n"
    seaweed.put("stated/README.md", card.encode())
    for name, first in ("a", 0), ("b", 70_000):
        seaweed.put(f"stated/{name}.bin", np.arange(first, first + 2, dtype="<i4").tobytes())
        seaweed.put(
            f"stated/{name}.idx", b"MMIDIDX\0\0" + struct.pack("<QBQQiq2q", 1, 4, 1, 2, 2, 0, 0, 1)
        )
    assert read(f"{STORE}/stated", split="gold", seq_len=2).tolist() == [[70_000, 70_001]]


def test_seconds_of_throttling_are_waited_out_with_a_warning(mock, use):
    numbers = put_parts(mock, "set", 4)
    use(SHARDFEED_CACHE_DIR="none")

    def throttle():
        """For 3 s from the next request."""
        end = functools.cache(lambda: time.monotonic() + 3)
        mock.fault = lambda request: "busy" if time.monotonic() < end() else None

    throttle()
    with pytest.warns(RuntimeWarning, match="answers 503.*retrying"):
        loader = shardfeed.load(f"{STORE}/set", batch_size=10, workers=1, sample_timeout=1)
    with loader, pytest.warns(RuntimeWarning, match="answers 503.*retrying"):
        throttle()
        assert flat(map(ids, loader)) == numbers
        assert not loader.failures
    # The pauses grow: with the first alone there would be 40.
    assert 2 <= sum(r.fault is not None for r in mock.requests_for("set/part-03.npy")) <= 7


@pytest.mark.parametrize("fault", ["slow", "silent"])
def test_a_slow_or_silent_store_is_no_hanging_sample(mock, use, fault):
    numbers = put_parts(mock, "set", 1)
    use(SHARDFEED_CACHE_DIR="none", AWS_READ_TIMEOUT="4s")
    options = {"batch_size": 10, "workers": 1, "sample_timeout": 2, "retries": 0}
    with shardfeed.load(f"{STORE}/set", **options) as loader:
        mock.requests.clear()
        mock.fault = lambda request: None if mock.requests else fault
        assert flat(map(ids, loader)) == numbers
        assert not loader.failures


@pytest.mark.parametrize("cache", [{"cache_dir": "/proc/absent"}, {"cache_size": "1MiB"}])
def test_a_cache_without_room_downloads_no_more_than_none(mock, cache):
    data = b'{"text": "%s"}\n' % (b"x" * 1000) * 8000
    mock.put("a.jsonl", data)
    read(f"{STORE}/a.jsonl", shuffle=True, shuffle_window="16MiB", **cache)
    assert mock.downloaded() < 2.5 * len(data)


@pytest.mark.parametrize("cache", ["on", "off"])
def test_small_objects_are_fetched_many_at_a_time_by_one_worker(mock, use, cache):
    numbers = put_parts(mock, "set", 96, rows=1)
    use(**({"SHARDFEED_CACHE_DIR": "none"} if cache == "off" else {}))
    mock.latency = 0.5
    with shardfeed.load(f"{STORE}/set", batch_size=4, shuffle=True, workers=1) as loader:
        assert mock.most_in_flight >= 16
        mock.most_in_flight = 0
        assert sorted(flat(map(ids, loader))) == numbers
        assert mock.most_in_flight >= 16
    gets = Counter(r.key for r in mock.requests if r.key and r.sent)
    assert set(gets.values()) == {1 if cache == "on" else 2}


def test_a_shard_of_photos_takes_a_few_requests_and_is_fetched_once(mock, tmp_path):
    photos = [
        {"__key__": f"{n:04}", "jpg": random.Random(n).randbytes(100_000)} for n in range(200)
    ]
    write_tar(path := tmp_path / "photos.tar", photos)
    mock.put("photos.tar", path.read_bytes())
    batch = read(f"{STORE}/photos.tar")
    assert batch["jpg"] == [photo["jpg"] for photo in photos]
    assert len(mock.requests) < 20
    assert mock.downloaded() == path.stat().st_size


def test_a_copy_that_is_damaged_in_its_middle_is_fetched_again(mock, cache_dir):
    tokens = np.arange(1 << 20, dtype="<u4")
    mock.put("tokens.bin", tokens.tobytes())
    options = {"dtype": "uint32", "seq_len": 256}
    assert np.array_equal(read(f"{STORE}/tokens.bin", **options).ravel(), tokens)
    looks = [r for r in mock.requests if "tokens.idx" in str(r.key) or not r.key]
    assert len(looks) <= 2

    copy = max(cache_dir.rglob("*.copy"), key=lambda path: path.stat().st_size)
    damaged = bytearray(copy.read_bytes())
    damaged[len(damaged) * 2 // 3] ^= 1
    copy.write_bytes(damaged)
    mock.requests.clear()
    assert np.array_equal(read(f"{STORE}/tokens.bin", **options).ravel(), tokens)
    assert mock.downloaded() == 1 << 20


@pytest.mark.parametrize("name", ["tar-zst", "jsonl", "parquet", "npy"])
def test_eight_ranks_that_start_together_download_each_object_once(mock, spawn, tmp_path, name):
    FORMATS[name](tmp_path / "set", [1000] * 4)
    source, mock.latency = upload(mock, tmp_path / "set"), 0.02
    script = """
        import sys, shardfeed
        options = {"block_bytes": "64KiB"} if sys.argv[3] == "tar-zst" else {}
        with shardfeed.load(sys.argv[1], batch_size=50, shuffle=True, rank=int(sys.argv[2]),
                            world_size=8, workers=1, output="numpy", **options) as loader:
            print(sum(1 for _ in loader))
    """
    ranks = [spawn(python_command(script, source, rank, name)) for rank in range(8)]
    assert [rank.communicate()[0] for rank in ranks] == ["10\n"] * 8
    ranges = Counter((r.key, r.headers["range"]) for r in mock.requests if r.key and r.sent)
    assert set(ranges.values()) == {1}
    assert mock.downloaded() < 1.3 * sum(len(data) for data, _ in mock.objects.values())


def test_one_rank_of_many_fetches_only_its_blocks(mock):
    tokens = np.arange(8 << 20, dtype="<u4")
    mock.put("tokens.bin", tokens.tobytes())
    options = {"dtype": "uint32", "seq_len": 256, "shuffle_window": "4MiB", "output": "numpy"}
    for shuffle, size in (False, 8), (True, 1):
        mock.requests.clear()
        ranks = {"rank": 5, "world_size": 1024, "batch_size": size, "shuffle": shuffle}
        with shardfeed.load(f"{STORE}/tokens.bin", workers=2, **ranks, **options) as loader:
            rows = np.concatenate(list(loader))
            assert np.array_equal(rows, rows[:, :1] + np.arange(256)) and len(rows) == 32
        # A block has 16 KiB, and the next epoch may have been begun.
        assert mock.downloaded() <= (2 * 32 + 2) * (16 << 10)
