"""The recipe for the Transformers `Trainer`."""

import shardfeed
from ranks import ADDRESS, CHECKPOINTS, EPOCHS, FOLDER, Model, launch
from shardfeed.transformers import Trainer
from transformers import TrainingArguments


def make(name, **options):
    args = TrainingArguments(
        FOLDER / name,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        num_train_epochs=EPOCHS,
        learning_rate=0.1,
        label_names=["index"],
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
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


launch(transformers)
