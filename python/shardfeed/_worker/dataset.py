"""Builds the user's dataset in a template or a worker."""

import faulthandler
import importlib
import json
import multiprocessing
import pickle
import sys
import threading
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

# All that a worker may need is imported before the fork.
from shardfeed import _output, _pickling, _types  # noqa: F401
from shardfeed._errors import DatasetError
from shardfeed._parts import Part, has_parts, part_of_config, parts_of
from shardfeed._recipe import Preamble, Recipe, TorchRecipe, is_factory, is_iterable
from shardfeed._worker import columns, process, revision  # noqa: F401
from shardfeed._worker.built import Built
from shardfeed._worker.names import callable_of, resolve
from shardfeed._worker.parts import BuiltParts, identity_of
from shardfeed._worker.seeding import Seeder
from shardfeed._worker.tokenizer import Tokenizer, choose

_built: Built | None = None
# The dataset is the trainer's own object, so the trainer's threads and CUDA say nothing about it.
_is_trainers = False

after_fork = process.after_fork


class _Rows:
    """Stands for a source made of files, whose rows the native code reads."""

    def __init__(self, length: int) -> None:
        self._length = length
        self.output = _output.choose(None)
        importlib.import_module(self.output)

    def __len__(self) -> int:
        return self._length


def build(
    source: str,
    args: str,
    callables: tuple[str, str, str],
    recipe: Any,
    rows: int | None,
    in_process: bool,
) -> Built:
    """A template that is a fork of the trainer is given a recipe. Others have only the names."""
    global _built, _is_trainers
    inherited = None
    if recipe is not None:
        process.part_from_trainer()
        inherited = revision.Inherited(recipe.parts())
    seeder = Seeder()
    if source.startswith("pickle:"):
        recipe, inherited = _unpickled(source)
    if isinstance(recipe, TorchRecipe):
        from shardfeed._worker.torch_worker import TorchBuilt

        _built = TorchBuilt(recipe, seeder)
    else:
        if source.startswith("parts:"):
            written = json.loads(source.removeprefix("parts:"))
            parts = {name: part_of_config(keys) for name, keys in written.items()}
            recipe = Recipe(parts, {}, *(name or None for name in callables))
        recipe = recipe or Recipe(source, json.loads(args), *(name or None for name in callables))
        dataset: Any = _make(recipe) if rows is None else _Rows(rows)
        if has_parts(dataset):
            _built = _build_parts(parts_of(dataset), recipe, seeder)
        else:
            _built = Built(
                dataset,
                callable_of(recipe.collate),
                callable_of(recipe.transform),
                seeder,
                in_process,
            )
            _built.filter = callable_of(recipe.filter)
    factory = [resolve(recipe.source)] if rows is None and _is_named(recipe) else []
    _built.revision = revision.of([*recipe.parts(), *factory, *_built.roots()], inherited)
    _is_trainers = not source.startswith("pickle:") and _built.dataset is recipe.parts()[0]
    return _built


def _unpickled(source: str) -> tuple[Any, revision.Inherited | None]:
    _pickling.pickle_classes_by_value()
    with open(source.removeprefix("pickle:"), "rb") as file:
        preamble: Preamble = pickle.load(file)
        multiprocessing.current_process().authkey = preamble.authkey
        sys.argv = preamble.argv or sys.argv
        recipe = pickle.load(file)
    if preamble.inherited is not None:
        preamble.inherited.stand_for(recipe.parts())
    return recipe, preamble.inherited


def tokenizer(name: str, source: str, recipe: Any) -> Tokenizer:
    """It is needed before the dataset can be built."""
    is_pickled = source.startswith("pickle:")
    return choose(name, lambda: (_unpickled(source)[0] if is_pickled else recipe).tokenizer)


def _build_parts(parts: dict[str, Part], whole: Recipe, seeder: Seeder) -> Built:
    built, identities = {}, []
    for name, given in parts.items():
        part = replace(
            given,
            transform=whole.transform if given.transform is None else given.transform,
            filter=whole.filter if given.filter is None else given.filter,
            tokenizer=whole.tokenizer if given.tokenizer is None else given.tokenizer,
        )
        identities.append(identity_of(part))
        if part.dataset is not None:
            part.dataset = _make(
                Recipe(part.dataset, part.settings.get("args", {})), f"the part {name!r}"
            )
            if is_iterable(part.dataset) or has_parts(part.dataset):
                raise DatasetError(f"the part {name!r} is not a dataset with indices")
        part.transform, part.filter = callable_of(part.transform), callable_of(part.filter)
        built[name] = part
    return BuiltParts(built, identities, callable_of(whole.collate), seeder)


def start_worker(index: int, owner_pid: int) -> None:
    assert _built is not None
    process.become_child(index, owner_pid, _built.child(index))
    _built.start_worker(index)


def run_exit_steps() -> None:
    own = [] if _built is None else [_built.stop_worker]
    process.run_exit_steps(own, joins_threads=_built is not None and _built.like_torch)


def _make(recipe: Recipe, unnamed: str = "the source") -> Any:
    named = isinstance(recipe.source, str)
    dataset, name = (resolve(recipe.source), recipe.source) if named else (recipe.source, unnamed)
    if is_factory(dataset):
        dataset = dataset(**recipe.args)
    elif recipe.args:
        raise DatasetError(f"args were given, but {name} is not a callable that could take them")
    for method in () if is_iterable(dataset) else ("__getitem__", "__len__"):
        if not hasattr(type(dataset), method):
            raise DatasetError(f"{name} gave a {type(dataset).__name__}, which has no {method}")
    return dataset


def _is_named(recipe: Recipe | TorchRecipe) -> bool:
    return isinstance(recipe, Recipe) and isinstance(recipe.source, str)


def fork_hazard() -> str | None:
    if _is_trainers:
        return None
    # tqdm and the queues of multiprocessing leave threads behind, and do well without them.
    threads = [
        thread.name
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and type(thread).__module__ != "tqdm._monitor"
        and thread.name != "QueueFeederThread"
    ]
    if threads:
        return f"leaves the thread {threads[0]!r} running"
    torch = sys.modules.get("torch")
    return "starts CUDA" if torch is not None and torch.cuda.is_initialized() else None


def write_stacks_to(descriptor: int, on_signal: int) -> None:
    faulthandler.enable(descriptor)
    faulthandler.register(on_signal, descriptor, chain=True)


def describe(error: BaseException) -> tuple[str, str, str]:
    """An exception's type, message and traceback, whatever its `__str__` does."""
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parents[1]), "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    texts = name, str(report), "".join(report.format()).rstrip()
    name, message, trace = (text.encode(errors="backslashreplace").decode() for text in texts)
    return name, message, trace
