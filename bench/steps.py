"""The steps that the service benchmarks take, as `attnctl bench` does, and how they are timed."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

import attnd

Step = Callable[[], object]
Qkv = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

WARMUP_SECONDS = 0.2


@dataclass(frozen=True)
class Load:
    name: str
    cached: int
    tokens: int
    heads: int
    kv_heads: int
    causal: bool
    dim: int = 128

    @property
    def bytes(self) -> int:
        """Those of a step's q, k, v and result, in bf16."""
        return 2 * self.tokens * 2 * (self.heads + self.kv_heads) * self.dim

    @property
    def layer(self) -> attnd.Layer:
        return attnd.Layer(
            attnd.Dense(causal=self.causal),
            dtype=torch.bfloat16,
            query_heads=self.heads,
            kv_heads=self.kv_heads,
            key_dim=self.dim,
        )

    def shapes(self, tokens: int | None = None) -> list[tuple[int, int, int, int]]:
        heads = (self.heads, self.kv_heads, self.kv_heads)
        return [(1, tokens or self.tokens, count, self.dim) for count in heads]

    def random(self, device: str) -> Qkv:
        q, k, v = (torch.randn(x, device=device, dtype=torch.bfloat16) for x in self.shapes())
        return q, k, v


DECODE = Load("decode", cached=4096, tokens=1, heads=32, kv_heads=8, causal=True)
PREFILL = Load("prefill", cached=0, tokens=2048, heads=32, kv_heads=8, causal=True)
VIDEO = Load("video", cached=27648, tokens=4608, heads=12, kv_heads=12, causal=False)


class LocalCache:
    """A cache beside the model, and PyTorch's attention over it. Each step replaces the last."""

    def __init__(self, load: Load, device: str, *, offloaded: bool = False) -> None:
        shape = (2, 1, load.kv_heads, load.cached + load.tokens, load.dim)
        self._kv = torch.randn(shape, device=device, dtype=torch.bfloat16)
        self._pinned = self._kv.cpu().pin_memory() if offloaded else None
        self._keys, self._values = self._kv
        self._new_keys, self._new_values = self._kv[:, :, :, load.cached :].transpose(2, 3)
        # PyTorch aligns a causal mask with the first key, and a lone query needs none.
        self._causal = load.causal and load.tokens > 1

    def step(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if self._pinned is not None:
            self._kv.copy_(self._pinned, non_blocking=True)
        self._new_keys.copy_(k)
        self._new_values.copy_(v)
        return torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2), self._keys, self._values, is_causal=self._causal, enable_gqa=True
        ).transpose(1, 2)


def filled_session(client: attnd.Client, load: Load, device: str = "cpu") -> attnd.Session:
    """A session that has the load's history, and one step after it, from tensors on `device`."""
    session = client.create_session([load.layer])
    most = max(load.tokens, min(load.cached, 4096))
    k = torch.randn(load.shapes(most)[1], dtype=torch.bfloat16, device=device)
    for tokens in [min(most, load.cached - x) for x in range(0, load.cached, most)] + [load.tokens]:
        session.store(0, k[:, :tokens], k[:, :tokens])
    return session


def attnd_step(
    session: attnd.Session, qkv: Qkv, out: torch.Tensor | None = None
) -> Callable[[], attnd.Result[torch.Tensor]]:
    """What replaces the session's last step."""
    first = qkv[0][0, 0, 0]

    def step() -> attnd.Result[torch.Tensor]:
        if first.is_cuda:  # A model computes between its steps, and so takes the GPU back.
            first.neg_()
        return session.step(0, *qkv, replace=True, into=out)

    return step


def round_trips(step: Step, seconds: float) -> list[float]:
    """The seconds that each step took, for those that end after the warm-up."""
    times: list[float] = []
    step()
    start = end = time.perf_counter()
    while not times or end - start < WARMUP_SECONDS + seconds:
        sent = end
        step()
        end = time.perf_counter()
        if end - start > WARMUP_SECONDS:
            times.append(end - sent)
    return times


def median_ms(step: Step, seconds: float) -> float:
    return 1e3 * statistics.median(round_trips(step, seconds))


def use_library_beside(binaries: Path) -> None:
    os.environ.setdefault("ATTND_LIBRARY", str(binaries.resolve().parent / "lib/libattnd.so"))


@contextlib.contextmanager
def launch(binaries: Path, *flags: str, metrics: str = "off") -> Iterator[tuple[int, str]]:
    """Yields the process id and the loopback address of a new attnd."""
    command: list[str | Path] = [binaries / "attnd", "--listen=127.0.0.1:0", f"--metrics={metrics}"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            words = server.stdout.readline().split() if server.stdout else []
            if not words:
                raise SystemExit("attnd did not start.")
            yield server.pid, words[-1]
        finally:
            server.terminate()
