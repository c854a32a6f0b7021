"""The recipes for DDP and for tensor parallelism."""

import shardfeed
import torch
import torch.distributed as dist
from ranks import (
    ADDRESS,
    CHECKPOINTS,
    EPOCHS,
    FOLDER,
    Model,
    beside_torch,
    launch,
    local_dataset,
    served,
    sgd,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def train(resume=None):
    model = DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = shardfeed.connect(ADDRESS, "train", batch_size=4, shuffle=True)
    first = 0
    if resume:
        checkpoint = torch.load(FOLDER / f"{resume}.pt")
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["data"])
        first = checkpoint["epoch"]
    for epoch in range(first, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            step = len(model.module.seen)
            if not resume and step in CHECKPOINTS and dist.get_rank() == 0:
                checkpoint = {"model": model.state_dict(), "data": loader.state_dict()}
                torch.save({**checkpoint, "epoch": epoch}, FOLDER / f"{step}.pt")
    dist.barrier()
    return model.module.outcome()


def ddp():
    gathered = []
    valid = shardfeed.connect(ADDRESS, "valid", batch_size=4, tail="pad")
    for batch in valid:
        parts = [torch.empty_like(batch["index"]) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, batch["index"])
        gathered += parts
    return {
        "whole": train(),
        "resumed": {step: train(step) for step in CHECKPOINTS},
        "evaluated": torch.cat(gathered)[: valid.samples].tolist(),
    }


def train_briefly(kind, _accumulation, is_ours, resume):
    model = Model()
    optimizer, scheduler = sgd(model, 6)
    if is_ours:
        loader = served(kind)
    else:
        dataset = local_dataset(kind, share=True)
        sampler = DistributedSampler(dataset, shuffle=False) if kind == "indexed" else None
        loader = DataLoader(dataset, 4, sampler=sampler)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}
    first = 0
    if resume:
        checkpoint = torch.load(FOLDER / f"{kind}-{resume}.pt")
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        first = checkpoint["epoch"]
    wrapped = DistributedDataParallel(model)
    for epoch in range(first, 2):
        (loader if is_ours else loader.dataset).set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            wrapped(**batch)["loss"].backward()
            optimizer.step()
            scheduler.step()
            if is_ours and not resume and dist.get_rank() == 0:
                checkpoint = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**checkpoint, "epoch": epoch}, FOLDER / f"{kind}-{len(model.rates)}.pt")
    return model.outcome()


def every_step():
    return beside_torch(train_briefly)


def tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    share = {"rank": mesh["dp"].get_local_rank(), "world_size": mesh["dp"].size()}
    loader = shardfeed.connect(ADDRESS, "train", batch_size=4, shuffle=True, **share)
    absent = shardfeed.connect(ADDRESS, "train", batch_size=4, shuffle=True, rank=0, world_size=2)
    return {
        "with_absent_rank": [listed(batch) for _ in range(EPOCHS) for batch in absent],
        "batches": [listed(batch) for _ in range(EPOCHS) for batch in loader],
    }


def listed(batch):
    return {name: values.tolist() for name, values in batch.items()}


launch(ddp)
launch(every_step)
launch(tensor_parallel, processes=4)
