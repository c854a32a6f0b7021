"""What the datasets of torch, Hugging Face and WebDataset need that others do not."""

from collections.abc import Iterator
from typing import Any


def getitems_of(dataset: Any) -> Any:
    """None for a `Subset` whose own would only loop, so that each sample is timed and blamed."""
    inner = dataset
    while (type(inner).__module__, type(inner).__name__) == ("torch.utils.data.dataset", "Subset"):
        inner = inner.dataset
    return dataset.__getitems__ if getattr(inner, "__getitems__", None) else None


def has_inexact_state(dataset: Any) -> bool:
    """A Hugging Face dataset has a `state_dict`, but that leaves out the shuffle buffer."""
    return type(dataset).__module__.startswith("datasets.")


def unshare_epoch(dataset: Any) -> bool:
    """Hugging Face keeps the epoch in shared memory, but our workers may be in different epochs.

    Returns whether the dataset was changed.
    """
    epoch: Any = getattr(dataset, "__dict__", {}).get("_epoch")
    if not (hasattr(epoch, "is_shared") and epoch.is_shared()):
        return False
    dataset._epoch = epoch.clone()
    return True


def unless_short_of_shards(items: Iterator[Any]) -> Iterator[Any]:
    """WebDataset takes a worker with no shard for a mistake. For a lane it is none."""
    try:
        yield from items
    except ValueError as error:
        if "fewer shards than workers" not in str(error):
            raise
