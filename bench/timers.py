"""Times rows in other processes, so that one which fails or hangs loses no other's time."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import select
import subprocess
import time
from multiprocessing.connection import Connection
from pathlib import Path

import peers
import torch
from rows import Row

ROW_SECONDS = 20  # Far more than any row needs once it is compiled.
# Each timing starts from an idle GPU, so that neither side inherits the other's heat.
REST_SECONDS = 0.25


class TimingError(Exception):
    """A row has no time, and this is why."""


class Ours:
    """attnd_bench, kept running between rows, since opening a GPU is slow."""

    def __init__(self, program: Path) -> None:
        self._program = program
        self._process: subprocess.Popen[str] | None = None

    def time(self, name: str) -> float:
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                [self._program, "-"], stdin=pipe, stdout=pipe, text=True
            )
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(name, file=self._process.stdin, flush=True)
        answered = select.select([self._process.stdout], [], [], ROW_SECONDS)[0]
        if answered and (line := self._process.stdout.readline()):
            return float(line.split()[1])
        self.close()
        raise TimingError("attnd_bench failed" if answered else "attnd_bench did not answer")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _serve(rows: list[Row], parent: Connection) -> None:
    """Compiles each row's peer, and then answers each name with a time or an error's text."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    calls: dict[str, list[peers.Call] | str] = {}
    for row in rows:
        assert row.make_peer
        try:
            made = row.make_peer()
            calls[row.name] = candidates = made if isinstance(made, list) else [made]
            candidates[0]()
            torch.cuda.synchronize()
        except Exception as error:
            calls[row.name] = _describe(error)
    parent.send(None)
    while True:
        if isinstance(found := calls[name := parent.recv()], str):
            parent.send(found)
            continue
        try:
            times = [peers.median_ms(call) for call in found]
            calls[name] = [found[times.index(min(times))]]
            parent.send(min(times))
        except Exception as error:
            parent.send(_describe(error))


class Peer:
    """One library in one direction. It starts compiling at once, beside the others."""

    def __init__(self, rows: list[Row]) -> None:
        # A fork saves importing PyTorch again, and is safe while this process has not used CUDA.
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(rows, theirs))
        self._process.start()
        theirs.close()
        self._failure = ""

    def await_compiled(self, deadline: float) -> None:
        with contextlib.suppress(TimingError):
            self._receive(deadline - time.monotonic())

    def time(self, name: str) -> float:
        if self._failure:
            raise TimingError(self._failure)
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send(name)
        answer = self._receive(ROW_SECONDS)
        if not isinstance(answer, float):
            raise TimingError(answer)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive(self, seconds: float) -> object:
        try:
            if self._pipe.poll(max(seconds, 0)):
                return self._pipe.recv()
            self._failure = "its process took too long"
        except (EOFError, OSError):
            self._failure = "its process ended"
        self.close()
        raise TimingError(self._failure)
