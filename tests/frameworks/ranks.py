"""What the recipes share. Each script takes a server's address and a folder for its results."""

import json
import multiprocessing
import os
import sys
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import shardfeed
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1] / "sets"))
import short

ADDRESS, FOLDER = sys.argv[1], Path(sys.argv[2])
EPOCHS = 3
# Of six steps an epoch: inside the first, at its end, and inside the second.
CHECKPOINTS = (2, 6, 8)


class Model(torch.nn.Module):
    """Notes the indices that it trains on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.seen, self.rates, self.steps = [], [], []

    def forward(self, index, draws, data=None):
        if self.training:
            self.seen.append(index.tolist())
        loss = (draws.float() @ self.weight - index / 40).square().mean()
        return {"loss": loss, "logits": index}

    def outcome(self):
        return {
            "batches": self.seen,
            "rates": self.rates,
            "steps": self.steps,
            "weight": self.weight.tolist(),
        }


class Stream(short.Stream, torch.utils.data.IterableDataset):
    """With `share`, only this rank's batches."""

    def __init__(self, share):
        self.share = share

    def __iter__(self):
        for position, sample in enumerate(super().__iter__()):
            if not self.share or position // short.BATCH_SIZE % 2 == dist.get_rank():
                yield sample


def local_dataset(kind, share=False):
    return short.Indexed() if kind == "indexed" else Stream(share)


def served(kind):
    return shardfeed.connect(ADDRESS, kind, batch_size=short.BATCH_SIZE, tail="drop")


def sgd(model, steps):
    """With a rate that falls over so many steps. The model notes each step's rate and place."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

    def note_step(*_):
        model.rates.append(optimizer.param_groups[0]["lr"])
        model.steps.append(len(model.seen))

    optimizer.register_step_post_hook(note_step)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


def beside_torch(train, accumulations=(1,)):
    """Runs of two short epochs: with torch's loader, with ours, and with ours from each step.

    `train` takes the kind of dataset, the accumulation, whether to use ours, and the step.
    """
    results = {}
    for kind in ("indexed", "stream"):
        for accumulation in accumulations:
            theirs = train(kind, accumulation, False, None)
            whole = train(kind, accumulation, True, None)
            dist.barrier()
            steps = range(1, len(whole["rates"]))
            resumed = [train(kind, accumulation, True, step) for step in steps]
            results[f"{kind}-{accumulation}"] = {
                "torch": theirs,
                "whole": whole,
                "resumed": resumed,
            }
    return results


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
