"""LitData's `TokensLoader`, over local chunks of uint16."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from bench.child import require_confinement

CHUNK_TOKENS = 1 << 25
ITEM_TOKENS = 1 << 16


def write(tokens: Any, folder: Path) -> Path:
    require_confinement()
    from litdata.streaming import Cache, TokensLoader

    if not folder.exists():
        (draft := folder.with_suffix(".draft")).mkdir(exist_ok=True)
        cache = Cache(str(draft), chunk_size=CHUNK_TOKENS, item_loader=TokensLoader())
        for number, first in enumerate(range(0, len(tokens), ITEM_TOKENS)):
            cache[number] = tokens[first : first + ITEM_TOKENS]
        cache.done()
        cache.merge()
        draft.rename(folder)
    return folder


def _collate(samples: list[Any]) -> torch.Tensor:
    return torch.from_numpy(np.stack(samples).astype(np.int64))


def read(folder: Path, seq_len: int, batch_size: int, workers: int) -> Iterable[Any]:
    """For each CPU second it is best with no workers, and torch's loader in place of its own."""
    require_confinement()
    from litdata.streaming import StreamingDataset, TokensLoader

    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(seq_len), shuffle=True)
    return DataLoader(dataset, batch_size, num_workers=workers, collate_fn=_collate)
