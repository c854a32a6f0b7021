"""The table of benchmarks. A new comparison is a row here, and a feed if its peer is new."""

from typing import Protocol

from bench import feeds, files, tcp
from bench.files import ACTIVATIONS_ALL, ACTIVATIONS_LAST, TOKENS
from bench.latency import FirstBatch, Respawn
from bench.race import Race
from bench.result import Result
from bench.scaling import Scaling
from bench.service import ManyTrainers, Replicas
from bench.workloads import FASHION, JPEG, LARGE, STRAGGLER, TINY, Workload


class Row(Protocol):
    def measure(self, runs: int) -> Result: ...


def _beside_torch(workload: Workload) -> Race[Workload]:
    return Race(workload, feeds.local, feeds.torch_workers, need=1)


ROWS: dict[str, Row] = {
    "tiny-local-torch": _beside_torch(TINY),
    "fashion-local-torch": _beside_torch(FASHION),
    "large-local-torch": _beside_torch(LARGE),
    "straggler-local-torch": _beside_torch(STRAGGLER),
    "jpeg-local-torch": _beside_torch(JPEG),
    "fashion-remote-torch": Race(FASHION, feeds.remote, feeds.torch_workers, need=1.5),
    "large-remote-tcp": Race(LARGE, feeds.remote, tcp.bare_stream, need=0.5),
    "activations-last-torch": Race(ACTIVATIONS_LAST, files.native, files.torch_mmap, need=30),
    "activations-all-torch": Race(ACTIVATIONS_ALL, files.native, files.torch_mmap, need=5),
    "tokens-local-pyarrow": Race(TOKENS, files.native, files.pyarrow_dataset, need=1),
    "files-scaling-pt": Scaling(ACTIVATIONS_ALL),
    "files-scaling-parquet": Scaling(TOKENS),
    "first-batch": FirstBatch(short=1000, long=10**10, at_most=1.5),
    "respawn": Respawn(at_most_ms=100),
    "replicas": Replicas(count=4, need=3.5),
    "many-trainers": ManyTrainers(trainers=256, buffer_mib=8),
    # The trainers hold 8 GiB between them.
    "many-trainers-paused": ManyTrainers(trainers=256, buffer_mib=256, steps=144, pause_seconds=20),
}
