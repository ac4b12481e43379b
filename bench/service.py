"""Times attnd's two clients beside grpcio and PyTorch over loopback, and prints Markdown tables.

It fails if a row misses its target. Each Python client is a process, forked from this one, which
therefore never touches gRPC or CUDA.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any, NamedTuple

import baseline
import steps
from steps import DECODE, PREFILL, VIDEO, Load, Step

import attnd

FORK = multiprocessing.get_context("fork")
IPC_ALLOWANCE_MS = 0.7
FAIRNESS_ALLOWANCE_MS = 4.0
# Python's targets by gRPC alone.
DECODE_SPEED_UP = 2.5
VIDEO_TIMES_CPP = 1.25
CUDA_VIDEO_TIMES_CPP = 1.7
PREFILL_BYTES_PER_SECOND = 3e9

Opener = Callable[[], AbstractContextManager[tuple[Step, str]]]


@dataclass(frozen=True)
class Row:
    work: str
    load: Load
    clients: int = 1
    path: attnd.Path = "cuda_ipc"  # The fastest allowed.
    tensors: str = "ordinary"  # Or mapped, in "host" or "gpu" memory.
    musts: tuple[float, float] | None = None  # The speed-ups of the C++ and the Python client.


REMOTE_DECODE = Row("the same, by gRPC alone", DECODE, path="striped")
REMOTE_VIDEO = Row("A video step, by gRPC alone", VIDEO, path="striped", musts=(8, 2))
ROWS = [
    Row("A decode step", DECODE, musts=(4, 2)),
    REMOTE_DECODE,
    Row("Decode steps from 12 clients", DECODE, clients=12, musts=(8, 2)),
    Row("the same, by gRPC alone", DECODE, clients=12, path="striped"),
    REMOTE_VIDEO,
    Row("the same, in one message", VIDEO, path="inline"),
    Row("the same, from ordinary memory", VIDEO),
    Row("the same, in mapped host memory", VIDEO, tensors="host", musts=(30, 30)),
    Row("the same, in mapped GPU memory", VIDEO, tensors="gpu"),
]


@dataclass(frozen=True)
class Timing:
    path: attnd.Path
    p50: float  # In milliseconds, as are the next two.
    p99: float = 0
    kernel: float = 0
    rate: float = 0  # Steps a second.

    def cost(self, row: Row) -> float:
        return self.p50 if row.clients == 1 else 1 / self.rate

    def show(self, row: Row) -> str:
        return f"{self.p50:.3g} ms" if row.clients == 1 else f"{self.rate:,.0f} steps/s"


class Sides(NamedTuple):
    peer: Timing
    cpp: Timing
    python: Timing


class Bench:
    def __init__(self, binaries: Path, seconds: float, address: str, peer_address: str) -> None:
        self._attnctl = binaries / "attnctl"
        self._seconds = seconds
        self._address = address
        self._peer_address = peer_address

    def start_cpp(self, row: Row, seconds: float) -> subprocess.Popen[bytes]:
        options = {"address": self._address, "concurrency": row.clients, "path": row.path}
        options |= {"tensors": row.tensors, "seconds": seconds, "warmup": steps.WARMUP_SECONDS}
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = [str(self._attnctl), "bench", row.load.name, "--json", *flags]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    def cpp(self, row: Row) -> Timing:
        return finish_cpp(self.start_cpp(row, self._seconds))

    def python(self, row: Row, device: str = "cpu", *, native: bool = True) -> Timing:
        """`device` is that of ordinary tensors."""

        @contextlib.contextmanager
        def opened() -> Iterator[tuple[Step, str]]:
            os.environ["ATTND_NATIVE"] = "on" if native else "off"
            with (
                attnd.connect(self._address, path=row.path) as client,
                steps.filled_session(client, row.load, device) as session,
            ):
                q, k, v = row.load.random("cuda" if row.tensors == "gpu" else device)
                out = None
                if row.tensors != "ordinary":
                    q, k, v, out = (client.empty_like(x).copy_(x) for x in (q, k, v, q))
                step = steps.attnd_step(session, (q, k, v), out)
                yield step, step().path

        return self._in_processes(row.clients, opened)

    def peer(self, row: Row) -> Timing:
        return self._in_processes(
            row.clients, lambda: baseline.baseline_step(self._peer_address, row.load)
        )

    def _in_processes(self, clients: int, opened: Opener) -> Timing:
        ready = FORK.Barrier(clients)
        with contextlib.ExitStack() as stack:
            children = [
                stack.enter_context(fork(time_steps, opened, ready, self._seconds))
                for _ in range(clients)
            ]
            paths, times = zip(*(child.recv() for child in children), strict=True)
        return Timing(
            path=min(paths, key=attnd.PATHS.index),
            p50=1e3 * statistics.median(x for some in times for x in some),
            rate=sum(len(some) / sum(some) for some in times),
        )


def finish_cpp(attnctl: subprocess.Popen[bytes]) -> Timing:
    output = attnctl.communicate()[0]
    if attnctl.returncode != 0:
        raise SystemExit("attnctl bench failed.")
    report = json.loads(output)
    trip, kernel = (report["milliseconds"][name] for name in ("round_trip", "kernel"))
    return Timing(
        report["path"], trip["p50"], trip["p99"], kernel["p50"], report["steps_per_second"]
    )


def time_steps(parent: Connection, opened: Opener, ready: Barrier, seconds: float) -> None:
    with opened() as (step, path):
        step()
        ready.wait(timeout=120)
        times = steps.round_trips(step, seconds)
    parent.send((path, times))


@contextlib.contextmanager
def fork(main: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Runs main(parent, *arguments) in a child, and yields what it sends to `parent`."""
    ours, theirs = FORK.Pipe(duplex=False)
    child = FORK.Process(target=main, args=(theirs, *arguments))
    child.start()
    theirs.close()
    try:
        yield ours
    finally:
        child.kill()
        child.join()


