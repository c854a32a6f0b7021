"""The keywords that `connect` and `load` share, checked."""

from shardfeed import _output
from shardfeed._arguments import U64, choice, integer
from shardfeed._loader.ranks import Ranks
from shardfeed._loader.weights import Weights, schedule


class Reading:
    def __init__(
        self,
        *,
        batch_size: int | None,
        shuffle: bool,
        seed: int,
        rank: int | None,
        world_size: int | None,
        tail: str | None,
        drop_last: bool,
        in_order: bool,
        queue: str | None,
        on_error: str,
        max_skipped: int,
        output: str | None,
        pin_memory: bool,
        progress: bool,
        weights: Weights | None,
        epoch_size: int | None,
        prefetch_next_epoch: bool | None,
        names_its_job: bool = False,
    ) -> None:
        if drop_last and tail not in (None, "drop"):
            raise ValueError(f'drop_last=True means tail="drop", but tail is {tail!r}')
        skip = choice("on_error", on_error, "raise", "skip") == "skip"
        self.options = {
            "batch_size": None if batch_size is None else integer("batch_size", batch_size, 1),
            "shuffle": bool(shuffle),
            "seed": integer("seed", seed, -(2**63)) & U64,
            "tail": "drop" if drop_last else tail or "spread",
            "in_order": bool(in_order),
            "max_skipped": integer("max_skipped", max_skipped) if skip else 0,
            "queue": queue,
            "weights": schedule(weights),
            "epoch_size": None if epoch_size is None else integer("epoch_size", epoch_size, 1),
        }
        self.ranks = Ranks(rank, world_size) if queue is None else Ranks(0, 1)
        self.output = _output.choose(output)
        self.pins = bool(pin_memory) and _output.can_pin(self.output)
        self.progress = progress
        self.prefetches = None if prefetch_next_epoch is None else bool(prefetch_next_epoch)
        self.names_its_job = names_its_job
