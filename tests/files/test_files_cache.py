"""The cache, and `shardfeed prepare`."""

import os
import random
import shutil
import signal
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import shardfeed
from formats import FORMATS, held, ids, inspect, read, samples, write, write_lines
from harness import (
    COMMAND,
    cli,
    descendants,
    digests,
    flat,
    in_mount_namespace,
    python_command,
    wait_until,
)

OPTIONS = {"block_bytes": "4KiB", "shuffle_window": "64KiB"}
FLAGS = "--block-bytes=4KiB", "--shuffle-window=64KiB"
pytestmark = pytest.mark.filterwarnings("ignore:.*(cache_dir is off|cache cannot take)")


def epoch(source, **options):
    options = {"batch_size": 100, "shuffle": True, "workers": 2, "output": "numpy", **options}
    with shardfeed.load(source, **OPTIONS, **options) as loader:
        return digests(loader)


@pytest.fixture
def shards(tmp_path, cache_dir):
    FORMATS["jsonl-gz"](tmp_path / "set", [500] * 6)
    return tmp_path / "set"


def entries(folder, kind="*"):
    return {path: path.stat().st_ino for path in folder.glob(f"v1/*/*.{kind}")}


def opens_none(paths, start):
    """Whoever opened one would wait for good."""
    with ExitStack() as stack:
        openers = [stack.enter_context(held(path)) for path in paths]
        result = start()
        assert flat(waiting() for waiting in openers) == []
        return result


@pytest.mark.parametrize("name", ["jsonl-zst", "csv", "tar", "parquet", "pt", "tokens"])
def test_a_second_start_opens_no_file_even_at_another_path(tmp_path, cache_dir, name):
    folder, options = FORMATS[name](tmp_path / "set", [30, 20, 10])
    first = inspect(folder, **options)
    moved = (tmp_path / "set").rename(tmp_path / "mounted")
    assert opens_none(list(moved.iterdir()), lambda: inspect(moved, **options)) == first
    assert ids(read(moved, **options)) == list(range(60))


def test_adding_a_shard_costs_one_and_errors_name_the_right_files(shards):
    inspect(shards)
    old = list(shards.iterdir())
    write_lines(shards / "a.jsonl", [{"id": 0}])
    assert opens_none(old, lambda: inspect(shards))["samples"] == 3001

    write(shards.parent / "b/1.csv", "x\n1\n2\n3\nfour\n5\n" + "6\n" * 100)
    for _ in "cold", "warm":
        (warning,) = inspect(shards.parent / "b")["warnings"]
        assert "1.csv" in warning
        write(shards.parent / "b/0.csv", "y\n1\n")


def test_a_file_is_never_taken_for_one_of_the_same_name_size_and_time(tmp_path, cache_dir):
    def put(path, number):
        # Both ends and the size stay, and only a row in the middle differs.
        records = [{"id": number if n == 1234 else 1000} for n in range(5000)]
        write(path, "".join(f'{{"id": {it["id"]}}}\n' for it in records).encode("utf-16"))
        os.utime(path, ns=(10**18, 10**18))
        return records

    for folder, number in ("a", 1111), ("b", 2222), ("a", 3333):
        records = put(path := tmp_path / folder / "x.jsonl", number)
        assert samples(path, block_bytes="1KiB") == records
    assert len(entries(cache_dir, "blocks")) == 3


def test_a_file_that_changes_in_mid_run_is_not_served_from_the_cache(shards, start_server):
    epoch(shards)
    server = start_server(shards, *FLAGS, "--workers", 1)
    os.utime(shards / "part-003.jsonl.gz")
    with pytest.raises(shardfeed.SampleError, match="changed"):
        list(server.connect(batch_size=100))


def test_processes_killed_at_random_while_they_fill_it_leave_it_sound(tmp_path, cache_dir, spawn):
    folder, _ = FORMATS["jsonl-gz"](tmp_path / "set", [1500] * 24)
    expected, rng = epoch(folder, cache_dir="none"), random.Random(14)
    cut_short = 0
    for _ in range(10):
        known = len(entries(cache_dir))
        fillers = [spawn([COMMAND, "prepare", folder, *FLAGS]) for _ in range(4)]
        while len(entries(cache_dir)) <= known and fillers[0].poll() is None:
            time.sleep(0.001)
        for filler in rng.sample(fillers, 4):
            time.sleep(rng.uniform(0, 0.01))
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for pid in rng.sample(pids := [filler.pid, *descendants(filler.pid)], len(pids)):
                    os.kill(pid, signal.SIGKILL)
            filler.kill()
        cut_short += sum(filler.wait() == -signal.SIGKILL for filler in fillers)
    assert cut_short >= 4
    assert epoch(folder) == expected
    assert len(entries(cache_dir, "blocks")) == 24


