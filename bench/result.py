"""What a row found, and how it is printed."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Series:
    """One quantity, measured several times."""

    label: str
    unit: str
    values: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 2
        median, least, most = (
            f"{value:,.{digits}f}" for value in (self.median, min(self.values), max(self.values))
        )
        return f"{self.label:<44}{median:>10} {self.unit} ({least} to {most})"


@dataclass(frozen=True)
class Result:
    series: list[Series]
    conclusion: str
    enough: bool

    def __str__(self) -> str:
        verdict = f"{self.conclusion}: {'ok' if self.enough else 'TOO SLOW'}"
        return "\n".join(f"  {line}" for line in [*self.series, verdict])
