"""Trains a small convolutional network on a folder of class folders, and tests it on a tenth."""

import argparse
from typing import Any

import shardfeed
import torch
from torch import nn


def network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in (3, 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(before, after, 3, stride=2), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


@torch.no_grad()
def accuracy(model: nn.Module, loader: shardfeed.Loader) -> float:
    model.eval()
    hits = [model(batch["image"] / 255).argmax(1) == batch["label"] for batch in loader]
    return float(torch.cat(hits).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()

    # The files are sorted by class, so the slices have to be random ones.
    common: dict[str, Any] = {"split_seed": 0, "batch_size": 32}
    augmented = {"size": options.size, "crop": "random", "flip": True}
    train = shardfeed.load(options.folder, split="[:90%]", image=augmented, shuffle=True, **common)
    valid = shardfeed.load(options.folder, split="[90%:]", image={"size": options.size}, **common)

    torch.manual_seed(0)
    model = network(len(shardfeed.Files(options.folder).classes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for epoch in range(options.epochs):
        model.train()
        for batch in train:
            loss = nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
        print(f"epoch {epoch}: held-out accuracy {accuracy(model, valid):.2f}", flush=True)


if __name__ == "__main__":
    main()
