"""Starts a private service: a coordinator in this process, with workers of its own."""

import importlib
import json
import operator
import os
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from typing import Any

from shardfeed import _native
from shardfeed._command import relaunch

# With our own module path, so that the template can import what we can.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "from shardfeed._worker.template import main; main()"
)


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
        self._pickle = _pickled(recipe) if spawn and recipe else None
        source = ""
        if self._pickle is not None:
            source = f"pickle:/proc/{os.getpid()}/fd/{self._pickle.fileno()}"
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
                "recipe": None if source else recipe,
                "pinned": pinned,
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
                    bar.total, bar.desc = total, stage or bar.desc
                    bar.set_postfix_str(f"{indexed}/{files} files", refresh=False)
                    bar.update(done - bar.n)
                if stage is None:
                    return
                time.sleep(min(0.001 + waited / 50, 0.1))

    def __del__(self) -> None:
        if (file := getattr(self, "_pickle", None)) is not None:
            file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy starts workers of its own."""
        import cloudpickle

        return _unpickle, (cloudpickle.dumps(self._arguments),)


def _unpickle(data: bytes) -> Service:
    import cloudpickle

    name, recipe, settings, spawn, pinned = cloudpickle.loads(data)
    return Service(name, recipe, settings, spawn=spawn, pinned=pinned)


def _pickled(recipe: Any) -> Any:
    """A file in memory, or None if only a fork can get the recipe to the workers."""
    import cloudpickle

    # In a spawned trainer the script has this name, which no other interpreter can import.
    if getattr(script := sys.modules.get("__mp_main__"), "__name__", None) == "__mp_main__":
        cloudpickle.register_pickle_by_value(script)
    file = open(os.memfd_create("shardfeed-dataset"), "wb")  # noqa: SIM115
    try:
        cloudpickle.dump(recipe, file)
        file.flush()
    except Exception as error:
        file.close()
        warnings.warn(
            f"forking the workers, since the dataset cannot be pickled: {error}", stacklevel=2
        )
        return None
    return file
