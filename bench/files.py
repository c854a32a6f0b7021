"""Workloads that are folders of files, written on first use."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from bench import DATA
from bench.workloads import Workload

LAYER = 3
SEQUENCE, VOCABULARY = 512, 50257
TOKEN_COPIES = 4


@dataclass(frozen=True, kw_only=True)
class Files(Workload):
    """Here `build` gives the same samples as the files, read by the library that wrote them."""

    folder: Callable[[], Path]
    options: Mapping[str, Any]


def selected_rows(folder: Path, rows: str) -> Iterator[Tensor]:
    index = LAYER, slice(-1 if rows == "last" else 0, None)
    for path in sorted(folder.iterdir()):
        # The files are our own, and the unrestricted unpickler is the faster one.
        yield from (entry[index] for entry in torch.load(path, mmap=True, weights_only=False))


def token_rows(column: Any) -> Tensor:
    return torch.from_numpy(column.flatten().to_numpy()).view(-1, SEQUENCE)


def _activations_folder() -> Path:
    def write(path: Path, chance: np.random.Generator) -> None:
        shapes = [(6, tokens, 768) for tokens in chance.integers(16, 112, 64)]
        entries = [torch.from_numpy(chance.random(shape, np.float32)) for shape in shapes]
        torch.save([entry.bfloat16() for entry in entries], path)

    return written("activations", [f"group_{number:02}.pt" for number in range(32)], write)


def _tokens_folder() -> Path:
    def write(path: Path, chance: np.random.Generator) -> None:
        weights = 1 / np.arange(1, VOCABULARY + 1)
        values = chance.choice(VOCABULARY, 8192 * SEQUENCE, p=weights / weights.sum())
        column = pa.FixedSizeListArray.from_arrays(values.astype(np.int32), SEQUENCE)
        pq.write_table(pa.table({"tokens": column}), path, 1024, compression="snappy")

    return written("tokens", [f"part-{number:02}.parquet" for number in range(16)], write)


def _linked_tokens_folder() -> Path:
    originals = _tokens_folder()

    def link(path: Path, _: np.random.Generator) -> None:
        path.unlink(missing_ok=True)
        os.link(originals / path.name.partition("-")[2], path)

    names = [f"{copy}-{path.name}" for copy in range(TOKEN_COPIES) for path in originals.iterdir()]
    return written("tokens-linked", names, link)


def written(
    name: str, files: list[str], write: Callable[[Path, np.random.Generator], None]
) -> Path:
    folder = DATA / name
    if not folder.exists():
        chance, draft = np.random.default_rng(0), folder.with_suffix(".draft")
        draft.mkdir(parents=True, exist_ok=True)
        for file in files:
            write(draft / file, chance)
        draft.rename(folder)
    return folder


def _activation_rows(rows: str) -> TensorDataset:
    return TensorDataset(torch.cat(list(selected_rows(_activations_folder(), rows))))


def _token_rows(folder: Callable[[], Path]) -> TensorDataset:
    return TensorDataset(token_rows(pq.read_table(folder())["tokens"].combine_chunks()))


def _tokens(folder: Callable[[], Path], **options: Any) -> Files:
    build = partial(_token_rows, folder)
    return Files("`tokens`", build, 256, unit="rows/s", folder=folder, options=options)


def _activations(rows: str, batch_size: int) -> Files:
    return Files(
        f"`activations`, {rows} rows",
        partial(_activation_rows, rows),
        batch_size,
        unit="rows/s",
        folder=_activations_folder,
        options={"select": LAYER, "rows": rows},
    )


ACTIVATIONS_LAST = _activations("last", batch_size=256)
ACTIVATIONS_ALL = _activations("all", batch_size=4096)
TOKENS = _tokens(_tokens_folder)
# shardfeed keeps about two windows and 64 MiB of decoded blocks between epochs, and the peers keep
# none. Here that is an eighth of the data at most.
UNCACHED_TOKENS = _tokens(_linked_tokens_folder, shuffle_window="32MiB")
