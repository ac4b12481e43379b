"""Draws each row's speed-up over its peer as an SVG, from the JSON that run.py writes."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from results import Result, Results

LABELS, PANEL, GAP, ROW, TOP = 310, 270, 60, 24, 62  # In pixels.
INK, FAINT, LIVE, RECORDED = "#1f2328", "#d0d7de", "#2f6fb3", "#a3c2e3"


def text(x: float, y: float, words: str, extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {extra}>{escape(words)}</text>'


def upright(x: float, top: float, bottom: float, colour: str, width: int = 1) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}" stroke-width="{width}"/>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="14" fill="{colour}"/>'


def panel(title: str, left: int, rows: list[Result | None], most: int) -> Iterator[str]:
    unit, bottom = PANEL / most, TOP + ROW * len(rows)
    yield text(left, TOP - 10, title, 'font-weight="bold"')
    for tick in range(most + 1):
        if tick == 1 or tick % math.ceil(most / 8) == 0:
            yield upright(left + tick * unit, TOP, bottom, INK if tick == 1 else FAINT)
            yield text(left + tick * unit, bottom + 16, f"{tick}×", 'text-anchor="middle"')
    for index, row in enumerate(rows):
        if row is None or row.speed_up is None:
            continue
        y = TOP + ROW * index + 5
        yield box(left, y, row.speed_up * unit, RECORDED if row.recorded else LIVE)
        if row.must:
            yield upright(left + row.must * unit, y - 3, y + 17, "#d1570a", 3)
        end = max(row.speed_up, row.must or 0, 1) * unit
        yield text(left + end + 6, y + 11, f"{row.speed_up:.2f}")


def chart(results: Results) -> str:
    compared = {row.name: row for row in results.rows if row.speed_up}
    if not compared:
        raise SystemExit("No row has both a time and a peer.")
    peers: dict[str, str] = {}
    for name, row in compared.items():
        forward = peers.setdefault(name.removesuffix("-backward"), row.peer)
        if not row.peer.startswith(forward):
            peers[name.removesuffix("-backward")] = f"{forward}, then {row.peer}"
    most = math.ceil(max(max(row.speed_up or 1, row.must or 1) for row in compared.values()))
    legend = TOP + ROW * len(peers) + 34
    width, height = LABELS + 2 * (PANEL + GAP), legend + 28

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(12, 24, f"Speed-up over each peer: {results.machine}", 'font-size="15"'),
    ]
    for index, (name, peer) in enumerate(peers.items()):
        parts.append(
            text(LABELS - 10, TOP + ROW * index + 16, f"{name} vs {peer}", 'text-anchor="end"')
        )
    for title, left, suffix in (
        ("Forward", LABELS, ""),
        ("Backward", LABELS + PANEL + GAP, "-backward"),
    ):
        parts += panel(title, left, [compared.get(name + suffix) for name in peers], most)
    parts += [
        box(LABELS, legend, 14, LIVE),
        text(LABELS + 20, legend + 11, "peer timed in this run"),
        box(LABELS + 180, legend, 14, RECORDED),
        text(LABELS + 200, legend + 11, "peer's recorded time"),
        upright(LABELS + 365, legend - 3, legend + 17, "#d1570a", 3),
        text(LABELS + 375, legend + 11, "target"),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="from run.py --json")
    parser.add_argument("svg", type=Path, help="the file to write")
    args = parser.parse_args()
    args.svg.write_text(chart(Results.load(args.json)), "utf-8")
