"""The recipes for Lightning: a `Loader`, and a `DataLoader` that Lightning rebuilds."""

import lightning as L
import shardfeed
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import ADDRESS, CHECKPOINTS, EPOCHS, FOLDER, Model, launch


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


def fit(name, train, valid=None, resume=None):
    saver = ModelCheckpoint(FOLDER / name, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        callbacks=[] if resume else [saver],
        enable_checkpointing=not resume,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=FOLDER,
    )
    module = Module()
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


launch(loader)
launch(dataloader)
