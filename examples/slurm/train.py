"""Fits a plane to the dataset "train" with DDP. Run with train.sbatch."""

import os

import shardfeed
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("gloo")
    model = nn.Linear(2, 1)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)

    replicas = os.environ["FEED_ADDRESSES"].split()
    with shardfeed.connect(replicas, "train", batch_size=32, shuffle=True) as loader:
        for positions, heights in loader:
            loss = nn.functional.mse_loss(parallel(positions), heights)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
        if dist.get_rank() == 0:
            slopes = ", ".join(f"{slope:.1f}" for slope in model.weight[0].tolist())
            print(f"slopes after {len(loader)} steps on {dist.get_world_size()} ranks: {slopes}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
