"""The classes of a few samples, where a dataset shows them without loading one.

A sample that the template loaded could open a file, which all workers would then share.
"""

from collections.abc import Mapping
from typing import Any


def labels_of(dataset: Any, samples: list[int]) -> list[bytes] | None:
    column = _column(dataset)
    if column is not None and len(column) == len(dataset):
        labels = [column[sample] for sample in samples]
    elif type(dataset) in (list, tuple):
        labels = [_label(dataset[sample]) for sample in samples]
    else:
        return None
    labels = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
    is_class = all(isinstance(label, int | str) for label in labels)
    return [repr(label).encode() for label in labels] if is_class else None


def _column(dataset: Any) -> Any:
    """As torchvision's datasets, a `TensorDataset` or a table of `datasets` keep it."""
    own = getattr(dataset, "__dict__", {})
    for name in "targets", "labels", "_labels":
        if hasattr(own.get(name), "__getitem__"):
            return own[name]
    if isinstance(own.get("tensors"), tuple) and len(own["tensors"]) > 1:
        return own["tensors"][-1]
    if type(dataset).__module__ == "datasets.arrow_dataset" and "label" in dataset.column_names:
        return dataset.with_format(None)["label"]
    return None


def _label(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return sample.get("label")
    return sample[1] if isinstance(sample, tuple) and len(sample) == 2 else None
