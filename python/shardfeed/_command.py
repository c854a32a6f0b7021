"""The `shardfeed` command of the wheel."""

import signal
import sys
from pathlib import Path
from typing import NoReturn

from shardfeed import _native


def relaunch() -> list[str]:
    """The command that runs our native code in as small a process as Python allows."""
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name("_bare.py")), _native.__file__]


def main() -> NoReturn:
    # Python's handler only sets a flag, and no Python code runs to see it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    startup = Path(__file__).with_name("_startup")
    sys.exit(_native.main(sys.argv[1:], relaunch(), sys.executable, startup))
