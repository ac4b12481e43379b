"""Measures what the tiers below the pool cost on a GPU, and prints a Markdown table.

It fails if a row misses its target. It needs 20 GiB of host memory, and 15 GiB of `--folder`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import steps
import torch
from steps import DECODE, VIDEO, Load

import attnd

LAYERS, VIDEO_LAYERS = 32, 30
TOKEN_BYTES = 2 * 2 * DECODE.kv_heads * DECODE.dim  # In one layer.
MIB = 1 << 20


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def walk(session: attnd.Session, qkv: steps.Qkv, layers: int = LAYERS) -> list[torch.Tensor]:
    return [session.step(layer, *qkv, replace=True).out for layer in range(layers)]


def drop_from_page_cache(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_all(files: Sequence[Path]) -> None:
    block = bytearray(4 * MIB)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.binaries: Path = options.bin
        self.device: str = options.device
        self.divisor: int = options.divide
        self.passed, self._metrics = True, ""

    def row(self, work: str, ours: str, peer: str, verdict: str = "", holds: bool = True) -> None:
        print(f"| {work} | {ours} | {peer} | {verdict}{'' if holds else ' (missed)'} |", flush=True)
        self.passed &= holds

    @contextlib.contextmanager
    def server(self, pool: int, host: int, *more: str) -> Iterator[attnd.Client]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._metrics = f"127.0.0.1:{free.getsockname()[1]}"
        flags = (f"--device={self.device}", f"--pool-bytes={pool}", f"--host-cache-bytes={host}")
        launched = steps.launch(self.binaries, *flags, *more, metrics=self._metrics)
        with launched as (_, address), attnd.connect(address) as client:
            yield client
            if not any("state-dir" in flag for flag in more):  # Or it would log each as lost.
                ids = [x.id for x in client.list_sessions()]
                command = [f"{self.binaries}/attnctl", "sessions", "delete", f"--address={address}"]
                subprocess.run([*command, *ids], check=True, stdout=subprocess.DEVNULL)

    def bytes_from_host(self) -> float:
        with urllib.request.urlopen(f"http://{self._metrics}/metrics") as page:
            pattern = r'attnd_tier_read_bytes_total\{tier="host"\} (\S+)'
            return float(re.findall(pattern, page.read().decode())[0])

    def filled(self, client: attnd.Client, load: Load, layers: int = LAYERS) -> attnd.Session:
        session = client.create_session([load.layer] * layers)
        for tokens in (load.cached, load.tokens):
            k = torch.randn(load.shapes(tokens)[1], dtype=torch.bfloat16, device=self.device)
            for layer in range(layers):
                session.store(layer, k, k)
        return session

    def decoding(self, client: attnd.Client, seconds: float) -> subprocess.Popen[bytes]:
        command = [f"{self.binaries}/attnctl", "bench", "decode", "--json", f"--seconds={seconds}"]
        return subprocess.Popen([*command, f"--address={client.address}"], stdout=subprocess.PIPE)

    @staticmethod
    def round_trip(decoding: subprocess.Popen[bytes]) -> dict[str, float]:
        trip: dict[str, float] = json.loads(decoding.communicate()[0])["milliseconds"]["round_trip"]
        return trip

    def large_sessions(self, folder: Path) -> None:
        load = dataclasses.replace(DECODE, cached=46_080 // self.divisor)
        size, qkv = LAYERS * (load.cached + 64) * TOKEN_BYTES, load.random("cpu")
        pool, state = size + size // 32 + 32 * MIB, f"--state-dir={folder}"
        with self.server(pool, 2 * size + 64 * MIB, state) as client:
            first, second = (self.filled(client, load) for _ in range(2))
            for session in (first, second):
                session.sync()
                walk(session, qkv)
            self.come_back_from_host(first, second, qkv)
            alone = self.round_trip(self.decoding(client, 1.5))["p99"]
            decoding, turns = self.decoding(client, 3), 0
            while decoding.poll() is None:
                walk(session := (first, second)[turns % 2], qkv)
                session.sync()
                turns += 1
            busy = self.round_trip(decoding)["p99"]
            work = f"A resident decode client's p99, while those two take {turns} turns and sync"
            extra = busy - alone
            self.row(
                work, f"{busy:.2f} ms", f"{alone:.2f} ms alone", f"+ {extra:.2f} ms", extra <= 1
            )
            second.delete()

        files = sorted(folder.glob("*.chunk"))
        drop_from_page_cache(files)
        peer = seconds_of(lambda: read_all(files)) * size / sum(x.stat().st_size for x in files)
        drop_from_page_cache(files)
        with self.server(pool, 0, state) as client, client.resume_session(first.id) as session:
            ours = seconds_of(lambda: walk(session, qkv))
        ratio, work = peer / ours, "the same from the disk, after a restart"
        self.row(work, f"{ours:.2f} s", f"{peer:.2f} s to read", f"{ratio:.2f}", ratio >= 0.6)

    def come_back_from_host(
        self, first: attnd.Session, second: attnd.Session, qkv: steps.Qkv
    ) -> None:
        is_gpu = self.device != "cpu"
        pinned = torch.zeros(1024 * MIB // self.divisor, dtype=torch.uint8, pin_memory=is_gpu)
        copy = pinned.to(self.device, copy=True)
        byte_seconds = min(seconds_of(lambda: copy.copy_(pinned)) for _ in range(3)) / len(pinned)
        turns = []
        for session, other in ((first, second), (second, first)) * 2:
            for _ in range(4):  # The session falls idle, and is parked.
                walk(other, qkv)
            parked = session.info().host_bytes
            turns.append((seconds_of(lambda: walk(session, qkv)), parked))  # noqa: B023
        ours, parked = sorted(turns[1:])[1]
        peer = parked * byte_seconds
        work = f"A parked session comes back from the host, {parked / 1e9:.1f} GB"
        ratio = peer / ours
        self.row(work, f"{ours:.3f} s", f"{peer:.3f} s, pinned", f"{ratio:.2f}", ratio >= 0.7)

    def video(self) -> None:
        load = dataclasses.replace(
            VIDEO, cached=VIDEO.cached // self.divisor, tokens=VIDEO.tokens // self.divisor
        )
        size = VIDEO_LAYERS * (load.cached + load.tokens + 63) * 2 * 2 * load.kv_heads * load.dim

        def passes(pool: int) -> tuple[float, float, torch.Tensor]:
            torch.manual_seed(0)
            with self.server(pool, size) as client:
                session, qkv = self.filled(client, load, VIDEO_LAYERS), load.random(self.device)
                last = [walk(session, qkv, VIDEO_LAYERS)[-1] for _ in range(3)][-1]
                before = self.bytes_from_host()
                took = [seconds_of(lambda: walk(session, qkv, VIDEO_LAYERS)) for _ in range(6)]
                share = (self.bytes_from_host() - before) / 6 / session.info().pool_bytes
                return statistics.median(took), share, last

        (ours, share, got), (peer, _, want) = passes(size // 2), passes(size + size // 32)
        work = f"A pass of a video whose cache, {size / 1e9:.1f} GB, is twice the pool"
        holds = share <= 0.6 and got.equal(want)
        self.row(work, f"{ours:.3f} s", f"{peer:.3f} s resident", f"fetches {share:.0%}", holds)

    def ten_times(self) -> None:
        load = dataclasses.replace(DECODE, cached=max(1024 // self.divisor, 64))
        size = 20 * LAYERS * (load.cached + 64) * TOKEN_BYTES

        def turns(pool: int) -> tuple[float, list[torch.Tensor]]:
            torch.manual_seed(0)
            with self.server(pool, size + 16 * MIB) as client:
                sessions, qkv = [self.filled(client, load) for _ in range(20)], load.random("cpu")
                outs = [out for session in sessions for out in walk(session, qkv)]
                return seconds_of(lambda: [walk(x, qkv) for x in sessions * 2]) / 40, outs

        (ours, got), (peer, want) = turns(size // 10), turns(size + size // 32)
        same = all(map(torch.equal, got, want))
        work = f"A token in turn for 20 sessions of {size / 20e6:.0f} MB, ten times the pool"
        verdict = "the same bits" if same else "other bits"
        self.row(work, f"{ours * 1e3:.1f} ms", f"{peer * 1e3:.1f} ms resident", verdict, same)

    def many_parked(self) -> None:
        load, medians = dataclasses.replace(DECODE, cached=1, heads=1, kv_heads=1), []
        with self.server(20 * MIB, 512 * MIB, "--max-sessions=20000") as client:
            first = self.filled(client, load, 1)
            held: list[attnd.Session] = []
            k = torch.ones(1, 100, 1, load.dim, dtype=torch.bfloat16)
            for count in (1000, 10_000):
                while len(held) < count:
                    held += (forks := client.fork_sessions([first] * 100))
                    attnd.Batch(dict.fromkeys(forks, 1)).store(0, k, k)
                medians.append(self.round_trip(self.decoding(client, 1))["p50"])
        (few, many), work = medians, "A decode step beside 10,000 parked sessions"
        holds = many < 1.2 * few
        self.row(work, f"{many:.3f} ms", f"{few:.3f} ms beside 1,000", f"{few / many:.2f}", holds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=Path("build/release/bin"), help="attnd's folder"
    )
    parser.add_argument("--folder", type=Path, help="where to make the state folder")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--divide", type=int, default=1, help="the sizes, to try it on a CPU")
    options = parser.parse_args()
    bench = Bench(options)
    print("| Work | attnd | Beside | Result |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        bench.large_sessions(Path(folder))
    bench.video()
    bench.ten_times()
    bench.many_parked()
    return int(not bench.passed)


if __name__ == "__main__":
    sys.exit(main())
