"""Speed-ups over the kernel, as an SVG bar chart on a logarithmic scale."""

import math
from html import escape

from .comparisons import BASELINE, KERNEL, OURS, RING, Compared
from .report import figure

COLOURS = {OURS: "#0b6bcb", BASELINE: "#8fbbe8", "UCX": "#e0a030", RING: "#5fa86b"}
GREY = "#9aa5b1"
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 860, 310, 700, 44, 16, 14


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def chart(results: list[Compared]) -> str:
    speedups = [result.speedup(variant) for result in results for variant in result.samples]
    least, most = min(0.9, *speedups), max(2.0, *speedups)

    def x_of(speedup: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(speedup / least) / math.log(most / least)

    bars = []
    y = TOP
    for result in results:
        variants = [variant for variant in result.samples if variant != KERNEL]
        bars.append(text(LEFT - 12, y + len(variants) * BAR / 2 + 4, result.comparison.title,
                         "end"))
        for variant in variants:
            speedup = result.speedup(variant)
            start, end = sorted((x_of(1), x_of(speedup)))
            bars.append(f'<rect x="{start:.0f}" y="{y}" width="{max(end - start, 2):.0f}" '
                        f'height="{BAR - 2}" fill="{COLOURS.get(variant, GREY)}"/>')
            bars.append(text(end + 8, y + BAR - 4, f"{figure(speedup)}× {variant}"))
            y += BAR
        y += GAP

    grid = []
    for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500):
        if least <= tick <= most:
            grid.append(f'<path d="M{x_of(tick):.0f} {TOP - 6}V{y - 6}" '
                        f'stroke="{"#555" if tick == 1 else "#e4e4e4"}"/>')
            grid.append(text(x_of(tick), y + 10, f"{tick:g}×", "middle"))
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 24}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(WIDTH / 2, 22, "Times as fast as kernel TCP (logarithmic scale)", "middle"),
        *grid, *bars, "</svg>\n"])
