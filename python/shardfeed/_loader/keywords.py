"""Points the keywords of torch's `DataLoader` to ours."""

import inspect
from collections.abc import Callable, Iterable
from typing import TypeVar

_F = TypeVar("_F", bound=Callable[..., object])

_OF_DATASET = {
    "num_workers": "workers",
    "collate_fn": "collate",
    "timeout": "sample_timeout",
    "multiprocessing_context": "start",
}
_SAMPLER = "pass shuffle=, or give the sampler to shardfeed.DataLoader, over Files or RemoteDataset"
_OTHERS = {
    "sampler": _SAMPLER,
    "batch_sampler": _SAMPLER,
    "generator": "pass seed=",
    "worker_init_fn": "batches are seeded from seed=, so leave it out or use shardfeed.DataLoader",
    "persistent_workers": "workers always stay between epochs, so leave it out",
    "prefetch_factor": "batches are made ahead as far as memory allows, so leave it out",
}


def hiding_misplaced(function: _F) -> _F:
    """Keeps the keywords that are taken only to be refused out of the function's signature."""
    signature = inspect.signature(function)
    shown = [it for it in signature.parameters.values() if it.kind is not it.VAR_KEYWORD]
    vars(function)["__signature__"] = signature.replace(parameters=shown)
    return function


def refuse_keywords(function: str, names: Iterable[str]) -> None:
    for name in names:
        hint, own = _OTHERS.get(name), _OF_DATASET.get(name, name)
        if own in _OF_DATASET.values():
            flag = f"start the server with --{own.replace('_', '-')}"
            hint = f"pass {own}=" if function == "load" else flag
        text = f"{function}() got an unexpected keyword argument {name!r}"
        raise TypeError(f"{text}; {hint}" if hint else text)
