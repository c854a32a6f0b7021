"""The table of benchmarks. A new comparison is a row here, and a side in `peers` if that is new."""

from typing import Protocol

from bench import remote
from bench.feeds import LOADED, LOCAL, NATIVE, REMOTE, SAMPLED
from bench.files import ACTIVATIONS_ALL, ACTIVATIONS_LAST, TOKENS, UNCACHED_TOKENS
from bench.first_epoch import FirstEpoch
from bench.images import DECODED, PHOTOS
from bench.latency import Length, Respawn, Resume
from bench.mixing import ResumedMix
from bench.overhead import Coordinator, Idle, SmallRows
from bench.peers.flight import FLIGHT
from bench.peers.parquet import PYARROW, RAY
from bench.peers.pytorch import MAPPED, NO_WORKERS, WORKERS
from bench.peers.tcp import TCP
from bench.peers.tfdata import TF_DATA
from bench.peers.threads import NODES, SPDL, SPDL_CONTINUOUS
from bench.peers.vision import DALI, DECODE_JPEG, PILLOW
from bench.race import Race
from bench.reads import ManyReads
from bench.remote import FromStore
from bench.result import Result
from bench.scaling import Scaling
from bench.service import ManyTrainers, Replicas
from bench.shards import Shards
from bench.sweep import Sweep
from bench.text import Prepare, Text
from bench.tokens import Packed, Windows
from bench.workloads import FASHION, JPEG, LARGE, STRAGGLER, TINY

COORDINATOR_MB = 50


class Check(Protocol):
    def measure(self, runs: int) -> Result: ...


# The rows of a workload stand together, and share the runs of any side that they have in common.
RACES = {
    "tiny-local-torch": Race(TINY, LOCAL, NO_WORKERS, 1.5),
    "tiny-local-workers": Race(TINY, LOCAL, WORKERS),
    "tiny-remote-tfdata": Race(TINY, REMOTE, TF_DATA, 5),
    "fashion-local-torch": Race(FASHION, LOCAL, NO_WORKERS, 1.2),
    "fashion-local-workers": Race(FASHION, LOCAL, WORKERS),
    "fashion-remote-workers": Race(FASHION, REMOTE, WORKERS, 2.5),
    "fashion-sampler-connect": Race(FASHION, SAMPLED, REMOTE, 0.8),
    "large-local-nodes": Race(LARGE, LOCAL, NODES, 1.2),
    "large-local-workers": Race(LARGE, LOCAL, WORKERS),
    "large-remote-tcp": Race(LARGE, REMOTE, TCP, 0.8),
    "large-remote-flight": Race(LARGE, REMOTE, FLIGHT, 1.1),
    "large-remote-tfdata": Race(LARGE, REMOTE, TF_DATA, 1.8),
    "straggler-local-workers": Race(STRAGGLER, LOCAL, WORKERS, 1.35),
    "straggler-local-spdl": Race(STRAGGLER, LOCAL, SPDL, 1),
    "straggler-local-continuous": Race(STRAGGLER, LOCAL, SPDL_CONTINUOUS),
    "straggler-load-continuous": Race(STRAGGLER, LOADED, SPDL_CONTINUOUS, 1),
    "jpeg-local-workers": Race(JPEG, LOCAL, WORKERS, 1.15),
    **{
        f"{start}-{name}": Race(photos, DECODED, peer, target)
        for start, photos in PHOTOS.items()
        for name, peer, target in (
            [("pillow", PILLOW, 3.0)]
            if photos.normalized
            else [("torchvision", DECODE_JPEG, 1.5), ("dali", DALI, 1.5)]
        )
    },
    "activations-last-torch": Race(ACTIVATIONS_LAST, NATIVE, MAPPED, 30),
    "activations-all-torch": Race(ACTIVATIONS_ALL, NATIVE, MAPPED, 5),
    "tokens-local-pyarrow": Race(UNCACHED_TOKENS, NATIVE, PYARROW, 1.1),
    "tokens-local-ray": Race(UNCACHED_TOKENS, NATIVE, RAY, 8),
}

CHECKS: dict[str, Check] = {
    "coordinator": Coordinator(COORDINATOR_MB),
    "cpu-reads": ManyReads(512, at_most=2),
    "cpu-rows": SmallRows(row_bytes=64, at_most=0.1),
    "idle": Idle(at_most_percent=1),
    "length": Length(short=1000, power=10, at_most=1.5),
    "resume": Resume(power=10, at_most=1.5),
    "resume-mix": ResumedMix(parts=1000, power=12, at_most=1.5),
    "respawn": Respawn(at_most_ms=100),
    "replicas": Replicas(count=4, target=3.5),
    "sweep": Sweep(jobs=4, replicas=1, target=3.3),
    "sweep-replicas": Sweep(jobs=4, replicas=2, target=3.3),
    "trainers-reading": ManyTrainers(256, buffer_mib=8, at_most_mb=COORDINATOR_MB),
    # The trainers hold 8 GiB between them.
    "trainers-paused": ManyTrainers(
        256, buffer_mib=256, at_most_mb=COORDINATOR_MB, steps=192, pause_seconds=20, most_runs=1
    ),
    "activations-start": FirstEpoch(ACTIVATIONS_ALL, NATIVE, MAPPED, is_cold=False),
    "activations-cold": FirstEpoch(ACTIVATIONS_ALL, NATIVE, MAPPED, is_cold=True),
    "files-scaling-pt": Scaling(ACTIVATIONS_ALL, "`.pt`"),
    "files-scaling-parquet": Scaling(TOKENS, "Parquet"),
    "store-small": FromStore(remote.SMALL, target=0.6),
    "store-photos": FromStore(remote.PHOTOS, target=0.6),
    "store-tokens": FromStore(remote.TOKENS, target=0.6),
    "shards": Shards(target=3, second_start_at_most=0.05),
    "text-epoch": Text(target=20),
    "text-prepare": Prepare(target=0.65),
    "windows": Windows(over_litdata=4, over_numpy=0.5),
    "packed": Packed(target=10),
}
