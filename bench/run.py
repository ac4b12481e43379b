"""Times attnd's kernels beside their peers on one GPU, and prints a Markdown table."""

from __future__ import annotations

import argparse
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peers
import torch
from triton.testing import do_bench

# Each timing starts from an idle GPU, so that neither side inherits the other's heat.
REST_SECONDS = 0.5


@dataclass(frozen=True)
class Row:
    name: str
    peer: str
    make_peer: Callable[[], peers.Call] | None  # None if it can't be run here.
    must: float | None
    recorded_ms: float = math.nan  # Stands in for such a peer: its time on an H100 80GB HBM3.
    flops: float = 0
    moved_bytes: float = 0


def rows(light_forcing: Path | None) -> list[Row]:
    def upstream(block: int) -> Callable[[], peers.Call] | None:
        return partial(peers.light_forcing, light_forcing, block) if light_forcing else None

    pair = 4 * peers.DIM  # Operations for a query and a key, or bytes of a key and its value.
    sparse_wan = pair * 12 * 4608 * 3840
    wan = partial(peers.cudnn, 1, 4608, 32256, 12, 12, causal=False)
    causal = partial(peers.cudnn, 2, 8192, 8192, 32, 8, causal=True)
    batch = partial(peers.cudnn, 64, 1, 4096, 32, 8, causal=False)
    long = partial(peers.cudnn, 1, 1, 131072, 32, 8, causal=False)
    one = partial(peers.cudnn, 1, 1, 4096, 32, 8, causal=False)
    return [
        Row("hierarchical-64", "Light Forcing", upstream(64), 1.5, 0.453, flops=sparse_wan),
        Row("hierarchical-128", "Light Forcing", upstream(128), 2, 0.538, flops=sparse_wan),
        Row("dense", "cuDNN", wan, 0.95, flops=pair * 12 * 4608 * 32256),
        Row("dense-step", "cuDNN", wan, 0.95, flops=pair * 12 * 4608 * 32256),
        Row("dense-causal", "cuDNN", causal, 0.95, flops=pair * 64 * 8192 * 8192 / 2),
        Row("decode-batch", "cuDNN", batch, 0.95, moved_bytes=pair * 8 * 64 * 4096),
        Row("decode-long", "cuDNN", long, 0.95, moved_bytes=pair * 8 * 131072),
        Row("decode-one", "cuDNN", one, None, moved_bytes=pair * 8 * 4096),
        Row("neighborhood", "FlexAttention", None, None, 0.126, moved_bytes=pair * 16 * 4 * 4096),
        Row("block-sparse", "FastVideo", None, 1, 3.79, flops=pair * 16 * 49152 * 4096),
    ]


def time_ours(program: Path, row: Row) -> float:
    time.sleep(REST_SECONDS)
    return float(subprocess.check_output([program, row.name], text=True).split()[1])


def time_peer(call: peers.Call) -> float:
    call()
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    return float(do_bench(call, return_mode="median"))


def measure(program: Path, row: Row, rounds: int) -> bool:
    """Prints the row's line, and returns whether it reached its ratio."""
    call = row.make_peer() if row.make_peer else None
    times = [
        (time_ours(program, row), time_peer(call) if call else row.recorded_ms)
        for _ in range(rounds)
    ]
    ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
    rate = f"{row.flops / ours / 1e9:.0f} TFLOP/s"
    if row.moved_bytes:
        rate = f"{row.moved_bytes / ours / 1e9:.2f} TB/s"
    peer = row.peer if call else f"{row.peer}, recorded"
    cells = [row.name, f"{ours:.3f}", rate, peer, f"{theirs:.3f}", f"{theirs / ours:.2f}"]
    print("|", " | ".join(cells), "|", row.must or "none", "|", flush=True)
    return row.must is None or bool(theirs / ours >= row.must)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/attnd_bench"))
    parser.add_argument(
        "--light-forcing",
        type=Path,
        metavar="FILE",
        help="wan/modules/kernel.py of a Light Forcing checkout; without it, its recorded times",
    )
    parser.add_argument("--rounds", type=int, default=3, help="timings of each side of a row")
    parser.add_argument("names", nargs="*", metavar="ROW", help="default: all")
    args = parser.parse_args()
    known = {row.name: row for row in rows(args.light_forcing)}
    if unknown := set(args.names) - set(known):
        parser.error(f"there is no row {min(unknown)}; choose from {', '.join(known)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU, and PyTorch finds none")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Row | attnd ms | Rate | Peer | Peer ms | Speed-up | Target |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    reached = [measure(args.program, known[name], args.rounds) for name in args.names or known]
    return 0 if all(reached) else 1


if __name__ == "__main__":
    sys.exit(main())
