"""Pretrains a tiny Llama on the shards of corpora.py, with any number of ranks.

Run it again to go on from its last checkpoint.
"""

import argparse
import os
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

import shardfeed
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

CHECKPOINT_STEPS = 10


def load(options: argparse.Namespace, split: str, **reading: Any) -> shardfeed.Loader:
    """The first start tokenises the shards into the cache. Both splits and all ranks share that."""
    parts = {
        "manual": options.corpora / "manual",
        "readmes": options.corpora / "readmes",
        "code": shardfeed.Files(options.corpora / "code", columns="content"),
    }
    return shardfeed.load(
        parts,
        split=split,
        split_seed=0,
        tokenizer="openai-community/gpt2",
        eos="<|endoftext|>",
        pack="cut",
        seq_len=options.seq_len,
        batch_size=options.batch_size // (dist.get_world_size() if dist.is_initialized() else 1),
        shuffle=True,
        workers=2,
        **reading,
    )


def total(value: Tensor) -> Tensor:
    """Over all ranks."""
    if dist.is_initialized():
        dist.all_reduce(value)
    return value


def checksum(batch: dict[str, Tensor]) -> int:
    """Of a step's packs, however they are divided among the ranks."""
    return int(
        total(torch.tensor(sum(zlib.crc32(ids.tobytes()) for ids in batch["input_ids"].numpy())))
    )


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def fit(model: nn.Module, loader: shardfeed.Loader, options: argparse.Namespace) -> None:
    optimizer, done = torch.optim.AdamW(model.parameters(), lr=3e-3), 0
    saved: dict[str, Any] = {"model": model, "optimizer": optimizer, "data": loader}
    if options.checkpoint.exists():
        checkpoint = torch.load(options.checkpoint)
        for name, part in saved.items():
            part.load_state_dict(checkpoint[name])
        done = checkpoint["step"]

    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    for step, batch in zip(range(done + 1, options.steps + 1), loader, strict=False):
        # With a cache, Transformers would let the documents of a pack see each other.
        loss = parallel(**batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        line = f"step {step}: data {checksum(batch):x}, loss {loss.item():.2f}"
        if is_first_rank():
            if step % CHECKPOINT_STEPS == 0:
                states = {name: part.state_dict() for name, part in saved.items()}
                torch.save({"step": step, **states}, draft := f"{options.checkpoint}.draft")
                os.replace(draft, options.checkpoint)
            print(line, flush=True)


@torch.no_grad()
def held_out_loss(model: nn.Module, loader: shardfeed.Loader) -> float:
    sums = torch.zeros(2)
    for batch in islice(loader, 8):
        labels = (batch["labels"] != -100).sum()
        sums += torch.stack([model(**batch, use_cache=False).loss * labels, labels])
    return float(total(sums)[0] / sums[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--checkpoint", type=Path, default=Path("pretraining.pt"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--more-code-from", type=int, default=100, metavar="STEP")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=8, help="over all ranks")
    parser.add_argument("--store", help="a new file through which the ranks meet, instead of TCP")
    options = parser.parse_args()

    if "RANK" in os.environ:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        method = options.store and f"file://{options.store}"
        dist.init_process_group("gloo", method, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50257, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config)

    schedule = {
        0: {"manual": 5, "readmes": 3, "code": 2},
        options.more_code_from * options.batch_size: {"manual": 2, "readmes": 2, "code": 6},
    }
    with load(options, "[:95%]", weights=schedule, epoch_size=10**9) as loader:
        fit(model, loader, options)
    with load(options, "[95%:]") as loader:
        loss = held_out_loss(model, loader)
    if is_first_rank():
        print(f"held-out loss: {loss:.2f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
