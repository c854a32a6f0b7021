"""Megatron's blend of `GPTDataset`s, with positions that restart at each document."""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

SAMPLES = 200_000
FIELDS = "tokens", "labels", "position_ids"


def _allow_import() -> None:
    """Its kernels, which no dataset uses, are marked with a decorator that torch has dropped."""
    vars(torch.jit).setdefault("script", lambda function: function)


def write(documents: Iterable[Any], prefix: Path) -> None:
    _allow_import()
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")


def _collate(samples: list[dict[str, torch.Tensor]]) -> Any:
    """Leaves out the loss mask, which shardfeed has in its labels."""
    return {name: default_collate([sample[name] for sample in samples]) for name in FIELDS}


def read(weights: dict[str, float], eod: int, seq_len: int, batch: int, workers: int) -> Any:
    """It makes no attention mask, which would take most of its time."""
    _allow_import()
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_len,
        blend=(list(weights), list(weights.values())),
        split="100,0,0",
        tokenizer=SimpleNamespace(eod=eod, vocab_size=eod + 1, unique_identifiers={}),
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=True,
        create_attention_mask=False,
    )
    builder = BlendedMegatronDatasetBuilder(GPTDataset, [SAMPLES, 0, 0], lambda: True, config)
    options: dict[str, Any] = {"prefetch_factor": 8, "persistent_workers": True} if workers else {}
    return DataLoader(
        builder.build()[0], batch, num_workers=workers, collate_fn=_collate, **options
    )
