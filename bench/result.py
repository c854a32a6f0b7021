"""What a row found."""

import math
import statistics
from dataclasses import dataclass, field

TIMES = "\N{MULTIPLICATION SIGN}"


def rounded(value: float) -> str:
    """To three significant digits."""
    value = float(f"{value:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(value))) if value else 0
    return f"{value:,.{decimals}f}"


def times(ratio: float) -> str:
    return f"{rounded(ratio)}{TIMES}"


@dataclass
class Series:
    """One quantity, measured several times."""

    label: str
    unit: str
    values: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def latest(self) -> str:
        return f"{rounded(self.values[-1]):>10} {self.unit}"

    def __str__(self) -> str:
        median, least, most = map(rounded, (self.median, min(self.values), max(self.values)))
        return f"{self.label:<55}{median:>10} {self.unit} ({least} to {most})"


@dataclass(frozen=True)
class Pace:
    """One side's runs in a race."""

    rate: Series
    first_batch: Series


@dataclass(frozen=True)
class Comparison:
    ours: Pace
    peer: Pace

    @property
    def ratio(self) -> float:
        return self.ours.rate.median / self.peer.rate.median

    def meets(self, target: float | None) -> bool:
        return target is None or self.ratio >= target


@dataclass(frozen=True)
class Finding:
    """A line of the "Also" table."""

    subject: str
    figure: str
    target: str
    met: bool


@dataclass(frozen=True)
class Result:
    """Of a row that is no race."""

    series: list[Series]
    findings: list[Finding]


def no_growth(subject: str, grown: Series, base: Series, at_most: float) -> Finding:
    ratio = grown.median / base.median
    figure = f"{times(ratio)} ({rounded(grown.median)} and {rounded(base.median)} {base.unit})"
    return Finding(subject, figure, f"at most {at_most}{TIMES}", ratio <= at_most)


def under(subject: str, value: float, unit: str, limit: float) -> Finding:
    return Finding(subject, f"{rounded(value)} {unit}", f"at most {limit:,} {unit}", value <= limit)


def faster(subject: str, ours: Series, peer: Series, target: float) -> Finding:
    """Of two series of times, which were measured in turn."""
    ratio = peer.median / ours.median
    each = [theirs / own for own, theirs in zip(ours.values, peer.values, strict=True)]
    figure = f"{ratio:.2g}{TIMES} ({min(each):.2g} to {max(each):.2g})"
    return Finding(subject, figure, f"at least {target}{TIMES}", ratio >= target)
