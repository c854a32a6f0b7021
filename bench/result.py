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


def _two_digits(value: float) -> str:
    value = float(f"{value:.2g}")
    decimals = max(0, 1 - math.floor(math.log10(value))) if value else 0
    return f"{value:,.{decimals}f}"


def times(ratio: float) -> str:
    return f"{_two_digits(ratio)}{TIMES}"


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


def over(first: Series, second: Series) -> str:
    """The ratio of two medians, with its range over the runs, which were made in turn."""
    each = [one / other for one, other in zip(first.values, second.values, strict=True)]
    figure = times(first.median / second.median)
    return (
        f"{figure} ({_two_digits(min(each))} to {_two_digits(max(each))})" if each[1:] else figure
    )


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

    def __str__(self) -> str:
        return over(self.ours.rate, self.peer.rate)

    def meets(self, target: float | None) -> bool:
        return target is None or self.ratio >= target


@dataclass(frozen=True)
class Finding:
    """A line of the "Also" table."""

    subject: str
    figure: str
    # Empty if there is none.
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


def higher(subject: str, ours: Series, peer: Series, target: float | None) -> Finding:
    """Of two series of rates."""
    if target is None:
        return Finding(subject, over(ours, peer), "", True)
    met = ours.median / peer.median >= target
    return Finding(subject, over(ours, peer), f"at least {target}{TIMES}", met)


def faster(subject: str, ours: Series, peer: Series, target: float | None) -> Finding:
    """Of two series of times."""
    return higher(subject, peer, ours, target)
