"""From raw text and an empty cache to tokens, beside `datasets` and the bare `tokenizers` crate."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np
import shardfeed

from bench import DATA
from bench.child import forked
from bench.files import written
from bench.result import Result, Series, faster

ROOT = DATA.parent.parent
EOS, EOS_ID = "<|endoftext|>", 50256
SEQ_LEN, BATCH, WORKERS, SHARDS = 1024, 32, 2, 8
LONGEST = 20_000


def tokenizer() -> Path:
    """GPT-2's, which tests/setup has downloaded."""
    return next(ROOT.glob(".venv/hub/models--openai-community--gpt2/snapshots/*/tokenizer.json"))


@cache
def _records() -> list[bytes]:
    """The code and the prose of the installed packages, in a random order."""
    root = Path(sysconfig.get_path("purelib"))
    paths = sorted(p for p in root.rglob("*") if p.suffix in (".py", ".md", ".rst", ".txt"))
    paths += sorted(root.glob("*/METADATA"))
    texts = [path.read_text(errors="replace") for path in paths if path.is_file()]
    parts = [text[at : at + LONGEST] for text in texts for at in range(0, len(text), LONGEST)]
    order = np.random.default_rng(0).permutation(len(parts))
    return [json.dumps({"text": parts[number]}).encode() + b"\n" for number in order]


def corpus(megabytes: int) -> Path:
    """Beyond the few hundred megabytes that there are, the records repeat."""

    def records() -> Iterator[bytes]:
        yield from cycle(_records())

    def write(path: Path, _: np.random.Generator) -> None:
        with path.open("wb") as file:
            while file.tell() < megabytes * 10**6 / SHARDS:
                file.write(next(rest))

    rest = records()
    return written(f"text-{megabytes}", [f"{number}.jsonl" for number in range(SHARDS)], write)


def _tokens(batches: Iterable[Any]) -> int:
    """Those that are neither the end of a document nor padding."""
    return sum(int(np.count_nonzero(batch["input_ids"].numpy() != EOS_ID)) for batch in batches)


def _ours(folder: Path) -> tuple[float, int]:
    options: dict[str, Any] = {"tokenizer": tokenizer(), "eos": EOS, "pack": "cut"}
    options.update(seq_len=SEQ_LEN, batch_size=BATCH, shuffle=True, workers=WORKERS)
    with tempfile.TemporaryDirectory(dir=DATA) as cache_dir:
        start = time.perf_counter()
        with shardfeed.load(folder, cache_dir=cache_dir, **options) as loader:
            tokens = _tokens(loader)
            return time.perf_counter() - start, tokens


def _datasets(folder: Path) -> tuple[float, int]:
    """Tokenises and packs in one `map`, which is quicker than the two of Transformers' example."""
    with tempfile.TemporaryDirectory(dir=DATA) as home:
        os.environ.update(HF_HOME=home, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        import datasets  # type: ignore[import-untyped]
        import tokenizers
        from torch.utils.data import DataLoader

        def pack(rows: dict[str, list[str]]) -> dict[str, Any]:
            encoded = own.encode_batch_fast(rows["text"], add_special_tokens=False)
            ids = np.fromiter(chain.from_iterable([*one.ids, EOS_ID] for one in encoded), np.int32)
            ids = np.pad(ids, (0, -len(ids) % SEQ_LEN), constant_values=EOS_ID)
            return {"input_ids": ids.reshape(-1, SEQ_LEN)}

        datasets.disable_progress_bars()
        start, files = time.perf_counter(), sorted(map(str, folder.iterdir()))
        own = tokenizers.Tokenizer.from_file(str(tokenizer()))
        rows = datasets.load_dataset("json", data_files=files, split="train")
        packs = rows.map(pack, batched=True, remove_columns="text", num_proc=WORKERS)
        loader = DataLoader(packs.with_format("torch"), BATCH, shuffle=True, num_workers=WORKERS)
        tokens = _tokens(loader)
        return time.perf_counter() - start, tokens


@dataclass(frozen=True)
class Text:
    target: float
    megabytes: int = 100

    def measure(self, runs: int) -> Result:
        folder = corpus(self.megabytes)
        ours, peer = Series("first start and one epoch", "s"), Series("datasets, with map", "s")
        for _ in range(runs):
            (own, tokens), (theirs, expected) = (
                forked(partial(it, folder)) for it in (_ours, _datasets)
            )
            if tokens != expected:
                raise RuntimeError(f"an epoch had {tokens} tokens, and the peer's {expected}")
            ours.values.append(own)
            peer.values.append(theirs)
        subject = f"{self.megabytes} MB of text to a packed epoch: the rate over that of `datasets`"
        return Result([ours, peer], [faster(subject, ours, peer, self.target)])


def _output(*command: object) -> list[str]:
    done = subprocess.run([*map(str, command)], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode().split()


@dataclass(frozen=True)
class Prepare:
    target: float
    megabytes: int = 2000

    def measure(self, runs: int) -> Result:
        folder, threads = corpus(self.megabytes), len(os.sched_getaffinity(0))
        bare = ["cargo", "run", "--release", "--locked", "--quiet", "--package=shardfeed-files"]
        bare += ["--example=bare_tokenizer", str(tokenizer()), str(threads)]
        prepare = [Path(sys.executable).with_name("shardfeed"), "prepare", folder]
        ours, peer = Series("prepare", "s"), Series("the bare crate, from memory", "s")
        for _ in range(runs):
            expected, seconds = _output(*bare, *sorted(folder.iterdir()))
            peer.values.append(float(seconds))
            with tempfile.TemporaryDirectory(dir=DATA) as cache_dir:
                start = time.perf_counter()
                *_, tokens, _ = _output(
                    *prepare, "--tokenizer", tokenizer(), "--cache-dir", cache_dir
                )
                ours.values.append(time.perf_counter() - start)
            if tokens != expected:
                raise RuntimeError(f"prepare made {tokens} tokens, and the crate {expected}")
        subject = f"`prepare` of {self.megabytes:,} MB of text: the rate over the bare crate's"
        return Result([ours, peer], [faster(subject, ours, peer, self.target)])
