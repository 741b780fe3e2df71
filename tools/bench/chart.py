"""Draws how many times as fast as its peers Gradwire is, as SVG."""

import math
import statistics
from dataclasses import dataclass
from html import escape

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 330, 50, 44, 28


@dataclass(frozen=True)
class Bar:
    title: str
    peer: str
    ratios: list[float]


def draw(bars: list[Bar]) -> str:
    """A bar goes from 1 to the median, on a logarithmic scale, and its whisker shows the range."""
    logs = [math.log2(ratio) for bar in bars for ratio in bar.ratios]
    low, high = min(0, math.floor(min(logs))), max(1, math.ceil(max(logs)))
    bottom = TOP + ROW * len(bars)

    def x(ratio: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(ratio) - low) / (high - low), 1)

    def text(left: float, y: float, words: str, anchor: str) -> str:
        return f'<text x="{left}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(WIDTH / 2, 24, "Gradwire's speed, in multiples of the fastest peer's", "middle"),
    ]
    for tick in (2.0**power for power in range(low, high + 1)):
        color = "#222" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x(tick)} {TOP}V{bottom}" stroke="{color}"/>')
        parts.append(text(x(tick), bottom + 18, f"{tick:g}x", "middle"))
    for i, bar in enumerate(bars):
        y, median = TOP + ROW * i + ROW // 2, statistics.median(bar.ratios)
        color = "#3b7dd8" if median >= 1 else "#d8713b"
        parts += [
            text(LEFT - 10, y + 4, f"{bar.title}, against {bar.peer}", "end"),
            f'<path d="M{x(1)} {y}H{x(median)}" stroke="{color}" stroke-width="18"/>',
            f'<path d="M{x(min(bar.ratios))} {y}H{x(max(bar.ratios))}" stroke="#222"/>',
            text(x(max(1, *bar.ratios)) + 6, y + 4, f"{median:.1f}x", "start"),
        ]
    return "\n".join([*parts, "</svg>\n"])
