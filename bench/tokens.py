"""Shuffled batches of tokens that are on disk already: as windows, and as packs from a mix."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import shardfeed
import torch

from bench import DATA
from bench.child import confinement, forked, launched
from bench.cpu import cpu_seconds
from bench.files import written
from bench.peers import litdata, megatron
from bench.result import Result, Series, faster
from bench.text import BATCH, EOS, EOS_ID, SEQ_LEN, WORKERS, corpus, tokenizer

WARM_SECONDS, RUN_SECONDS = 2.0, 3.0
COPIES = 4
WEIGHTS = {"a": 5, "b": 3, "c": 2}

Open = Callable[[], Iterable[Any]]


def _documents(files: Iterable[Path]) -> list[Any]:
    """The tokens of real text, as uint16."""
    options: dict[str, Any] = {"tokenizer": tokenizer(), "eos": EOS, "cache_dir": DATA / "cache"}
    texts = shardfeed.Files(files, **options)
    samples = texts.__getitems__(range(len(texts)))
    return [np.asarray(sample["input_ids"]).astype(np.uint16) for sample in samples]


def _token_file() -> Path:
    def write(path: Path, _: np.random.Generator) -> None:
        np.concatenate(_documents(sorted(corpus(100).iterdir())) * COPIES).tofile(path)

    return written("windows", ["tokens.bin"], write) / "tokens.bin"


def _part_files() -> dict[str, list[Path]]:
    files = sorted(corpus(100).iterdir())
    return {name: files[first :: len(WEIGHTS)] for first, name in enumerate(WEIGHTS)}


def _windows(path: Path) -> Iterable[Any]:
    options: dict[str, Any] = {"dtype": "uint16", "seq_len": SEQ_LEN, "cast": "int64"}
    return shardfeed.load(path, batch_size=BATCH, shuffle=True, workers=WORKERS, **options)


def _gather(path: Path) -> Iterator[Any]:
    """In the trainer's own process, from a mapping, with one call for a batch."""
    tokens = np.asarray(np.memmap(path, np.uint16, "r"))
    windows = tokens[: len(tokens) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN)
    while True:
        order = np.random.permutation(len(windows))
        for first in range(0, len(order) - BATCH, BATCH):
            yield torch.from_numpy(windows[order[first : first + BATCH]].astype(np.int64))


def _packs() -> Iterable[Any]:
    options: dict[str, Any] = {"tokenizer": tokenizer(), "eos": EOS, "pack": "cut"}
    options.update(seq_len=SEQ_LEN, batch_size=BATCH, shuffle=True, workers=WORKERS)
    parts = {name: shardfeed.Files(files) for name, files in _part_files().items()}
    return shardfeed.load(parts, weights=WEIGHTS, cache_dir=DATA / "cache", **options)


def _cpu() -> float:
    """Of this process and all below it, whether they still run or not."""
    own = psutil.Process()
    total = cpu_seconds([own.pid]) + sum(os.times()[2:4])
    for child in own.children(recursive=True):
        with suppress(OSError):
            total += cpu_seconds([child.pid])
    return total


def _consume(batches: Iterator[Any], seconds: float) -> int:
    """Returns the tokens. It reads a value from every page of every field."""
    tokens, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        for batch in islice(batches, 16):
            fields = list(batch.values()) if isinstance(batch, dict) else [batch]
            if any(it.dtype != torch.int64 or it.shape[1] != SEQ_LEN for it in fields):
                raise RuntimeError("a batch is not int64 [batch, seq_len]")
            for field in fields:
                field.numpy().ravel()[::512].tobytes()
            tokens += fields[0].numel()
    return tokens


def _run(open_loader: Open) -> tuple[float, float]:
    """The nanoseconds that a token takes: of CPU time, and on the clock."""
    batches = chain.from_iterable(repeat(open_loader()))
    next(batches)
    _consume(batches, WARM_SECONDS)
    cpu, start = _cpu(), time.perf_counter()
    tokens = _consume(batches, RUN_SECONDS)
    return 1e9 * (_cpu() - cpu) / tokens, 1e9 * (time.perf_counter() - start) / tokens


def _confined(call: Callable[[], Any]) -> Any:
    """LitData may ask the package index for its newest version."""
    return launched(call, {}, confined=True)


def _write_for_litdata(path: Path) -> Path:
    return litdata.write(np.fromfile(path, np.uint16), DATA / "windows-litdata")


def _write_for_megatron() -> dict[str, float]:
    def write(path: Path, _: np.random.Generator) -> None:
        megatron.write(_documents(_part_files()[path.name]), path)

    folder = written("packed-megatron", list(WEIGHTS), write)
    return {str(folder / name): weight for name, weight in WEIGHTS.items()}


@dataclass(frozen=True)
class Windows:
    over_litdata: float
    over_numpy: float

    def measure(self, runs: int) -> Result:
        path = _token_file()
        sides: dict[str, Callable[[], tuple[float, float]]] = {
            "shardfeed": partial(forked, partial(_run, partial(_windows, path))),
            "a bare NumPy gather": partial(forked, partial(_run, partial(_gather, path))),
        }
        if confinement() is not None:
            folder = _confined(partial(_write_for_litdata, path))
            read = partial(litdata.read, folder, SEQ_LEN, BATCH, 0)
            sides["LitData"] = partial(_confined, partial(_run, read))
        ours, *peers = all_series = [Series(name, "ns of CPU for a token") for name in sides]
        for _ in range(runs):
            for series, run in zip(all_series, sides.values(), strict=True):
                series.values.append(run()[0])
        findings = [
            faster(f"Windows of a token file, for each CPU second: over {it.label}", ours, it, goal)
            for it, goal in zip(peers, (self.over_numpy, self.over_litdata), strict=False)
        ]
        return Result(all_series, findings)


@dataclass(frozen=True)
class Packed:
    target: float

    def measure(self, runs: int) -> Result:
        read = partial(megatron.read, forked(_write_for_megatron), EOS_ID, SEQ_LEN, BATCH, WORKERS)
        ours, peer = (Series(name, "ns for a token") for name in ("shardfeed", "Megatron"))
        for _ in range(runs):
            ours.values.append(forked(partial(_run, _packs))[1])
            peer.values.append(forked(partial(_run, read))[1])
        subject = "Packs from a mix of three parts: the rate over Megatron's blended dataset"
        return Result([ours, peer], [faster(subject, ours, peer, self.target)])
