"""Workloads that are folders of files, written on first use, and the loaders that read them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import shardfeed
import torch
from pyarrow.fs import LocalFileSystem
from torch import Tensor
from torch.utils.data import TensorDataset

from bench.consumer import Batch
from bench.feeds import Opener
from bench.workloads import Workload

DATA = Path(__file__).parent / ".data"
LAYER = 3
SEQUENCE, VOCABULARY = 512, 50257


@dataclass(frozen=True, kw_only=True)
class Files(Workload):
    """Here `build` gives the same samples as the files, read by the library that wrote them."""

    folder: Callable[[], Path]
    options: Mapping[str, Any]
    # The stored bytes that hold an epoch's samples.
    bytes_needed: Callable[[], int]


@dataclass(frozen=True)
class Epochs:
    """Each pass calls `read`, which gives tensors or dicts of them."""

    read: Callable[[], Iterable[Tensor | dict[str, Tensor]]]

    def __iter__(self) -> Iterator[Batch]:
        return map(fields_of, self.read())


def fields_of(batch: Tensor | dict[str, Tensor]) -> Batch:
    return list(batch.values()) if isinstance(batch, dict) else [batch]


@contextmanager
def native(workload: Files) -> Iterator[Opener]:
    folder = workload.folder()

    def open_loader() -> Epochs:
        loader = shardfeed.load(
            str(folder),
            batch_size=workload.batch_size,
            shuffle=workload.shuffle,
            workers=workload.workers,
            **workload.options,
        )
        return Epochs(loaders.enter_context(loader).__iter__)

    with ExitStack() as loaders:
        yield open_loader


@contextmanager
def torch_mmap(workload: Files) -> Iterator[Opener]:
    """Unshuffled. Each row is copied once, from the mapped file into its batch."""
    folder, rows, size = workload.folder(), workload.options["rows"], workload.batch_size

    def read() -> Iterator[Tensor]:
        pieces: list[Tensor] = []
        room = size
        for piece in _selected(folder, rows):
            while len(piece) >= room:
                yield torch.cat([*pieces, piece[:room]])
                piece, pieces, room = piece[room:], [], size
            pieces.append(piece)
            room -= len(piece)
        if room < size:
            yield torch.cat(pieces)

    yield lambda: Epochs(read)


@contextmanager
def pyarrow_dataset(workload: Files) -> Iterator[Opener]:
    """Unshuffled, from mapped files, on every CPU. Batches are views of decoded row groups."""
    folder, mapped = workload.folder(), LocalFileSystem(use_mmap=True)
    unbuffered = ds.ParquetFragmentScanOptions(pre_buffer=False)

    def read(dataset: Any) -> Iterator[Tensor]:
        for group in dataset.to_batches(fragment_scan_options=unbuffered):
            yield from torch.split(_token_rows(group["tokens"]), workload.batch_size)

    yield lambda: Epochs(partial(read, ds.dataset(folder, filesystem=mapped)))


def _selected(folder: Path, rows: str) -> Iterator[Tensor]:
    index = LAYER, slice(-1 if rows == "last" else 0, None)
    for path in sorted(folder.iterdir()):
        # The files are our own, and the unrestricted unpickler is the faster one.
        yield from (entry[index] for entry in torch.load(path, mmap=True, weights_only=False))


def _token_rows(column: Any) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(column.flatten().to_numpy()).view(-1, SEQUENCE)


def _activations_folder() -> Path:
    def write(path: Path, chance: np.random.Generator) -> None:
        shapes = [(6, tokens, 768) for tokens in chance.integers(16, 112, 64)]
        entries = [torch.from_numpy(chance.random(shape, np.float32)) for shape in shapes]
        torch.save([entry.bfloat16() for entry in entries], path)

    return _written("activations", [f"group_{number:02}.pt" for number in range(32)], write)


def _tokens_folder() -> Path:
    def write(path: Path, chance: np.random.Generator) -> None:
        weights = 1 / np.arange(1, VOCABULARY + 1)
        values = chance.choice(VOCABULARY, 8192 * SEQUENCE, p=weights / weights.sum())
        column = pa.FixedSizeListArray.from_arrays(values.astype(np.int32), SEQUENCE)
        pq.write_table(pa.table({"tokens": column}), path, 1024, compression="snappy")

    return _written("tokens", [f"part-{number:02}.parquet" for number in range(16)], write)


def _written(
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


def _activations(rows: str, batch_size: int) -> Files:
    return Files(
        lambda: TensorDataset(torch.cat(list(_selected(_activations_folder(), rows)))),
        batch_size,
        unit="rows/s",
        folder=_activations_folder,
        options={"select": LAYER, "rows": rows},
        bytes_needed=lambda: sum(piece.nbytes for piece in _selected(_activations_folder(), rows)),
    )


ACTIVATIONS_LAST = _activations("last", batch_size=256)
ACTIVATIONS_ALL = _activations("all", batch_size=4096)
TOKENS = Files(
    lambda: TensorDataset(_token_rows(pq.read_table(_tokens_folder())["tokens"].combine_chunks())),
    batch_size=256,
    unit="rows/s",
    folder=_tokens_folder,
    options={},
    bytes_needed=lambda: sum(path.stat().st_size for path in _tokens_folder().iterdir()),
)
