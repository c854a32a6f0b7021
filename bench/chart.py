"""A bar chart of ratios on a log scale, as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from bench.result import TIMES, times

WIDTH, TOP, ROW, BOTTOM = 960, 56, 22, 30
PEER_COLUMN, LEFT, RIGHT = 316, 572, 890
TICKS = [step * 10.0**power for power in range(-3, 5) for step in (1, 2, 5)]
# It has its own background, since an image sees the system's theme and not the page's.
STYLE = """
svg { font: 12px system-ui, sans-serif }
text { fill: #1f2328 } .quiet { fill: #59636e } .page { fill: #ffffff }
.grid { stroke: #dfe3e8 } .mark { stroke: #1f2328 }
.faster { fill: #5b9be6 } .slower { fill: #eb9433 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .quiet { fill: #9ea7b1 } .page { fill: #0d1117 }
  .grid { stroke: #2b323b } .mark { stroke: #e6edf3 }
  .faster { fill: #3577c9 } .slower { fill: #c2701a }
}
"""


@dataclass(frozen=True)
class Bar:
    workload: str
    peer: str
    ratio: float


class _Axis:
    def __init__(self, bars: Sequence[Bar]) -> None:
        values = [0.5, 2, *(bar.ratio for bar in bars)]
        self.low = max(tick for tick in TICKS if tick <= min(values))
        self.high = min(tick for tick in TICKS if tick >= max(values))

    def x(self, ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(ratio / self.low, self.high / self.low), 1)


def svg(bars: Sequence[Bar]) -> str:
    axis, floor = _Axis(bars), TOP + ROW * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{floor + BOTTOM}" '
        f'viewBox="0 0 {WIDTH} {floor + BOTTOM}">',
        f"<style>{STYLE}</style>",
        '<rect class="page" width="100%" height="100%" rx="6"/>',
        _text(14, 26, "shardfeed's rate over the peer's", 'font-size="15" font-weight="600"'),
    ]
    for tick in TICKS:
        if axis.low <= tick <= axis.high:
            parts.append(_line("grid", axis.x(tick), TOP - 4, floor + 2))
            look = 'class="quiet" text-anchor="middle"'
            parts.append(_text(axis.x(tick), floor + 17, f"{tick:g}{TIMES}", look))
    for number, bar in enumerate(bars):
        middle = TOP + ROW * number + ROW // 2
        if number == 0 or bar.workload != bars[number - 1].workload:
            parts.append(_text(14, middle + 4, bar.workload, 'font-weight="600"'))
        parts += _row(bar, axis, middle)
    parts.append(_line("mark", axis.x(1), TOP - 4, floor + 2))
    return "\n".join([*parts, "</svg>\n"])


def _row(bar: Bar, axis: _Axis, middle: int) -> Iterator[str]:
    """The bar starts at a ratio of 1, so a loss points left."""
    yield _text(PEER_COLUMN, middle + 4, bar.peer, 'class="quiet"')
    start, end = sorted([axis.x(1), axis.x(bar.ratio)])
    yield _box("faster" if bar.ratio >= 1 else "slower", start, middle, max(end - start, 1))
    yield _text(WIDTH - 14, middle + 4, times(bar.ratio), 'text-anchor="end" font-weight="600"')


def _text(x: float, y: float, words: str, look: str) -> str:
    return f'<text x="{x}" y="{y}" {look}>{escape(words, quote=False)}</text>'


def _line(kind: str, x: float, top: float, bottom: float) -> str:
    return f'<path class="{kind}" d="M{x} {top}V{bottom}"/>'


def _box(kind: str, x: float, middle: float, width: float) -> str:
    return f'<rect class="{kind}" x="{x}" y="{middle - 6}" width="{width:.1f}" height="12"/>'
