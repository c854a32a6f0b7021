"""The recipe for Accelerate."""

import warnings

import shardfeed
import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import send_to_device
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


def train_briefly(kind, accumulation, is_ours, resume):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    own, steps_in_epoch = Model(), -(-3 // accumulation)
    if is_ours:
        optimizer, scheduler = sgd(own, 2 * steps_in_epoch)
        loader = served(kind)
        model, optimizer = accelerator.prepare(own, optimizer)
        accelerator.register_for_checkpointing(loader, scheduler)
    else:
        optimizer, scheduler = sgd(own, 2 * steps_in_epoch * accelerator.num_processes)
        loader = torch.utils.data.DataLoader(dataset := local_dataset(kind), 4)
        model, optimizer, loader, scheduler = accelerator.prepare(own, optimizer, loader, scheduler)
    if resume:
        accelerator.load_state(FOLDER / f"{kind}-{accumulation}-{resume}")
    for epoch in range((resume - 1) // steps_in_epoch if resume else 0, 2):
        (loader if is_ours else dataset).set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**send_to_device(batch, accelerator.device))["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients or not is_ours:
                scheduler.step()
            if is_ours and not resume and accelerator.sync_gradients:
                accelerator.save_state(FOLDER / f"{kind}-{accumulation}-{len(own.rates)}")
    return own.outcome()


def every_step():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Accelerate")
        return beside_torch(train_briefly, accumulations=(1, 2))


def mistakes():
    """What is said of each."""
    accelerator, said = Accelerator(cpu=True), []
    drop_in = shardfeed.DataLoader(range(8), num_workers=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with shardfeed.patch():
            accelerator.prepare(drop_in)
        accelerator.prepare(drop_in)
        _optimizer, _scheduler = accelerator.prepare(*sgd(Model(), 6))
        loader = served("indexed")
        assert len([*loader, *loader]) == 6
    try:
        skip_first_batches(loader, 1)
    except AttributeError as error:
        said.append(str(error))
    return [str(it.message) for it in caught if it.category is UserWarning] + said


launch(accelerate)
launch(every_step)
launch(mistakes)
