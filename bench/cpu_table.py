"""Times rows on the CPU, by the clock. OMP_NUM_THREADS sets the threads of both sides."""

from __future__ import annotations

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

ROUNDS = 3  # The sides take turns, and each keeps its best round: the one that was disturbed least.
REST_SECONDS = 0.3  # For the peer's threads to stop spinning.


def _time_peer(call: Callable[[], object]) -> float:
    """The median of five calls, as attnd_bench takes."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


def _time_ours(program: Path, row: str) -> float:
    time.sleep(REST_SECONDS)
    return float(subprocess.check_output([program, "--cpu", row], text=True).split()[1])


def compare(program: Path, peers: Mapping[str, Callable[[], object]], must: float) -> bool:
    """Prints a Markdown table of each row beside its peer, and says if all reached `must`."""
    print("| Row | attnd ms | Peer ms | Speed-up | Target |")
    print("| --- | --- | --- | --- | --- |")
    reached = True
    for row, call in peers.items():
        rounds = [(_time_ours(program, row), _time_peer(call)) for _ in range(ROUNDS)]
        ours, theirs = (min(side) for side in zip(*rounds, strict=True))
        print(f"| {row} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {must} |", flush=True)
        reached &= theirs / ours >= must
    return reached