def test_damaged_entries_are_made_again(shards, cache_dir):
    expected, rng = epoch(shards), random.Random(1)
    sound = {path: path.read_bytes() for path in entries(cache_dir)}
    for path, data in [*sound.items(), (cache_dir / "v1/used", bytes(16))]:
        flipped = bytearray(data)
        flipped[rng.randrange(len(data) - 8)] ^= 1
        path.write_bytes(rng.choice([b"", data[: len(data) // 2], flipped, rng.randbytes(99)]))
    assert epoch(shards) == expected
    assert {path: path.read_bytes() for path in entries(cache_dir)} == sound


def test_it_may_be_deleted_in_mid_run(tmp_path, cache_dir):
    folder, _ = FORMATS["tar-zst"](tmp_path / "set", [200] * 4)
    expected = epoch(folder, batch_size=20)
    with shardfeed.load(folder, batch_size=20, shuffle=True, output="numpy", **OPTIONS) as loader:
        shutil.rmtree(cache_dir)
        batches = [(batch, shutil.rmtree(cache_dir, ignore_errors=True))[0] for batch in loader]
    assert digests(batches) == expected


def test_it_removes_no_file_that_it_did_not_make(tmp_path, cache_dir):
    folder, _ = FORMATS["jsonl-gz"](tmp_path / "set", [2000] * 32)
    names = ["notes.index", "v1/ab/mine.blocks", f"v1/ab/{'cd' * 20}.copy", f"v1/{'a' * 40}.copy"]
    foreign = [write(cache_dir / name, bytes(100_000)) for name in names]
    for path in foreign:
        os.utime(path, (0, 0))
    epoch(folder, cache_size="1MiB")
    assert 0 < len(entries(cache_dir, "blocks")) - 1 < 32
    assert all(path.exists() for path in foreign)


READ = """
    import sys, shardfeed
    with shardfeed.load(sys.argv[1], batch_size=100, shuffle=True, workers=2, output="numpy",
                        block_bytes="4KiB", shuffle_window="64KiB", cache_size="1GiB") as loader:
        print([number for batch in loader for number in batch["id"].tolist()])
"""


def read_with_mounts(spawn, script, source):
    command = [*in_mount_namespace(script), *python_command(READ, source)]
    return spawn(command, stderr=-1).communicate()


def test_a_full_disk_and_a_folder_that_cannot_be_written_are_survived(shards, cache_dir, spawn):
    read_only = f"mount --bind {cache_dir} {cache_dir}; mount -o remount,bind,ro {cache_dir}"
    order, told = read_with_mounts(spawn, read_only, shards)
    assert "cannot be written" in told
    full, told = read_with_mounts(spawn, f"mount -t tmpfs -o size=48k none {cache_dir}", shards)
    assert "free its disk" in told
    assert full == order == read_with_mounts(spawn, "true", shards)[0] != ""

    # What has been prepared is read from it all the same.
    assert read_with_mounts(spawn, read_only, shards) == (order, "")
    command = [*in_mount_namespace(read_only), COMMAND, "inspect", shards, *FLAGS]
    assert opens_none(list(shards.iterdir()), lambda: spawn(command).wait(60)) == 0


def test_by_default_it_is_private_and_in_the_users_cache_folder(shards, tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDFEED_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    read(shards, cache_dir="none")
    assert not (tmp_path / "home").exists()
    read(shards)
    assert len(entries(tmp_path / "home/shardfeed")) == 6
    assert (tmp_path / "home/shardfeed").stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/absent")
    assert len(samples(shards)) == 3000


def test_two_prepares_divide_the_files_and_serve_reads_none(shards, tmp_path, start_server):
    config = write(
        tmp_path / "serve.toml",
        'cache_dir = "shared"\ncache_size = "1GiB"\n[datasets.set]\nsource = "set"\n'
        'block_bytes = "4KiB"\nshuffle_window = "64KiB"\nworkers = 1\n',
    )
    expected, paths = epoch(shards), sorted(shards.iterdir())
    del os.environ["SHARDFEED_CACHE_DIR"]
    for number in 0, 1:
        arguments = "prepare", "--config", config, "--shard", f"{number}/2"
        done = opens_none(paths[1 - number :: 2], lambda: cli(*arguments))  # noqa: B023
        assert done.stdout.startswith("set: 3 files,"), done.stderr
    made = entries(tmp_path / "shared")
    assert len(made) == 12
    server = opens_none(paths, lambda: start_server("--config", config))
    assert digests(server.connect(batch_size=100, shuffle=True)) == expected
    assert entries(tmp_path / "shared") == made


def test_prepare_says_why_it_cannot(shards):
    for flags, words in {
        ("--shard", "2/2"): "0 to N-1",
        ("--cache-dir", "none"): "no cache",
        ("--cache-dir", "/proc/absent"): "cannot be written",
    }.items():
        done = cli("prepare", shards, *flags)
        assert done.returncode != 0 and words in done.stderr
    assert "only the index is kept" in cli("prepare", shards, *FLAGS, "--cache-size=40KiB").stderr
    write(shards / "part-009.jsonl.gz", b"{")
    assert "part-009" in cli("prepare", shards).stderr


def test_status_shows_the_bytes_indexed_and_the_time_left(shards, start_server):
    paths = sorted(shards.iterdir())
    sizes, address = [path.stat().st_size for path in paths], f"unix:{shards.parent}/socket"
    with held(paths[-1]):
        server = start_server(shards, "--workers", 1, wait=False, listen=address)
        wait_until(lambda: cli("status", address).returncode == 0)
        wait_until(lambda: server.status()["datasets"][0]["stored_bytes"] == sum(sizes))
        wait_until(lambda: server.status()["datasets"][0]["indexed_bytes"] == sum(sizes[:-1]))
        assert "5 of 6 files indexed (" in (text := cli("status", address).stdout)
        assert " left" in text
