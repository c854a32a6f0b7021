"""Results on disk: a JSON file for each row, so that a row can be measured again alone."""

import json
import os
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import shardfeed

from bench import DATA
from bench.result import Comparison, Finding, Pace, Result, Series

FOLDER = DATA / "results"
PEERS = (
    "torch",
    "torchdata",
    "datasets",
    "spdl",
    "tensorflow-cpu",
    "pyarrow",
    "ray",
    "tokenizers",
    "litdata",
    "megatron-core",
    "nvidia-dali-cuda130",
)


@dataclass(frozen=True)
class Record:
    # The hardware and the versions.
    setting: str
    outcome: Comparison | Result


def setting() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return (
        f"{len(os.sched_getaffinity(0))} CPUs ({next(models, platform.machine())}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, "
        f"Linux {platform.release().split('-')[0]}, Python {platform.python_version()}, "
        f"shardfeed {shardfeed.__version__}, "
    ) + ", ".join(f"{name} {version(name)}" for name in PEERS)


def save(row: str, outcome: Comparison | Result) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{row}.json").write_text(json.dumps(asdict(Record(setting(), outcome)), indent=1))


def load(rows: Iterable[str]) -> dict[str, Record]:
    """Those of these rows that have been measured."""
    paths = {row: FOLDER / f"{row}.json" for row in rows}
    saved = {row: json.loads(path.read_text()) for row, path in paths.items() if path.exists()}
    return {row: Record(one["setting"], _outcome(one["outcome"])) for row, one in saved.items()}


def _outcome(saved: dict[str, Any]) -> Comparison | Result:
    if "findings" in saved:
        series = [Series(**one) for one in saved["series"]]
        return Result(series, [Finding(**one) for one in saved["findings"]])
    return Comparison(_pace(saved["ours"]), _pace(saved["peer"]))


def _pace(saved: dict[str, Any]) -> Pace:
    return Pace(Series(**saved["rate"]), Series(**saved["first_batch"]))
