"""The table of benchmarks. A new comparison is a row here, and a feed if its peer is new."""

from typing import Protocol

from bench import feeds, tcp
from bench.latency import FirstBatch, Respawn
from bench.race import Race
from bench.result import Result
from bench.workloads import FASHION, LARGE


class Row(Protocol):
    def measure(self, runs: int) -> Result: ...


ROWS: dict[str, Row] = {
    "fashion-remote-torch": Race(FASHION, feeds.remote, feeds.torch_workers, need=1.5, target=2.5),
    "large-remote-tcp": Race(LARGE, feeds.remote, tcp.bare_stream, need=0.5, target=0.8),
    "first-batch": FirstBatch(short=1000, long=10**10, at_most=1.5),
    "respawn": Respawn(at_most_ms=100),
}
