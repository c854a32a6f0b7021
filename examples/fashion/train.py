"""Trains a small classifier on the datasets "train" and "test" of a server. Run with torchrun."""

import argparse
import hashlib
import os

import shardfeed
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def fit(model: nn.Module, loader: shardfeed.Loader, epochs: int) -> None:
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(parallel.parameters(), lr=2e-3)
    for epoch in range(epochs):
        # Each pass is the next epoch, and all ranks take equally many steps in it.
        for images, labels in loader:
            loss = nn.functional.cross_entropy(parallel(images / 255), labels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
        report(f"epoch {epoch}: last loss {loss.item():.3f}")


@torch.no_grad()
def accuracy(model: nn.Module, loader: shardfeed.Loader) -> float:
    counts = torch.zeros(2, dtype=torch.int64)
    for images, labels in loader:
        counts += (model(images / 255).argmax(1) == labels).long().bincount(minlength=2)
    # The ranks' shares neither overlap nor leave a sample out, so the sum is exact.
    dist.all_reduce(counts)
    wrong, right = map(int, counts)
    return right / (wrong + right)


def weights_hash(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters())
    return hashlib.sha256(weights.detach().numpy().tobytes()).hexdigest()


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", nargs="?", default="127.0.0.1:7461")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--store", help="a new file through which the ranks meet, instead of TCP")
    options = parser.parse_args()

    if options.store:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", f"file://{options.store}", rank=rank, world_size=world_size)
    else:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))

    # A loader takes its rank and the world size from torch.distributed.
    with shardfeed.connect(options.address, "train", batch_size=256, shuffle=True) as loader:
        fit(model, loader, options.epochs)
        report(f"worker deaths survived: {len(loader.failures)}")
    with shardfeed.connect(options.address, "test", batch_size=1000) as loader:
        report(f"test accuracy: {accuracy(model, loader):.4f}")
    report(f"weights: {weights_hash(model)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
