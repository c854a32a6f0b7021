"""The recipe for the Transformers `Trainer`."""

import warnings

import shardfeed
import torch
import transformers as library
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
from shardfeed.transformers import Trainer
from torch.utils.data import SequentialSampler
from transformers import TrainerCallback, TrainingArguments

# On several CPU ranks, the oldest versions load the optimiser to a device that torch lacks.
torch.serialization.register_package(
    15, lambda _: None, lambda it, to: it if to == "cpu:0" else None
)


def arguments(name, **options):
    return TrainingArguments(
        str(FOLDER / name),
        per_device_train_batch_size=options.pop("batch_size", 4),
        per_device_eval_batch_size=4,
        learning_rate=0.1,
        label_names=["index"],
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        disable_tqdm=True,
        **options,
    )


def make(name, **options):
    args = arguments(name, num_train_epochs=EPOCHS, **options)
    assert args.world_size == 2
    train = shardfeed.connect(ADDRESS, "train", batch_size=4, shuffle=True)
    valid = shardfeed.connect(ADDRESS, "valid", batch_size=4, tail="pad")
    return Trainer(
        model=Model(),
        args=args,
        train_dataset=train,
        eval_dataset=valid,
        compute_metrics=lambda result: {"indices": result.predictions.tolist()},
    )


def runs(name, accumulation):
    options = {"gradient_accumulation_steps": accumulation}
    whole = make(name, save_steps=1, eval_strategy="epoch", **options)
    whole.train()
    whole.accelerator.wait_for_everyone()
    resumed = {}
    for step in CHECKPOINTS:
        trainer = make(name, save_strategy="no", **options)
        checkpoint = FOLDER / name / f"checkpoint-{step // accumulation}"
        trainer.train(resume_from_checkpoint=str(checkpoint))
        resumed[step] = trainer.model.outcome()
    evaluated = whole.evaluate()["eval_indices"]
    return {"whole": whole.model.outcome(), "resumed": resumed, "evaluated": evaluated}


def refusal(trainer, **options):
    try:
        trainer.evaluate(shardfeed.connect(ADDRESS, "valid", **options))
    except ValueError as error:
        return str(error)


def transformers():
    trainer = make("other")
    return {
        **runs("plain", 1),
        "accumulated": runs("accumulated", 2),
        "predicted": trainer.predict(trainer.eval_dataset).predictions.tolist(),
        "refusals": [
            refusal(trainer, batch_size=4),
            refusal(trainer, batch_size=3, tail="pad"),
            refusal(trainer, batch_size=4, tail="pad", world_size=1),
        ],
    }


class InOrder(library.Trainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)


class Epochs(TrainerCallback):
    def __init__(self, dataset):
        self.dataset, self.begun = dataset, 0

    def on_epoch_begin(self, *_, **__):
        self.dataset.set_epoch(self.begun)
        self.begun += 1


def train_briefly(kind, accumulation, is_ours, resume):
    name, steps, model = f"{kind}-{accumulation}", 2 * -(-3 // accumulation), Model()
    args = arguments(
        name,
        max_steps=steps,
        gradient_accumulation_steps=accumulation,
        save_strategy="steps" if is_ours and not resume else "no",
        save_steps=1,
        remove_unused_columns=False,
    )
    data = served(kind) if is_ours else local_dataset(kind)
    common = {"model": model, "args": args, "train_dataset": data, "optimizers": sgd(model, steps)}
    trainer = Trainer(**common) if is_ours else InOrder(**common, callbacks=[Epochs(data)])
    trainer.train(resume_from_checkpoint=resume and str(FOLDER / name / f"checkpoint-{resume}"))
    return model.outcome()


def said(resume=None, loader=(), trainer=(), **options):
    """The warnings and the error of one step with these arguments."""
    size, texts = options.get("batch_size", 4), []
    train = shardfeed.connect(ADDRESS, "indexed", batch_size=size, **dict(loader))
    args = arguments("said", max_steps=2 if resume else 1, save_strategy="no", **options)
    model = Model()
    made = Trainer(model, args, train_dataset=train, optimizers=sgd(model, 6), **dict(trainer))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            made.train(resume_from_checkpoint=resume and str(FOLDER / "indexed-1" / resume))
        except shardfeed.StateMismatch as error:
            texts.append(str(error))
    ours = [str(it.message) for it in caught]
    return " ".join(texts + [it for it in ours if "shardfeed" in it or "checkpoint is at" in it])


def every_step():
    results = beside_torch(train_briefly, accumulations=(1, 2))
    by_length = {"train_sampling_strategy": "group_by_length"}
    is_old = "group_by_length" in TrainingArguments.__dataclass_fields__
    results["said"] = {
        "": said("checkpoint-1", data_seed=0),
        "saved with seed=0, but this loader has seed=1": said("checkpoint-1", loader={"seed": 1}),
        "goes on at sample 4 of epoch 0": said("checkpoint-1", batch_size=2),
        "give it seed=7": said(data_seed=7),
        "group_by_length": said(**{"group_by_length": True} if is_old else by_length),
        "give it drop_last=True": said(dataloader_drop_last=True),
        "data_collator has no effect": said(trainer={"data_collator": list}),
    }
    return results


launch(transformers)
launch(every_step)
