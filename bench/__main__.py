"""Runs the chosen rows and prints their results. Exits with 1 if one falls short of its need."""

import argparse
import os
import platform
import sys
import warnings
from importlib.metadata import version

from bench.rows import ROWS


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("names", nargs="*", help="rows, or the starts of their names; default: all")
    parser.add_argument("--runs", type=int, default=5, help="runs of each side (default: 5)")
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    for start in options.names:
        if not any(name.startswith(start) for name in ROWS):
            parser.error(f"no row starts with {start!r}; the rows are {', '.join(ROWS)}")
    chosen = [name for name in ROWS if name.startswith(tuple(options.names or [""]))]
    if options.list:
        print("\n".join(chosen))
        return 0

    # The straggler has more workers than there are CPUs, on purpose.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(
        f"shardfeed {version('shardfeed')}, torch {version('torch')},",
        f"Python {platform.python_version()}, {len(os.sched_getaffinity(0))} CPUs.",
        "Figures are median (least to most).",
    )
    enough = True
    for name in chosen:
        print(f"\n{name}", flush=True)
        result = ROWS[name].measure(options.runs)
        print(result, flush=True)
        enough &= result.enough
    return 0 if enough else 1


if __name__ == "__main__":
    sys.exit(main())
