"""The recipes for Lightning: a `Loader`, and a `DataLoader` that Lightning rebuilds."""

import lightning as L
import shardfeed
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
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
from torch.utils.data import DistributedSampler


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()
        self.gathered = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def on_validation_start(self):
        self.gathered.clear()

    def validation_step(self, batch):
        self.gathered.append(self.all_gather(batch["index"]).flatten(0, 1))


def make_trainer(epochs, savers, **options):
    return L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=epochs,
        callbacks=savers,
        enable_checkpointing=bool(savers),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=FOLDER,
        **options,
    )


def fit(name, train, valid=None, resume=None):
    saver = ModelCheckpoint(FOLDER / name, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer, module = make_trainer(EPOCHS, [] if resume else [saver]), Module()
    trainer.fit(module, train, valid, ckpt_path=resume and FOLDER / name / f"step={resume}.ckpt")
    return module, trainer


def loader():
    def run(resume=None):
        train = shardfeed.connect(ADDRESS, "train", batch_size=4, shuffle=True)
        valid = shardfeed.connect(ADDRESS, "valid", batch_size=4, tail="pad")
        module, _ = fit("loader", train, valid, resume)
        return module.model.outcome(), torch.cat(module.gathered)[: valid.samples].tolist()

    whole, evaluated = run()
    resumed = {step: run(step)[0] for step in CHECKPOINTS}
    return {"whole": whole, "resumed": resumed, "evaluated": evaluated}


def dataloader():
    samples = [{"index": index, "draws": torch.tensor([index / 48, 1])} for index in range(48)]
    extra = {"retries": 5, "sample_timeout": "77s", "on_error": "skip", "max_skipped": 3}

    def ours():
        return shardfeed.DataLoader(samples, batch_size=4, shuffle=True, num_workers=1, **extra)

    module, trainer = fit("ours", ours())
    rebuilt = trainer.train_dataloader
    theirs, _ = fit("theirs", torch.utils.data.DataLoader(samples, batch_size=4, shuffle=True))
    return {
        "whole": module.model.outcome(),
        "torch": theirs.model.outcome(),
        "resumed": {
            step: fit("ours", ours(), resume=step)[0].model.outcome() for step in CHECKPOINTS
        },
        "is_ours": type(rebuilt) is shardfeed.DataLoader,
        "sampler": type(rebuilt.sampler).__name__,
        "extra": {name: getattr(rebuilt, name) for name in extra},
    }


class Scheduled(Module):
    def configure_optimizers(self):
        optimizer, scheduler = sgd(self.model, 6)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    validation_step = L.LightningModule.validation_step


def train_briefly(make, kind, is_ours, resume):
    """A `resume` that is a text names a checkpoint of an epoch's end."""
    folder = FOLDER / f"{make.__name__}-{kind}"
    savers = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", every_n_epochs=1, save_top_k=-1),
    ]
    saves = is_ours and not resume
    trainer = make_trainer(2, savers if saves else [])
    module = Scheduled()
    loader = (make if is_ours else torchs)(kind, trainer)
    name = resume if isinstance(resume, str) else f"step={resume}"
    trainer.fit(module, loader, ckpt_path=resume and folder / f"{name}.ckpt")
    return module.model.outcome()


def following(kind, trainer):
    """A dataset whose epoch is the trainer's."""
    dataset = local_dataset(kind, share=True)
    # After an epoch's end, `completed` is brought up to date only once a stream has been begun.
    count = "completed" if kind == "indexed" else "processed"
    epoch = property(lambda _: getattr(trainer.fit_loop.epoch_progress.current, count))
    dataset.__class__ = type("Following", (type(dataset),), {"epoch": epoch})
    sampler = DistributedSampler(dataset, shuffle=False) if kind == "indexed" else None
    return {"dataset": dataset, "batch_size": 4, "sampler": sampler}


def torchs(kind, trainer):
    return torch.utils.data.DataLoader(**following(kind, trainer))


def connected(kind, _trainer):
    return served(kind)


def with_workers(kind, trainer):
    return shardfeed.DataLoader(**following(kind, trainer), num_workers=1)


def without_workers(kind, trainer):
    return shardfeed.DataLoader(**following(kind, trainer))


def every_step():
    results = {}
    for make in connected, with_workers, without_workers:
        runs = beside_torch(lambda kind, _, *rest, make=make: train_briefly(make, kind, *rest))
        for name, run in runs.items():
            run["after_epoch"] = train_briefly(make, name.split("-")[0], True, "epoch=0")
            results[f"{make.__name__}-{name}"] = run
    return results


def limited():
    """The first index of each batch, from a checkpoint at the limit of an epoch's batches."""
    firsts = []
    for make in connected, with_workers, without_workers:
        for kind in "indexed", "stream":
            folder = FOLDER / f"limited-{make.__name__}-{kind}"
            saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
            for savers, checkpoint in ([saver], None), ([], folder / "step=2.ckpt"):
                trainer, module = make_trainer(2, savers, limit_train_batches=2), Scheduled()
                trainer.fit(module, make(kind, trainer), ckpt_path=checkpoint)
            firsts.append([batch[0] for batch in module.model.seen])
    return firsts


def beside():
    """The steps of another loader, which a callback reads in the one batch left of an epoch."""
    steps = []

    class Evaluating(L.Callback):
        def on_train_batch_end(self, *_):
            steps.append(len(list(served("indexed"))))

    saver = ModelCheckpoint(FOLDER / "beside", "{step}", every_n_train_steps=2)
    make_trainer(1, [saver]).fit(Scheduled(), served("indexed"))
    trainer = make_trainer(1, [saver, Evaluating()])
    trainer.fit(Scheduled(), served("indexed"), ckpt_path=FOLDER / "beside" / "step=2.ckpt")
    return steps


launch(every_step)
launch(beside)
launch(limited)
launch(loader)
launch(dataloader)
