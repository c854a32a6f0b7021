"""Trains a top-k sparse autoencoder on one layer of the activations that cache.py wrote."""

import argparse

import shardfeed
import torch
from torch import Tensor, nn


class Autoencoder(nn.Module):
    """Rebuilds each row from the `active` largest of its features."""

    def __init__(self, mean: Tensor, features: int, active: int) -> None:
        super().__init__()
        directions = nn.functional.normalize(torch.randn(features, len(mean)))
        self.encoder = nn.Parameter(directions)
        self.decoder = nn.Parameter(directions.clone())
        self.centre = nn.Parameter(mean)
        self.active = active

    def forward(self, rows: Tensor) -> Tensor:
        scores = (rows - self.centre) @ self.encoder.T
        values, chosen = scores.topk(self.active)
        code = torch.zeros_like(scores).scatter(1, chosen, values.relu())
        return code @ self.decoder + self.centre


def fit(model: Autoencoder, loader: shardfeed.Loader, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(epochs):
        error = variance = 0.0
        # A batch is a [rows, width] tensor, mixed from many prompts and files, anew in each epoch.
        for batch in loader:
            rows = batch.float()
            loss = nn.functional.mse_loss(model(rows), rows)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            error += loss.item() * len(rows)
            variance += rows.var(0, correction=0).mean().item() * len(rows)
        print(f"epoch {epoch}: {1 - error / variance:.1%} of the variance explained", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the folder of activations, a glob or an s3:// URL")
    parser.add_argument("--select", type=int, default=1, help="which cached layer, counted from 0")
    parser.add_argument("--features", type=int, default=2048)
    parser.add_argument("--active", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()

    torch.manual_seed(0)
    # Only the selected layer's bytes are read.
    loader = shardfeed.load(options.source, select=options.select, batch_size=256, shuffle=True)
    with loader:
        print(f"{loader.samples} rows, {len(loader)} steps an epoch")
        mean = torch.cat([batch.float().mean(0, keepdim=True) for batch in loader]).mean(0)
        fit(Autoencoder(mean, options.features, options.active), loader, options.epochs)


if __name__ == "__main__":
    main()
