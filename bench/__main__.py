"""Measures the chosen rows and saves their results. Exits with 1 if one misses its target."""

import argparse
import sys
from functools import partial
from itertools import groupby

from bench import DATA, race, report, store
from bench.child import forked
from bench.result import TIMES, Comparison
from bench.rows import CHECKS, RACES

ROWS = [*RACES, *CHECKS]


def main() -> int:
    options = _options()
    chosen = [row for row in ROWS if row.startswith(tuple(options.names or [""]))]
    if options.list:
        print("\n".join(chosen))
        return 0
    if options.publish:
        if not (records := store.load(ROWS)):
            sys.exit("nothing has been measured; run bench/run first")
        report.write(records, DATA.parent.parent / "docs")
        return 0

    print(f"{store.setting()}.\nFigures are median (least to most).", flush=True)
    met: dict[str, bool] = {}
    for _, rows in groupby(filter(RACES.__contains__, chosen), lambda row: RACES[row].workload):
        met |= _race(list(rows), options.runs)
    for row in filter(CHECKS.__contains__, chosen):
        met[row] = _check(row, options.runs)

    records = store.load(ROWS)
    report.write(records, DATA)
    if not options.names:
        print(f"\n{report.tables(records)}")
    print(f"\nThe tables and the chart of all rows measured so far are in {DATA / 'speed.md'}")
    if missed := [row for row in met if not met[row]]:
        print(f"These rows missed a target: {', '.join(missed)}")
    return 1 if missed else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("names", nargs="*", help="rows, or the starts of their names; default: all")
    parser.add_argument("--runs", type=int, default=3, help="runs of each side (default: 3)")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="print the rows' names and stop")
    instead.add_argument(
        "--publish", action="store_true", help="write the saved results into docs/ and stop"
    )
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.publish and options.names:
        parser.error("--publish writes every row, and measures none")
    for start in options.names:
        if not any(row.startswith(start) for row in ROWS):
            parser.error(f"no row starts with {start!r}; the rows are {', '.join(ROWS)}")
    return options


def _race(rows: list[str], runs: int) -> dict[str, bool]:
    """For rows of one workload. Returns whether each that could be measured met its target."""
    workload = RACES[rows[0]].workload
    print(f"\n{workload.name}", flush=True)
    races = {row: RACES[row] for row in rows if RACES[row].possible}
    sides = dict.fromkeys(side for one in races.values() for side in (one.ours, one.peer))
    paces = race.measure(workload, list(sides), runs)

    met = {}
    for row in rows:
        if (one := races.get(row)) is None:
            print(f"{row}: not measured, since no network namespace can be made here")
            continue
        outcome = Comparison(paces[one.ours], paces[one.peer])
        store.save(row, outcome)
        met[row] = outcome.meets(one.target)
        target = f"; target {one.target}{TIMES}: {_verdict(met[row])}" if one.target else ""
        print(f"{row}: {outcome}{target}")
        for pace in outcome.ours, outcome.peer:
            print(f"  {pace.rate}, first batch in {pace.first_batch.median:.0f} ms", flush=True)
    return met


def _check(row: str, runs: int) -> bool:
    print(f"\n{row}", flush=True)
    result = forked(partial(CHECKS[row].measure, runs))
    store.save(row, result)
    for series in result.series:
        print(f"  {series}")
    for one in result.findings:
        target = f"; target {one.target}: {_verdict(one.met)}" if one.target else ""
        print(f"{one.subject}: {one.figure}{target}", flush=True)
    return all(one.met for one in result.findings)


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


if __name__ == "__main__":
    sys.exit(main())
