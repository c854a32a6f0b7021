"""A recipe as a file in memory, for a template that is a new interpreter."""

import multiprocessing
import os
import pickle
import sys
from typing import Any, BinaryIO

from shardfeed._native import memory_file
from shardfeed._recipe import Preamble, TorchRecipe


class Pickled:
    """The file lasts as long as this does."""

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe
        self._file: BinaryIO | None = None

    def write(self, inherited: object = None) -> str:
        """Returns the source that names it."""
        import cloudpickle

        # In a spawned trainer the script has this name, which no other interpreter can import.
        if getattr(script := sys.modules.get("__mp_main__"), "__name__", None) == "__mp_main__":
            cloudpickle.register_pickle_by_value(script)
        authkey = bytes(multiprocessing.current_process().authkey)
        argv = sys.argv if isinstance(self._recipe, TorchRecipe) else None
        self._file = file = open(memory_file(), "wb")  # noqa: SIM115
        try:
            pickle.dump(Preamble(authkey, argv, inherited), file)
            cloudpickle.dump(self._recipe, file)
            file.flush()
        except Exception:
            file.close()
            raise
        return f"pickle:/proc/{os.getpid()}/fd/{file.fileno()}"

    def in_place_of_fork(self) -> str:
        """For a template that has to give the batches which a fork of this process gave."""
        from shardfeed._worker.revision import Inherited

        return self.write(Inherited(self._recipe.parts()))

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()