def median(row: Row, timings: Sequence[Timing]) -> Timing:
    return sorted(timings, key=lambda x: x.cost(row))[len(timings) // 2]


def report_speed(bench: Bench, rounds: int) -> tuple[bool, dict[Row, Sides]]:
    print("| Work | Path | Peer | C++ | Speed-up | Python | Speed-up | Targets |")
    print("| --- " * 8 + "|")
    peers: dict[tuple[Load, int], Timing] = {}
    measured, passed = {}, True
    for row in ROWS:
        sides = [bench.cpp, bench.python] + [bench.peer] * ((row.load, row.clients) not in peers)
        by_side = zip(*([side(row) for side in sides] for _ in range(rounds)), strict=True)
        cpp, python, *new = (median(row, x) for x in by_side)
        if new:
            peers[row.load, row.clients] = new[0]
        peer = peers[row.load, row.clients]
        measured[row] = Sides(peer, cpp, python)
        speed_ups = [peer.cost(row) / ours.cost(row) for ours in (cpp, python)]

        target = ""
        if row.musts:
            target = "{:g}, {:g}".format(*row.musts)
            passed &= all(x >= must for x, must in zip(speed_ups, row.musts, strict=True))
        elif row.tensors == "gpu":
            target = f"kernel ({cpp.kernel:.3g} ms) + {IPC_ALLOWANCE_MS} ms"
            passed &= max(cpp.p50, python.p50) <= cpp.kernel + IPC_ALLOWANCE_MS
            passed &= cpp.path == python.path == "cuda_ipc"
        paths = ", ".join(dict.fromkeys(f"`{x.path}`" for x in (cpp, python)))
        cells = [row.work, paths, peer.show(row)]
        for ours, speed_up in zip((cpp, python), speed_ups, strict=True):
            cells += [ours.show(row), f"{speed_up:.1f}"]
        print(f"| {' | '.join(cells)} | {target} |", flush=True)
    return passed, measured


def report_remote_python(bench: Bench, rounds: int, measured: dict[Row, Sides]) -> bool:
    print("\n| From Python, by gRPC alone | ms | Target | Its ms | With grpcio alone, ms |")
    print("| --- " * 5 + "|")
    decode, video = measured[REMOTE_DECODE], measured[REMOTE_VIDEO]
    prefill = Row("", dataclasses.replace(PREFILL, tokens=32768), path="striped")

    def report(work: str, row: Row, device: str, target: str, most_ms: float) -> bool:
        if device == "cpu":
            ours = measured[row].python
        else:
            ours = median(row, [bench.python(row, device) for _ in range(rounds)])
        alone = bench.python(row, device, native=False)
        cells = [work, f"{ours.p50:.3g}", target, f"{most_ms:.3g}", f"{alone.p50:.3g}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        return ours.p50 <= most_ms

    target, most_ms = f"{DECODE_SPEED_UP} × the peer's speed", decode.peer.p50 / DECODE_SPEED_UP
    passed = report("A decode step", REMOTE_DECODE, "cpu", target, most_ms)
    for work, device, factor in (
        ("A video step", "cpu", VIDEO_TIMES_CPP),
        ("the same, from CUDA tensors", "cuda", CUDA_VIDEO_TIMES_CPP),
    ):
        passed &= report(
            work, REMOTE_VIDEO, device, f"{factor} × C++'s time", factor * video.cpp.p50
        )
    work = f"A prefill step of {prefill.load.bytes / 1e6:.0f} MB, from CUDA tensors"
    most_ms = 1e3 * prefill.load.bytes / PREFILL_BYTES_PER_SECOND
    return (
        report(work, prefill, "cuda", f"{PREFILL_BYTES_PER_SECOND / 1e9:g} GB/s", most_ms)
        and passed
    )


def report_fairness(bench: Bench, seconds: float) -> bool:
    print("\n| A decode client beside | Their steps/s | Its p50 ms | Its p99 ms |")
    print("| --- " * 4 + "|")
    decode = ROWS[0]
    alone = bench.cpp(decode)
    print(f"| nothing | | {alone.p50:.2f} | {alone.p99:.2f} |")
    passed = True
    lead = 2.0  # For the video clients to fill their sessions.
    for video in (
        Row("4 video clients in mapped host memory", VIDEO, clients=4, tensors="host"),
        Row("4 video clients in mapped GPU memory", VIDEO, clients=4, tensors="gpu"),
        Row("4 video clients by gRPC alone", VIDEO, clients=4, path="striped"),
    ):
        running = bench.start_cpp(video, seconds + lead + 0.5)
        time.sleep(lead)
        beside = bench.cpp(decode)
        rate = finish_cpp(running).rate
        print(f"| {video.work} | {rate:.0f} | {beside.p50:.2f} | {beside.p99:.2f} |", flush=True)
        passed &= beside.p99 <= alone.p99 + FAIRNESS_ALLOWANCE_MS
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=Path("build/release/bin"), help="attnd's folder"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="of each timing")
    parser.add_argument("--rounds", type=int, default=3, help="of which each side keeps its median")
    options = parser.parse_args()
    steps.use_library_beside(options.bin)
    with steps.launch(options.bin) as (_, address), fork(baseline.serve) as peer:
        bench = Bench(options.bin, options.seconds, address, peer.recv())
        passed, measured = report_speed(bench, options.rounds)
        passed &= report_remote_python(bench, options.rounds, measured)
        passed &= report_fairness(bench, options.seconds)
    if not passed:
        print("A row missed its target.", file=sys.stderr)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
