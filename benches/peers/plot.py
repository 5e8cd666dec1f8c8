"""Draws time against size on logarithmic axes, as SVG."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT, COLUMNS = 440, 300, 2
LEFT, RIGHT, TOP, BOTTOM = 62, 412, 48, 270
# The colours of Okabe and Ito, which readers with colour blindness can tell apart.
COLOURS = {
    "ours": "#d55e00",
    "openmpi": "#0072b2",
    "mpich": "#009e73",
    "intelmpi": "#56b4e9",
    "gloo": "#cc79a7",
    "torch": "#cc79a7",
}
REFERENCE = "#888888"


@dataclass(frozen=True)
class Panel:
    title: str
    subtitle: str
    lines: dict[str, list[tuple[int, float]]]
    """For each side, bytes and microseconds."""


def size_label(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def time_label(us: float) -> str:
    power = min(math.floor(math.log10(us) / 3), 2)
    return f"{us / 1000.0**power:g} {('µs', 'ms', 's')[power] if power >= 0 else 'ns'}"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(panel: Panel) -> Iterator[str]:
    sizes = sorted({size for line in panel.lines.values() for size, _ in line})
    times = [us for line in panel.lines.values() for _, us in line]
    low = math.floor(math.log10(min(times)))
    high = math.floor(math.log10(max(times))) + 1

    def x(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0])

    def y(us: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(us) - low) / (high - low)

    yield text(LEFT, 20, panel.title, 'font-size="14" font-weight="bold"')
    yield text(LEFT, 37, panel.subtitle, 'fill="#555"')
    for us in (10.0**power for power in range(low, high + 1)):
        yield f'<path d="M{LEFT} {y(us):.0f}H{RIGHT}" stroke="#ddd"/>'
        yield text(LEFT - 8, y(us) + 4, time_label(us), 'text-anchor="end"')
    labelled = math.inf
    for size in reversed(sizes):
        if labelled - x(size) > 44:
            labelled = x(size)
            yield text(labelled, BOTTOM + 17, size_label(size), 'text-anchor="middle"')
    # Backwards, so that ours lies on top.
    for row, (name, line) in reversed(list(enumerate(panel.lines.items()))):
        colour = COLOURS.get(name.split("-")[0], REFERENCE)
        pen = f'fill="none" stroke="{colour}" stroke-width="{2.5 if name == "ours" else 1.5}"'
        pen += ' stroke-dasharray="4 3"' * (colour == REFERENCE)
        points = " ".join(f"{x(size):.1f},{y(us):.1f}" for size, us in line)
        yield f'<polyline points="{points}" {pen}/>'
        yield from (f'<circle cx="{x(size):.1f}" cy="{y(us):.1f}" r="2.5" fill="{colour}"/>' for size, us in line)
        yield f'<path d="M{LEFT + 8} {TOP + 14 + 15 * row}h20" {pen}/>'
        yield text(LEFT + 34, TOP + 18 + 15 * row, "dist" if name == "ours" else name)


def svg(panels: list[Panel]) -> str:
    width, height = WIDTH * min(len(panels), COLUMNS), HEIGHT * math.ceil(len(panels) / COLUMNS)
    size = f'width="{width}" height="{height}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11" fill="#222">',
        "<title>Time for one call against buffer size; lower is faster</title>",
        f'<rect {size} fill="white"/>',
    ]
    for index, panel in enumerate(panels):
        row, column = divmod(index, COLUMNS)
        parts += [f'<g transform="translate({column * WIDTH} {row * HEIGHT})">', *draw(panel), "</g>"]
    return "\n".join([*parts, "</svg>", ""])
