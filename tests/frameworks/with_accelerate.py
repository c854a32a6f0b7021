"""The recipe for Accelerate."""

import shardfeed
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from ranks import ADDRESS, CHECKPOINTS, EPOCHS, FOLDER, Model, launch


def train(resume=None):
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    loader = shardfeed.connect(ADDRESS, "train", batch_size=4, shuffle=True)
    model, optimizer, prepared = accelerator.prepare(model, optimizer, loader)
    assert prepared is loader
    accelerator.register_for_checkpointing(loader)
    first = 0
    if resume:
        accelerator.load_state(FOLDER / str(resume))
        first = (resume - 1) // len(loader)
    for epoch in range(first, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            batch = send_to_device(batch, accelerator.device)
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            if not resume and (step := len(model.module.seen)) in CHECKPOINTS:
                accelerator.save_state(FOLDER / str(step))
    accelerator.wait_for_everyone()
    return model.module.outcome()


def accelerate():
    accelerator = Accelerator(cpu=True)
    valid = shardfeed.connect(ADDRESS, "valid", batch_size=4, tail="pad")
    parts = [accelerator.gather(batch["index"].to(accelerator.device)) for batch in valid]
    return {
        "whole": train(),
        "resumed": {step: train(step) for step in CHECKPOINTS},
        "evaluated": torch.cat(parts)[: valid.samples].tolist(),
    }


launch(accelerate)
