"""What the recipes share. Each script takes a server's address and a folder for its results."""

import json
import multiprocessing
import os
import sys
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

ADDRESS, FOLDER = sys.argv[1], Path(sys.argv[2])
EPOCHS = 3
# Of six steps an epoch: inside the first, at its end, and inside the second.
CHECKPOINTS = (2, 6, 8)


class Model(torch.nn.Module):
    """Notes the indices that it trains on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.seen = []

    def forward(self, index, draws, data=None):
        if self.training:
            self.seen.append(index.tolist())
        loss = (draws.float() @ self.weight - index / 40).square().mean()
        return {"loss": loss, "logits": index}

    def outcome(self):
        return {"batches": self.seen, "weight": self.weight.tolist()}


def launch(main, processes=2):
    """Forks the ranks, which meet through a file and listen on loopback only."""
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        CUDA_VISIBLE_DEVICES="",
        WORLD_SIZE=str(processes),
        LOCAL_WORLD_SIZE=str(processes),
        # Never bound, since the group exists before any framework looks for it.
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
    )
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_rank, args=(main, n, processes)) for n in range(processes)]
    for rank in ranks:
        rank.start()
    try:
        running = {rank.sentinel: rank for rank in ranks}
        while running:
            for rank in map(running.pop, wait(running)):
                rank.join()
                assert rank.exitcode == 0, f"{rank.name} ended with {rank.exitcode}"
    finally:
        for rank in ranks:
            rank.kill()


def _rank(main, rank, processes):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(FOLDER / f"{main.__name__}.store").as_uri(),
        rank=rank,
        world_size=processes,
        timeout=timedelta(seconds=90),
    )
    (FOLDER / f"{main.__name__}-{rank}.json").write_text(json.dumps(main()))
    dist.barrier()
    dist.destroy_process_group()
