"""Times attnd's kernels beside their peers on one GPU, and prints a Markdown table.

It fails if a row misses its target, or if either side of one could not be timed.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from results import HEADER, Result, Results
from rows import RECORDED_CARD, Row, all_rows
from timers import REST_SECONDS, Ours, Peer, TimingError


def measure(row: Row, ours: Ours, peer: Peer | None, rounds: int, machine: str) -> Result:
    recorded = None if peer else row.goal.recorded_ms
    result = Result(
        name=row.name,
        work=row.work,
        backward=row.backward,
        flops=row.cost.flops,
        moved_bytes=row.cost.moved_bytes,
        peer=row.peer,
        card="H200" if "H200" in machine else "H100",
        recorded=RECORDED_CARD if recorded else "",
        must=row.goal.must,
        peer_ms=recorded,
    )
    own, other = (ours, row.name), (ours, row.own_peer) if row.own_peer else (peer, row.name)
    times: dict[tuple[Ours | Peer, str], list[float]] = {
        (timer, name): [] for timer, name in (own, other) if timer
    }
    for _ in range(rounds):
        for side in list(times):
            time.sleep(REST_SECONDS)
            try:
                times[side].append(side[0].time(side[1]))
            except TimingError as error:
                result.errors.append(f"{'attnd' if side == own else row.peer}: {error}")
                del times[side]
    for side, found in times.items():
        if side == own:
            result.ms = statistics.median(found)
        else:
            result.peer_ms = statistics.median(found)
    return result


def start_peers(rows: list[Row], seconds: float, stack: ExitStack) -> dict[str, Peer]:
    """Compiles them all at once, and returns the peer of each row that has one to run."""
    groups = defaultdict(list)
    for row in rows:
        if row.make_peer:
            groups[row.peer, row.backward].append(row)
    started = [(stack.enter_context(closing(Peer(group))), group) for group in groups.values()]
    deadline = time.monotonic() + seconds
    for peer, _ in started:
        peer.await_compiled(deadline)
    return {row.name: peer for peer, group in started for row in group}


def gpu_name() -> str:
    """From nvidia-smi, since this process must not open the GPU before it forks."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).splitlines()[0]
    except (OSError, IndexError, subprocess.CalledProcessError):
        sys.exit("The benchmarks need a GPU, and nvidia-smi finds none.")


def parse() -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/release/bin/attnd_bench"))
    otherwise = "; without it, its recorded times"
    add("--light-forcing", type=Path, metavar="FILE", help="its wan/modules/kernel.py" + otherwise)
    add(
        "--fast-attn-kernels",
        type=Path,
        metavar="FILE",
        help="its attns/linear_bind.py, with liblinear_attn.so beside it" + otherwise,
    )
    add("--rounds", type=int, default=1, help="timings of each side of a row")
    add("--compile-seconds", type=float, default=120, help="how long the peers may take to start")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each row")
    add("names", nargs="*", metavar="ROW", help="default: all")
    args = parser.parse_args()

    known = {row.name: row for row in all_rows(args.light_forcing, args.fast_attn_kernels)}
    if unknown := set(args.names) - set(known):
        parser.error(f"there is no row {min(unknown)}; choose from {', '.join(known)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for path in args.program, args.light_forcing, args.fast_attn_kernels:
        if path and not path.is_file():
            parser.error(f"there is no file {path}")
    return args, [known[name] for name in args.names or known]


def main() -> int:
    args, rows = parse()
    results = Results(f"{gpu_name()}, PyTorch {torch.__version__}", [])
    with ExitStack() as stack:
        peers = start_peers(rows, args.compile_seconds, stack)
        ours = stack.enter_context(closing(Ours(args.program)))
        print(results.machine, "", HEADER, sep="\n")
        for row in rows:
            results.rows.append(
                measure(row, ours, peers.get(row.name), args.rounds, results.machine)
            )
            print(results.rows[-1].line(), flush=True)
            if args.json:
                results.save(args.json)
    for result in results.rows:
        for error in result.errors:
            print(f"{result.name}: {error}", file=sys.stderr)
    return 0 if all(result.passed for result in results.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
