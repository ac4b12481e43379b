"""Times whole models, with random weights, on their own cache and on attnd's. It needs a GPU.

It prints a Markdown table, and fails if a row misses its target.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import steps
import torch
from text_model import Llama
from video_model import Wan

import attnd

SIDES = ["embedded", "server"]


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    """Fewer are better for "s", and else more."""
    targets: dict[str, float]
    """The least speed, as a multiple of the local one, for each side that runs the row."""


@dataclass(frozen=True)
class Group:
    """Rows that one run measures together. It takes no client for the local side."""

    rows: list[Row]
    run: Callable[[attnd.Client | None], list[float]]
    repeats: int


def video_groups() -> Iterator[Group]:
    wan = Wan()
    dense = Row("Wan-1.3B, dense", "s", {"embedded": 1.05, "server": 0.8})
    yield Group([dense], lambda client: [wan.seconds(client, sparse=False)], repeats=5)
    sparse = Row("Wan-1.3B, hierarchical", "s", {"embedded": 1.35, "server": 1})
    yield Group([sparse], lambda client: [wan.seconds(client, sparse=True)], repeats=5)


def text_groups() -> Iterator[Group]:
    llama = Llama()
    rate = Row("Llama-8B, 1 x 4,096", "tokens/s", {"embedded": 0.97, "server": 0.5})
    yield Group([rate], lambda client: [llama.generate(client, 1, 4096).rate], repeats=9)
    first = Row("the same, first token", "s", {"embedded": 1, "server": 0.9})
    rows = [dataclasses.replace(rate, work="Llama-8B, 16 x 2,048"), first]
    yield Group(rows, lambda client: list(llama.generate(client, 16, 2048)), repeats=5)
    long = Row("Llama-8B, 8 x 32,768", "tokens/s", {"embedded": 1.3})
    yield Group([long], lambda client: [llama.generate(client, 8, 32768).rate], repeats=3)


def measure(group: Group, clients: dict[str, attnd.Client]) -> dict[str, list[float]]:
    """Each side's best for each row, in turns: a shared host's speed can halve for seconds."""
    sides = {"local": None} | {x: clients[x] for x in clients if x in group.rows[0].targets}
    runs: dict[str, list[list[float]]] = {side: [] for side in sides}
    for _ in range(group.repeats):
        for side, client in sides.items():
            runs[side].append(group.run(client))
    bests = [min if row.unit == "s" else max for row in group.rows]
    return {
        side: [best(run[index] for run in runs[side]) for index, best in enumerate(bests)]
        for side in sides
    }


def report(row: Row, figures: dict[str, float]) -> bool:
    """Prints the row, and says whether it meets its targets."""
    cells, holds = [f"{row.work}, {row.unit}", f"{figures['local']:.4g}"], True
    for side in SIDES:
        if side not in figures:
            cells += ["", ""]
            continue
        ratio = (figures[side] / figures["local"]) ** (-1 if row.unit == "s" else 1)
        misses = ratio < row.targets[side]
        cells += [
            f"{figures[side]:.4g}",
            f"{ratio:.2f}" + f" (target {row.targets[side]})" * misses,
        ]
        holds &= not misses
    print(f"| {' | '.join(cells)} |", flush=True)
    return holds


def main() -> None:
    models = {"video": video_groups, "text": text_groups}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=Path("build/release/bin"), help="attnd's folder"
    )
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    options = parser.parse_args()
    torch.set_grad_enabled(False)

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Work | Local | Embedded | Speed | Server | Speed |\n" + "| --- " * 6 + "|")
    holds = True
    with contextlib.ExitStack() as stack:
        clients = {}
        if "embedded" in options.sides:
            clients["embedded"] = stack.enter_context(attnd.embed(device="cuda"))
        if "server" in options.sides:
            flags = ["--pool-bytes", "7GiB", "--device-buffer-bytes", "4GiB"]
            _, address = stack.enter_context(steps.launch(options.bin, *flags))
            clients["server"] = stack.enter_context(attnd.connect(address))
        for model in options.models:
            for group in models[model]():
                bests = measure(group, clients)
                for index, row in enumerate(group.rows):
                    holds &= report(row, {side: x[index] for side, x in bests.items()})
                gc.collect()
                torch.cuda.empty_cache()
    sys.exit(not holds)


if __name__ == "__main__":
    main()
