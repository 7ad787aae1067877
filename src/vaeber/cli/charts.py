"""A bar chart as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 900, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 75, 865, 30, 215
_LEAST_HEIGHT = 2  # a single odd row, or a collapsed latent, must stay visible


class Bar(NamedTuple):
    height: float
    tooltip: str
    marked: bool = False


def bar_chart(bars: Sequence[Bar], ticks: Mapping[float, str], x_label: str, y_label: str) -> str:
    """Bar i spans i to i + 1 on the axis that `ticks` label."""
    tallest = max(bar.height for bar in bars) or 1.0
    x_unit, y_unit = (_RIGHT - _LEFT) / len(bars), (_BOTTOM - _TOP) / tallest
    power = 10 ** math.floor(math.log10(tallest / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if tallest / (power * factor) <= 5)
    if isinstance(tallest, int):
        step = max(1, step)

    shapes = [_label(_LEFT - 8, 14, y_label, "start")]
    for level in (step * i for i in range(int(tallest / step) + 1)):
        y = _BOTTOM - level * y_unit
        shapes.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>')
        shapes.append(_label(_LEFT - 8, y + 4, f"{level:,.9g}", "end"))
    for i, bar in enumerate(bars):
        if bar.height or bar.marked:
            height = max(_LEAST_HEIGHT, bar.height * y_unit)
            shapes.append(
                f'<rect class="{"marked" * bar.marked}" x="{_LEFT + (i + 0.05) * x_unit:.2f}" '
                f'y="{_BOTTOM - height:.1f}" width="{0.9 * x_unit:.2f}" height="{height:.1f}">'
                f"<title>{escape(bar.tooltip)}</title></rect>"
            )
    shapes += [_label(_LEFT + x * x_unit, _BOTTOM + 18, text) for x, text in ticks.items()]
    shapes.append(_label((_LEFT + _RIGHT) / 2, _HEIGHT - 5, x_label))
    name = escape(f"{y_label} by {x_label}")
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name}">'
    return "\n".join([opening, *shapes, "</svg>"])


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
