"""The saved results as Markdown tables and a chart. Targets are not part of them."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bench import chart
from bench.race import Race
from bench.result import Comparison, Result, rounded
from bench.rows import CHECKS, RACES
from bench.store import Record

START, END = "<!-- bench/run --publish writes from here -->", "<!-- to here -->"
RACE_HEADINGS = "Workload", "shardfeed", "Peer", "Peer's rate", "Ratio"


def write(records: Mapping[str, Record], folder: Path) -> None:
    """Writes speed.svg, and the part of speed.md that is between the markers."""
    page = folder / "speed.md"
    text = page.read_text() if page.exists() else f"{START}\n{END}\n"
    part = (
        f"{START}\n\n![shardfeed's rate over each peer's](speed.svg)\n\n{tables(records)}\n\n{END}"
    )
    text, count = re.subn(f"{re.escape(START)}.*{re.escape(END)}", lambda _: part, text, flags=re.S)
    if not count:
        raise RuntimeError(f"{page} lacks the lines {START} and {END}")
    page.write_text(text)

    bars = [
        chart.Bar(_plain(race.title), _plain(race.peer.name), outcome.ratio)
        for row, race in _strongest_first(records)
        if row in records and isinstance(outcome := records[row].outcome, Comparison)
    ]
    (folder / "speed.svg").write_text(chart.svg(bars))


def tables(records: Mapping[str, Record]) -> str:
    races = [_race_cells(race, records.get(row)) for row, race in _strongest_first(records)]
    checks = [cells for row in CHECKS for cells in _check_cells(row, records.get(row))]
    settings = sorted({record.setting for record in records.values()})
    return "\n\n".join(
        [
            _table([*RACE_HEADINGS, "First batch, ours and the peer's"], races),
            _table(["Also", "Figure"], checks),
            *(textwrap.fill(f"Measured with {setting}.", 100) for setting in settings),
        ]
    )


def _strongest_first(records: Mapping[str, Record]) -> list[tuple[str, Race]]:
    """The races in their order, but those of one title by their peers' rates."""
    titles = [race.title for race in RACES.values()]

    def place(row: str) -> tuple[int, float]:
        outcome = records[row].outcome if row in records else None
        ratio = outcome.ratio if isinstance(outcome, Comparison) else math.inf
        return titles.index(RACES[row].title), ratio

    return [(row, RACES[row]) for row in sorted(RACES, key=place)]


def _race_cells(race: Race, record: Record | None) -> list[str]:
    if record is None or not isinstance(outcome := record.outcome, Comparison):
        why = "not measured" if race.possible else "not measured: needs a network namespace"
        return [race.title, "", race.peer.name, why, "", ""]
    ours, peer = outcome.ours, outcome.peer
    return [
        race.title,
        f"{rounded(ours.rate.median)} {ours.rate.unit}",
        race.peer.name,
        rounded(peer.rate.median),
        str(outcome),
        f"{rounded(ours.first_batch.median)} and {rounded(peer.first_batch.median)} ms",
    ]


def _check_cells(row: str, record: Record | None) -> list[list[str]]:
    if record is None or not isinstance(record.outcome, Result):
        return [[f"`{row}`", "not measured"]]
    return [[one.subject, one.figure] for one in record.outcome.findings]


def _plain(markdown: str) -> str:
    return markdown.replace("`", "")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body])
