"""A Transformers `Trainer` that takes loaders. `import shardfeed` does not import this module."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderStateMixin  # type: ignore[import-untyped]
from accelerate.state import GradientState  # type: ignore[import-untyped]
from transformers.trainer_utils import get_last_checkpoint

from shardfeed._loader.loader import Loader

__all__ = ["Trainer"]

_MIX_FILE = "shardfeed_mix.json"


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, for which each dataset may also be a `shardfeed.Loader`.

    A loader's batches go to the model as they are, and its `batch_size` must be the one in the
    training arguments. A resumed run goes on at the checkpoint's step without replaying any.
    Several ranks evaluate with `tail="pad"`, and the padding is left out of the predictions.
    """

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        loader: Any = self.train_dataset
        if isinstance(loader, Loader) and folder and (saved := Path(folder, _MIX_FILE)).exists():
            loader.load_state_dict(json.loads(saved.read_text()))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """Epoch and step tell where a loader is, but for a mix whose weights may change."""
        super()._save_rng_state(output_dir)
        loader: Any = self.train_dataset
        options = loader._reading.options if isinstance(loader, Loader) else {}
        is_ours = options.get("in_order") and options["queue"] is None
        if is_ours and self.args.should_save and "mix" in (state := loader.state_dict()):
            Path(output_dir, _MIX_FILE).write_text(json.dumps(state))

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        _check_batch_size(loader, self.args.train_batch_size, "train")
        if loader._reading.options["tail"] == "uneven" and self.args.world_size > 1:
            raise ValueError('ranks that train together take equal steps, so not tail="uneven"')
        return _Training(loader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Training):
            return _Training(dataloader.loader, num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        if isinstance(eval_dataset, str):
            loader = own[eval_dataset]
        else:
            loader = own if eval_dataset is None else eval_dataset
        if isinstance(loader, Loader):
            return _Evaluation(loader, self.args.eval_batch_size, self.args.world_size)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return _Evaluation(test_dataset, self.args.eval_batch_size, self.args.world_size)
        return super().get_test_dataloader(test_dataset)


def _check_batch_size(loader: Loader, expected: int, use: str) -> None:
    if loader.batch_size != expected:
        raise ValueError(
            f"the loader's batch_size is {loader.batch_size}, but per_device_{use}_batch_size "
            f"gives {expected}; make them equal"
        )


class _View:
    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        # The trainer counts samples by this attribute's length.
        self.dataset = None if (samples := loader.samples) is None else range(samples)

    def __len__(self) -> int:
        return len(self.loader)


class _Training(_View):
    """The trainer says how many steps to pass over before it says of which epoch."""

    def __init__(self, loader: Loader, step: int = 0) -> None:
        super().__init__(loader)
        self._step = step

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch, self._step)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


class _Evaluation(_View, DataLoaderStateMixin):  # type: ignore[misc]
    """Tells `gather_for_metrics` which step is the last, and how much of it is not padding."""

    def __init__(self, loader: Loader, batch_size: int, processes: int) -> None:
        super().__init__(loader)
        _check_batch_size(loader, batch_size, "eval")
        tail, (_, ranks) = loader._reading.options["tail"], loader._reading.ranks.resolve()
        if ranks != processes:
            raise ValueError(
                f"the trainer gathers from {processes} processes, but the loader's world_size is "
                f"{ranks}; leave out rank and world_size"
            )
        if ranks > 1 and tail not in ("pad", "drop"):
            raise ValueError(
                f'the trainer gathers batches of equal size; evaluate with tail="pad", not {tail!r}'
            )
        self.gradient_state = GradientState()
        self._rest = 0
        if tail != "drop" and _is_indexed(loader):
            self._rest = (loader.samples or 0) % (ranks * batch_size)

    def __iter__(self) -> Iterator[Any]:
        # Every evaluation sees the same order and random draws.
        self.loader.set_epoch(0, 0)
        batches, end = iter(self.loader), object()
        self.begin()
        self.remainder = self._rest
        try:
            following = next(batches, end)
            while following is not end:
                batch, following = following, next(batches, end)
                self.end_of_dataloader = following is end
                yield batch
        finally:
            self.end()


def _is_indexed(loader: Loader) -> bool:
    try:
        len(loader)
    except TypeError:
        return False
    return True
