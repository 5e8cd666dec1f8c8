#!/usr/bin/env python3
"""Keeps measured figures in a JSON Lines file, and draws them as an SVG file of the same name."""

import argparse
import json
import math
import re
import statistics
import sys
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

import plot

HEADER = {"format": "dist-figures", "version": 1}
FAR_US = 0.15
"""Cores whose bare exchange takes longer than this share no cache."""
BUFFERS = ("plain", "shared")


@dataclass(frozen=True)
class Cell:
    """One operation at one size, as each side ran it in one turn."""

    op: str
    transport: str
    ranks: int
    bytes: int
    us: dict[str, float]
    core_to_core: float
    ratio: float
    """The best peer's time over ours."""
    touch: bool = False
    buffers: str = "plain"

    def __post_init__(self) -> None:
        sane = (
            re.fullmatch("[a-z_]+", self.op)
            and self.transport in ("shm", "tcp")
            and isinstance(self.touch, bool)
            and self.buffers in BUFFERS
            and all(isinstance(count, int) and count >= 0 for count in (self.ranks, self.bytes))
            and all(0 < figure < math.inf for figure in (*dict(self.us).values(), self.core_to_core, self.ratio))
        )
        if not sane:
            raise ValueError(f"this is no measurement: {self}")

    def is_far(self) -> bool:
        return self.core_to_core > FAR_US

    def title(self) -> str:
        carrier = "shared memory" if self.transport == "shm" else "TCP"
        variant = ", alloc" * (self.buffers == "shared") + ", touched" * self.touch + ", far cores" * self.is_far()
        return f"{self.op}, {self.ranks} ranks, {carrier}{variant}"


def load(path: Path) -> list[Cell]:
    try:
        lines = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        if lines[:1] != [HEADER]:
            raise ValueError(f"its first line is not {json.dumps(HEADER)}")
        return [Cell(**line) for line in lines[1:]]
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"cannot read figures from {path}: {error}")


def save(path: Path, cells: list[Cell]) -> None:
    """Writes the figures and their plot. Of two cells for the same work, the later one counts."""
    latest = {(cell.title(), cell.bytes): cell for cell in cells}
    cells = [latest[key] for key in sorted(latest)]
    lines = [HEADER, *({**asdict(cell), "ratio": round(cell.ratio, 3)} for cell in cells)]
    path.parent.mkdir(parents=True, exist_ok=True)
    # Through a second file, so that Ctrl-C cannot cost the figures of earlier runs.
    draft = path.with_name(path.name + ".new")
    draft.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    draft.replace(path)
    path.with_suffix(".svg").write_text(draw(load(path)), encoding="utf-8")


def by_work(cells: list[Cell]) -> list[tuple[str, list[Cell]]]:
    return [(title, list(group)) for title, group in groupby(cells, Cell.title)]


def mean_ratio(cells: list[Cell]) -> float:
    return statistics.geometric_mean(cell.ratio for cell in cells)


def draw(cells: list[Cell]) -> str:
    """A panel for each kind of work that was measured at several sizes, on plain buffers without `--touch`."""
    panels = []
    usual = [cell for cell in cells if cell.buffers == "plain" and not cell.touch]
    for title, group in by_work(usual):
        names = dict.fromkeys(name for cell in group for name in cell.us)
        sized = [cell for cell in group if cell.bytes > 0]
        lines = {name: [(cell.bytes, cell.us[name]) for cell in sized if name in cell.us] for name in names}
        if len(sized) > 1:
            panels.append(plot.Panel(title, f"{mean_ratio(group):.2f} times as fast as the best peer (mean)", lines))
    return plot.svg(panels)


def table(cells: list[Cell]) -> str:
    """The ratios in Markdown, a row for each kind of work and a column for each size."""
    sizes = sorted({cell.bytes for cell in cells if cell.bytes > 0})
    rows = [["work", *map(plot.size_label, sizes), "mean"], ["---", *["--:"] * (len(sizes) + 1)]]
    for title, group in by_work(cells):
        ratios = {cell.bytes: f"{cell.ratio:.2f}" for cell in group}
        rows.append([title, *(ratios.get(size, "") for size in sizes), f"**{mean_ratio(group):.2f}**"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws saved figures again, and prints their ratios as a table.")
    parser.add_argument("file", type=Path, help="what `cargo xtask bench --peers --save` wrote")
    path = parser.parse_args().file
    cells = load(path)
    path.with_suffix(".svg").write_text(draw(cells), encoding="utf-8")
    print(table(cells))


if __name__ == "__main__":
    main()
