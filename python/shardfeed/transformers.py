"""A Transformers `Trainer` that takes loaders. `import shardfeed` does not import this module."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderStateMixin  # type: ignore[import-untyped]
from accelerate.state import GradientState  # type: ignore[import-untyped]
from transformers.trainer_utils import get_last_checkpoint

from shardfeed._loader.iterator import Pass
from shardfeed._loader.loader import Loader

__all__ = ["Trainer"]

_STATE_FILE = "shardfeed_loader.json"


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, for which each dataset may also be a `shardfeed.Loader`.

    A loader's batches go to the model as they are, and its `batch_size` must be the one in the
    training arguments. A checkpoint holds the loader's state, so a resumed run replays nothing.
    Several ranks evaluate with `tail="pad"`, and the padding is left out of the predictions.
    """

    _resumed_state: dict[str, Any] | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader: Any = self.train_dataset
        if not isinstance(loader, Loader):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        folder, self._resumed_state = resume_from_checkpoint, None
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        if folder and Path(folder, _STATE_FILE).exists() and not self.args.ignore_data_skip:
            self._resumed_state = state = json.loads(Path(folder, _STATE_FILE).read_text())
            loader.load_state_dict(state)
        with _skipping_by_position():
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        loader: Any = self.train_dataset
        options = loader._reading.options if isinstance(loader, Loader) else {}
        if options.get("in_order") and options["queue"] is None and self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(loader.state_dict()))

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        _check_batch_size(loader, self.args.train_batch_size, "train")
        if loader._reading.options["tail"] == "uneven" and self.args.world_size > 1:
            raise ValueError('ranks that train together take equal steps, so not tail="uneven"')
        for argument, remedy in _ignored_arguments(self, loader._reading.options):
            warnings.warn(f"{argument} has no effect on a shardfeed.Loader; {remedy}", stacklevel=2)
        return _Training(loader, self._resumed_state)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Training):
            return dataloader.without_first(num_batches)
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


@contextmanager
def _skipping_by_position() -> Iterator[None]:
    """Before 5.26 the trainer has no `get_resumed_dataloader`, and calls this function itself."""
    names = vars(transformers.trainer)
    skip = names["skip_first_batches"]
    if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
        names["skip_first_batches"] = lambda view, steps: (
            view.without_first(steps) if isinstance(view, _Training) else skip(view, steps)
        )
    try:
        yield
    finally:
        names["skip_first_batches"] = skip


def _ignored_arguments(trainer: Trainer, options: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Those that would change the batches of torch's loader, each with what to do instead."""
    args = trainer.args
    if args.data_seed not in (None, options["seed"]):
        yield "data_seed", f"its own seed is {options['seed']}, so give it seed={args.data_seed}"
    sampling = "use shardfeed.patch() and the dataset itself"
    if getattr(args, "group_by_length", False):
        yield "group_by_length", sampling
    strategy = getattr(args, "train_sampling_strategy", "random")
    if strategy != "random" and (strategy != "sequential" or options["shuffle"]):
        yield f"train_sampling_strategy={strategy!r}", sampling
    if args.dataloader_drop_last and options["tail"] != "drop":
        yield "dataloader_drop_last", "give it drop_last=True"
    collator = trainer.data_collator
    is_default = collator is transformers.default_data_collator
    if not is_default and type(collator) is not transformers.DataCollatorWithPadding:
        yield "data_collator", "give it as the dataset's collate"


def _batches(loader: Loader) -> Pass:
    """The trainer knows by itself when to step, and `_Evaluation` which batch is the last."""
    return Pass(loader, tells_accelerate=False)


def _place(state: dict[str, Any]) -> int:
    return int(state["epoch"] * state["samples"] + state["position"])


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
    """`saved` is the loader's state in the checkpoint, which the loader has been given."""

    def __init__(self, loader: Loader, saved: dict[str, Any] | None) -> None:
        super().__init__(loader)
        self._saved = saved
        self._epoch = self._step = 0
        # The trainer takes an iterable dataset's run for one epoch, and so counts anew on resuming.
        self._first_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def without_first(self, steps: int) -> "_Training":
        self._step = steps
        return self

    def __iter__(self) -> Iterator[Any]:
        saved, step, self._saved, self._step = self._saved, self._step, None, 0
        if saved is not None and saved["samples"] is None:
            return self._rest_of_stream(saved["epoch"])
        self.loader.set_epoch(self._first_epoch + self._epoch, step)
        if saved is not None and _place(now := self.loader.state_dict()) != _place(saved):
            warnings.warn(
                f"the checkpoint is at sample {saved['position']} of epoch {saved['epoch']}, but "
                f"the trainer counts in steps, and goes on at sample {now['position']} of epoch "
                f"{now['epoch']}; keep the batch size, the number of ranks and the accumulation",
                stacklevel=2,
            )
        return _batches(self.loader)

    def _rest_of_stream(self, epoch: int) -> Iterator[Any]:
        """The trainer would stop at an empty pass, so after an epoch's end the next one begins."""
        for number in (epoch, epoch + 1):
            self._first_epoch = number - self._epoch
            self.loader.set_epoch(number)
            batches = _batches(self.loader)
            for first in batches:
                yield first
                yield from batches
                return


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
        batches, end = _batches(self.loader), object()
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
