"""Files that are read once: from making the loader, which indexes them, to the epoch's end."""

import os
import tempfile
import time
from dataclasses import dataclass
from functools import partial

from bench.child import launched
from bench.consumer import consume
from bench.feeds import Side
from bench.files import Files
from bench.result import Result, Series, faster


@dataclass(frozen=True)
class FirstEpoch:
    workload: Files
    ours: Side
    peer: Side
    # Whether the files are dropped from the page cache before each run.
    is_cold: bool

    def measure(self, runs: int) -> Result:
        times = {side: Series(side.name, "s") for side in (self.ours, self.peer)}
        sizes = set()
        for _ in range(runs):
            for side, series in times.items():
                with tempfile.TemporaryDirectory() as cache:
                    environment = {**side.environment, "SHARDFEED_CACHE_DIR": cache}
                    seconds, size = launched(partial(self._run, side), environment, side.confined)
                series.values.append(seconds)
                sizes.add(size)
        if len(sizes) > 1:
            raise RuntimeError(f"the epochs had different numbers of bytes: {sizes}")
        source = "from the disk" if self.is_cold else "from the page cache"
        subject = f"{self.workload.name}, start and first epoch {source}: over {self.peer.name}"
        return Result(
            [*times.values()], [faster(subject, times[self.ours], times[self.peer], None)]
        )

    def _run(self, side: Side) -> tuple[float, int]:
        for path in self.workload.folder().iterdir():
            with path.open("rb") as file:
                if self.is_cold:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                else:
                    while file.read(1 << 24):
                        pass
        with side.feed(self.workload) as open_loader:
            start = time.perf_counter()
            size = consume(open_loader())
            return time.perf_counter() - start, size
