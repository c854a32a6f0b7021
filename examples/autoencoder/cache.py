"""Caches a few layers of a language model's activations, in plain torch files.

Each file is a list with one bf16 tensor of [layers, tokens, width] for each prompt. Nothing here
knows of shardfeed.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

MODEL = "distilbert/distilgpt2"
PROMPTS_PER_FILE = 64
MAX_TOKENS = 128


def read_prompts(path: Path | None) -> list[str]:
    if path:
        return [line for line in path.read_text("utf-8").splitlines() if line.strip()]
    paragraphs = (part.split() for text in topics.values() for part in text.split("\n\n"))
    return list(dict.fromkeys(" ".join(words) for words in paragraphs if len(words) >= 20))


@torch.no_grad()
def activations(model: nn.Module, tokens: list[int], layers: list[int]) -> Tensor:
    states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    # The first position is left out: its activations are far larger than those of any other.
    return torch.stack([states[layer][0, 1:] for layer in layers]).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder for the files")
    parser.add_argument("--text", type=Path, help="a prompt per line; default: Python's help texts")
    parser.add_argument("--prompts", type=int, default=512, help="at most this many (default: 512)")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 3, 4], help="0 is the input")
    options = parser.parse_args()

    prompts = read_prompts(options.text)[: options.prompts]
    if not prompts:
        parser.error("there are no prompts")
    options.folder.mkdir(parents=True, exist_ok=True)
    if any(options.folder.iterdir()):
        parser.error(f"{options.folder} is not empty, and old files would mix with the new")

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    for number, start in enumerate(range(0, len(prompts), PROMPTS_PER_FILE)):
        group = prompts[start : start + PROMPTS_PER_FILE]
        encoded = tokenizer(group, truncation=True, max_length=MAX_TOKENS)["input_ids"]
        entries = [activations(model, tokens, options.layers) for tokens in encoded]
        path = options.folder / f"group_{number:04}.pt"
        torch.save(entries, path)
        print(f"{path}: {len(entries)} prompts, {sum(entry.shape[1] for entry in entries)} tokens")


if __name__ == "__main__":
    main()
