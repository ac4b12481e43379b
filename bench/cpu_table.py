"""Times rows on the CPU, in processor time over all threads, which neighbours disturb little."""

from __future__ import annotations

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def _time_peer(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return (time.process_time() - start) * 1e3


def _time_ours(program: Path, row: str) -> float:
    return float(subprocess.check_output([program, "--cpu", row], text=True).split()[1])


def compare(program: Path, peers: Mapping[str, Callable[[], object]], must: float) -> bool:
    """Prints a Markdown table of each row beside its peer, and says if all reached `must`."""
    print("| Row | attnd ms | Peer ms | Speed-up | Target |")
    print("| --- | --- | --- | --- | --- |")
    reached = True
    for row, call in peers.items():
        ours = _time_ours(program, row)
        theirs = statistics.median(_time_peer(call) for _ in range(5))
        print(f"| {row} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} | {must} |", flush=True)
        reached &= theirs / ours >= must
    return reached
