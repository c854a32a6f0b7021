"""Patches torch once it is imported. `shardfeed run --patch` puts this folder on `PYTHONPATH`.

It runs in every Python of the command, so it imports little, and nothing of shardfeed.
"""

import importlib.machinery
import importlib.util
import os
import runpy
import sys
import warnings

_FOLDER = os.path.dirname(__file__)


def _patch(_torch: object) -> None:
    try:
        from shardfeed import patch
    except ImportError as error:
        text = f"--patch has no effect on {sys.executable}, which cannot import shardfeed: {error}"
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    else:
        patch()


def _watch_for_torch() -> None:
    if "torch" in sys.modules:
        _patch(None)
    elif sys.version_info >= (3, 10):  # noqa: UP036
        finders = runpy.run_path(os.path.join(os.path.dirname(_FOLDER), "_after_import.py"))
        sys.meta_path.insert(0, finders["AfterImport"]("torch", _patch))


def _run_hidden_module() -> None:
    """The installation, or the user, may have a module of this name too."""
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_watch_for_torch()
_run_hidden_module()
