"""Large compressed shards of JSON Lines, from an empty cache, beside `datasets` streaming."""

import json
import os
import sysconfig
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import shardfeed
import zstandard

from bench import DATA
from bench.child import forked
from bench.files import written
from bench.memory import proportional_mb, watching
from bench.result import Result, Series, faster, no_growth, under

SHARDS, SHARD_BYTES, GROWTH = 8, 1 << 30, 10
DOCUMENT, BATCH, WORKERS, SHUFFLE_BUFFER = 4000, 256, 2, 10_000
WINDOW_MB = (256 << 20) / 1e6


@cache
def _documents() -> list[bytes]:
    """Stretches of Python's own library, as JSON. They repeat too rarely for zstd to see."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text() for path in paths)
    starts = np.random.default_rng(0).permutation(range(0, len(text) - DOCUMENT, DOCUMENT))
    return [json.dumps(text[start : start + DOCUMENT]).encode() for start in starts]


def _folder(shard_bytes: int) -> tuple[Path, int]:
    """With its number of rows, which are numbered from 0."""
    rows = shard_bytes * len(_documents()) // sum(len(text) + 25 for text in _documents())

    def write(path: Path, _: np.random.Generator) -> None:
        first = int(path.name[0]) * rows
        with zstandard.open(path, "wb") as file:
            for number, text in zip(range(first, first + rows), cycle(_documents())):
                file.write(b'{"id": %d, "text": %s}\n' % (number, text))

    names = [f"{number}.jsonl.zst" for number in range(SHARDS)]
    return written(f"shards-{shard_bytes}", names, write), SHARDS * rows


def _consume(batches: Iterable[Any], rows: int) -> None:
    seen = np.zeros(rows, np.int64)
    for batch in batches:
        seen[np.asarray(batch["id"])] += len(batch["text"][0]) == DOCUMENT
    if not (seen == 1).all():
        raise RuntimeError("an epoch did not have each row once")


def _megabytes() -> float:
    """Of this process and all below it."""
    total = 0.0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(OSError, KeyError):
            total += proportional_mb([process.pid], "Anon", "Shmem")
    return total


def _load(folder: Path, cache_dir: str) -> shardfeed.Loader:
    options: dict[str, Any] = {"batch_size": BATCH, "shuffle": True, "workers": WORKERS}
    return shardfeed.load(folder, block_bytes="4MiB", cache_dir=cache_dir, **options)


def _ours(folder: Path, rows: int) -> tuple[float, float, float, float]:
    """Seconds to the first batch, to the end, and to the first batch again; and the peak memory."""
    before, peaks = _megabytes(), Series("", "")
    with tempfile.TemporaryDirectory(dir=DATA) as cache_dir:
        start = time.perf_counter()
        with _load(folder, cache_dir) as loader:
            batches = iter(loader)
            head, first = next(batches), time.perf_counter() - start
            _consume((batch for part in ([head], batches) for batch in part), rows)
            whole = time.perf_counter() - start
        start = time.perf_counter()
        with _load(folder, cache_dir) as loader:
            next(iter(loader))
            second = time.perf_counter() - start
    # Watching takes CPU, so it has a run of its own.
    with (
        tempfile.TemporaryDirectory(dir=DATA) as cache_dir,
        watching(_megabytes, peaks),
        _load(folder, cache_dir) as loader,
    ):
        _consume(loader, rows)
    return first, whole, second, peaks.median - before


def _streaming(folder: Path, rows: int) -> float:
    with tempfile.TemporaryDirectory(dir=DATA) as home:
        os.environ.update(HF_HOME=home, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        import datasets  # type: ignore[import-untyped]
        from torch.utils.data import DataLoader

        start, files = time.perf_counter(), sorted(map(str, folder.iterdir()))
        stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        stream = stream.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
        _consume(DataLoader(stream, BATCH, num_workers=WORKERS), rows)
        return time.perf_counter() - start


@dataclass(frozen=True)
class Shards:
    target: float
    second_start_at_most: float

    def measure(self, runs: int) -> Result:
        large, small = _folder(SHARD_BYTES), _folder(SHARD_BYTES // GROWTH)
        first, second = Series("first start", "s"), Series("second start", "s")
        ours, peer = Series("first start and one epoch", "s"), Series("datasets, streaming", "s")
        memory, small_memory = Series("peak memory", "MB"), Series("a tenth: peak memory", "MB")
        small_time = Series("a tenth: first start and one epoch, ten times", "s")
        for _ in range(runs):
            figures = forked(partial(_ours, *large))
            for series, value in zip((first, ours, second, memory), figures, strict=True):
                series.values.append(value)
            peer.values.append(forked(partial(_streaming, *large)))
            _, seconds, _, megabytes = forked(partial(_ours, *small))
            small_time.values.append(GROWTH * seconds)
            small_memory.values.append(megabytes)
        title = "8 `.jsonl.zst` shards of 1 GiB"
        return Result(
            [first, second, ours, peer, memory, small_time, small_memory],
            [
                faster(f"{title}: the rate over that of `datasets`", ours, peer, self.target),
                no_growth(
                    f"{title}: second start over first", second, first, self.second_start_at_most
                ),
                under(f"{title}: peak memory", memory.median, "MB", round(3 * WINDOW_MB)),
                no_growth(f"{title} over a tenth: time for each byte", ours, small_time, 1.25),
                no_growth(f"{title} over a tenth: peak memory", memory, small_memory, 1.25),
            ],
        )
