"""Starts a private service: a coordinator in this process, with workers of its own."""

import importlib
import json
import operator
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from shardfeed import _native
from shardfeed._command import relaunch
from shardfeed._loader.pickled import Pickled
from shardfeed._recipe import TorchRecipe

# With our own module path, so that the template can import what we can.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "from shardfeed._worker.template import main; main()"
)


class _Heritage(NamedTuple):
    recipe: Any
    to_source: Callable[[], str]


def _last_batch_seconds(recipe: Any) -> float:
    """How long closing waits for a worker in mid-batch. torch waits 5 s."""
    return 0 if recipe is None else 5 if isinstance(recipe, TorchRecipe) else 1


class Service:
    """With `spawn`, the recipe is pickled for a new interpreter. Otherwise a fork inherits it.

    With no recipe, the workers read files and run no Python code.
    """

    def __init__(
        self,
        name: str,
        recipe: Any,
        settings: dict[str, Any],
        *,
        spawn: bool = False,
        pinned: bool = False,
    ) -> None:
        self._arguments = name, recipe, settings, spawn, pinned
        self._pickled, source = Pickled(recipe), ""
        if spawn and recipe:
            try:
                source = self._pickled.write()
            except Exception as error:
                text = f"forking the workers, since the dataset cannot be pickled: {error}"
                warnings.warn(text, stacklevel=3)
        heritage = None
        if recipe is not None and not source:
            heritage = _Heritage(recipe, self._pickled.in_place_of_fork)
        command = [*relaunch(), "template"]
        if recipe is not None:
            command = [sys.executable, "-c", _BOOTSTRAP, json.dumps([*map(str, sys.path)])]
            # Once here is quicker than in each fork.
            importlib.import_module("shardfeed._worker.dataset")
        # A fork would inherit what is still to be written.
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, ValueError, OSError):
                stream.flush()
        given = {key: value for key, value in settings.items() if value is not None}
        self.native = _native.Service(
            {
                "name": name,
                "settings": json.dumps(given, default=operator.index),
                "source": source,
                "command": command,
                "heritage": heritage,
                "pinned": pinned,
                "last_batch_seconds": _last_batch_seconds(recipe),
                "relaunch": relaunch(),
            }
        )

    def wait_for_index(self, progress: bool) -> None:
        """Shows a bar if it is asked for, or on a terminal once indexing has taken a while."""
        start, bar, told = time.monotonic(), None, set[str]()
        with ExitStack() as stack:
            while True:
                stage, (done, total), (indexed, files), remarks = self.native.indexing()
                for text in set(remarks) - told:
                    told.add(text)
                    warnings.warn(text, RuntimeWarning, stacklevel=3)
                waited = time.monotonic() - start
                if bar is None and files and (progress or waited > 2):
                    from tqdm.auto import tqdm

                    shown = tqdm(
                        desc=stage,
                        unit="B",
                        unit_scale=True,
                        disable=False if progress else None,
                    )
                    bar = stack.enter_context(shown)
                if bar is not None:
                    bar.total = total
                    if stage is not None:
                        bar.set_description_str(stage, refresh=False)
                    bar.set_postfix_str(f"{indexed}/{files} files", refresh=False)
                    bar.update(done - bar.n)
                if stage is None:
                    return
                time.sleep(min(0.001 + waited / 50, 0.1))

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy starts workers of its own."""
        import cloudpickle

        return _unpickle, (cloudpickle.dumps(self._arguments),)


def _unpickle(data: bytes) -> Service:
    import cloudpickle

    name, recipe, settings, spawn, pinned = cloudpickle.loads(data)
    return Service(name, recipe, settings, spawn=spawn, pinned=pinned)
