"""The CPU time of processes."""

import time
from collections.abc import Iterable


def cpu_seconds(pids: Iterable[int]) -> float:
    """From each process's CPU clock, since the ticks in /proc are too coarse for this."""
    # How Linux numbers the clock that clock_getcpuclockid(3) gives.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
