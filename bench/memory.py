"""The memory of processes. Pages of files are left out, since the kernel can drop them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from bench.result import Series

SAMPLE_SECONDS = 0.02


def anonymous_mb(pid: int) -> float:
    """Heap and stacks."""
    return _megabytes(pid, "status", "RssAnon")


def proportional_mb(pids: Iterable[int], *kinds: Literal["Anon", "Shmem"]) -> float:
    """A page that several of them share counts once. Batch buffers are `Shmem`."""
    keys = [f"Pss_{kind}" for kind in kinds]
    return sum(_megabytes(pid, "smaps_rollup", *keys) for pid in pids)


@contextmanager
def watching(read: Callable[[], float], peaks: Series) -> Iterator[None]:
    """Adds to `peaks` the most that `read` gave during the block."""
    done = threading.Event()

    def watch() -> float:
        peak = read()
        while not done.wait(SAMPLE_SECONDS):
            peak = max(peak, read())
        return max(peak, read())

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    peaks.values.append(watcher.result())


def _megabytes(pid: int, file: str, *keys: str) -> float:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    values = dict(line.split(":", 1) for line in lines)
    return sum(int(values[key].removesuffix("kB")) for key in keys) * 1024 / 1e6
