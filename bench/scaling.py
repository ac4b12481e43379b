"""Measures what ten times the tokens or sessions costs, and prints Markdown tables.

It fails if any cost grows faster than they do, or if forks take memory that they should share.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import steps
from steps import DECODE, median_ms

import attnd

FORKS = 100
FORK_ALLOWANCE = 0.05
SECONDS = 1
MIB = 1 << 20

Costs = dict[str, float]


def pool_mib(client: attnd.Client) -> float:
    info = client.info()
    return (info.pool_bytes - info.pool_free_bytes) / MIB


def heap_mib(pid: int) -> float:
    """On a CPU, this counts the pool too."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) / 1024


def by_tokens(client: attnd.Client, tokens: int) -> Costs:
    session = steps.filled_session(client, dataclasses.replace(DECODE, cached=tokens))
    step_ms = median_ms(steps.attnd_step(session, DECODE.random("cpu")), SECONDS)
    alone = pool_mib(client)
    start = time.perf_counter()
    client.fork_sessions([session] * FORKS)
    fork_ms = 1e3 * (time.perf_counter() - start) / FORKS
    if (forked := pool_mib(client)) > alone * (1 + FORK_ALLOWANCE):
        raise SystemExit(f"{FORKS} forks took the pool from {alone} to {forked} MiB.")
    return {"Step, ms": step_ms, "Each fork, ms": fork_ms, "Pool, MiB": alone, "with forks": forked}


def by_sessions(client: attnd.Client, count: int) -> Costs:
    """Each session has one page, which becomes its own at its first step."""
    first = steps.filled_session(client, dataclasses.replace(DECODE, cached=50))
    sessions = [x for _ in range(count // FORKS) for x in client.fork_sessions([first] * FORKS)]
    first.delete()
    everyone = attnd.Batch(dict.fromkeys(sessions, 1))
    q, k, v = dataclasses.replace(DECODE, tokens=count).random("cpu")
    *mapped, out = (client.empty_like(x).copy_(x) for x in (q, k, v, q))
    return {
        "Step of all, ms": median_ms(
            lambda: everyone.step(0, *mapped, replace=True, into=out), SECONDS
        ),
        "Step of one, ms": median_ms(steps.attnd_step(sessions[0], DECODE.random("cpu")), SECONDS),
        "Pool, MiB": pool_mib(client),
    }


def report(title: str, sizes: list[int], measure: Callable[[int], Costs]) -> bool:
    rows = [measure(size) for size in sizes]
    print(f"\n| {title} | {' | '.join(rows[0])} |\n" + "| --- " * (len(rows[0]) + 1) + "|")
    for size, row in zip(sizes, rows, strict=True):
        cells = (f"{float(f'{cost:.3g}'):,g}" for cost in row.values())
        print(f"| {size:,} | {' | '.join(cells)} |", flush=True)
    return all(
        larger[name] <= 10 * smaller[name]
        for smaller, larger in itertools.pairwise(rows)
        for name in smaller
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=Path("build/release/bin"), help="attnd's folder"
    )
    binaries = parser.parse_args().bin

    def in_new_server(sweep: Callable[[attnd.Client, int], Costs], size: int) -> Costs:
        server = steps.launch(binaries, "--max-sessions", "20000")
        with server as (pid, address), attnd.connect(address) as client:
            return sweep(client, size) | {"Server's host memory, MiB": heap_mib(pid)}

    passed = report("Tokens", [3200, 32_000, 320_000], lambda n: in_new_server(by_tokens, n))
    passed &= report("Sessions", [100, 1000, 10_000], lambda n: in_new_server(by_sessions, n))
    if not passed:
        print("A cost grew more than tenfold.", file=sys.stderr)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
