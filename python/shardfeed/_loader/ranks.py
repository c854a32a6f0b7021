"""Which rank this process is, and of how many."""

import os
import sys
import warnings

from shardfeed._arguments import integer

_MAX_WORLD = 2**32 - 1


class Ranks:
    """What the user gave. The rest is looked up at each use: frameworks start the group late."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else integer("rank", rank, 0, _MAX_WORLD)
        self._size = (
            None if world_size is None else integer("world_size", world_size, 1, _MAX_WORLD)
        )
        self._has_warned = False
        if self._rank is not None and self._size is not None:
            self.resolve()

    def resolve(self) -> tuple[int, int]:
        rank, size = self._rank, self._size
        if rank is None and size == 1:
            rank = 0
        if rank is None or size is None:
            found_rank, found_size = _surroundings()
            rank = found_rank if rank is None else rank
            size = found_size if size is None else size
        if rank is None and size > 1:
            raise ValueError(
                f"there are {size} ranks, but nothing says which this is; pass rank=, set RANK, "
                "or start the torch.distributed process group first"
            )
        if (rank or 0) >= size:
            raise ValueError(f"there is no rank {rank} in a world of {size}; check world_size")
        return rank or 0, size

    def warn_of_slurm(self) -> None:
        """Slurm numbers its tasks, but they may as well be separate runs, so that is not used."""
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
        if tasks == "1" or self._size is not None or self._has_warned:
            return
        if _surroundings() == (None, 1):
            self._has_warned = True
            warnings.warn(
                f"srun has started {tasks} tasks, but nothing gives this one a rank, so each reads "
                "all the data; set RANK=$SLURM_PROCID and WORLD_SIZE=$SLURM_NTASKS in each task, "
                "or pass world_size=1 if you intend that",
                RuntimeWarning,
                stacklevel=4,
            )


def _surroundings() -> tuple[int | None, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return _variable("RANK", 0), _variable("WORLD_SIZE", 1) or 1


def _variable(name: str, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"the variable {name} must be a whole number, not {text!r}")
    return integer(name, int(text), least, _MAX_WORLD) if text else None
