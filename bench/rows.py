"""What is benchmarked, against whom, and what it should reach. rows.cc has the same rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peers
from torch.nn.attention import SDPBackend

RECORDED_CARD = "H200"


@dataclass(frozen=True)
class Cost:
    """The least that a row must do: its products' operations, and each tensor moved once."""

    flops: float
    moved_bytes: float


@dataclass(frozen=True)
class Goal:
    must: float | None = None  # A speed-up over the peer.
    recorded_ms: float | None = None  # On RECORDED_CARD. It stands in for a peer that isn't run.
    library: str = ""  # A faster peer than the other direction's, which is never run.


def _against(library: str, ms: float, must: float | None = None) -> Goal:
    """For a library that is built apart from PyTorch."""
    return Goal(must, ms, library=library)


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    backward: bool
    cost: Cost
    goal: Goal
    peer: str
    make_peer: Callable[[], peers.Call | list[peers.Call]] | None  # Of a list, the fastest counts.
    own_peer: str = ""  # Another of attnd's rows, which is timed as this one's peer.


def _rows(
    name: str,
    work: str,
    costs: tuple[Cost, Cost],
    peer: str,
    make_peer: Callable[..., peers.Call | list[peers.Call]] | None,
    *goals: Goal,
) -> Iterator[Row]:
    """The forward row, and with a second goal the backward one."""
    for backward, cost, goal in zip((False, True), costs, goals, strict=False):
        make = partial(make_peer, backward=backward) if make_peer and not goal.library else None
        yield Row(
            name + "-backward" * backward, work, backward, cost, goal, goal.library or peer, make
        )


def _softmax(
    q: peers.Shape, kv: peers.Shape, seen: float, value_dim: int | None = None
) -> tuple[Cost, Cost]:
    """For head-major shapes, and the keys that a query sees."""
    rows, dim = q[0] * q[1] * q[2], (q[3] + (value_dim or q[3])) / 2
    flops = 4 * rows * seen * dim
    q_bytes, k_bytes = 2 * rows * dim, 2 * kv[0] * kv[1] * kv[2] * dim
    forward = Cost(flops, 2 * q_bytes + 2 * k_bytes)
    return forward, Cost(2 * flops + 2 * rows * seen * q[3], 4 * q_bytes + 4 * k_bytes)


def _scan(
    tokens: int, heads: int, value_heads: int, dim: int, gate_bytes: int
) -> tuple[Cost, Cost]:
    """`gate_bytes` is what g and beta take for each token and value head."""
    flops = 4 * tokens * value_heads * dim * dim
    out = 2 * tokens * value_heads * dim
    inputs = 4 * tokens * heads * dim + out + tokens * value_heads * gate_bytes
    return Cost(flops, inputs + out), Cost(2.5 * flops, 2 * inputs + out)


def _softmax_rows(light_forcing: Path | None) -> Iterator[Row]:
    cudnn = partial(peers.sdpa, SDPBackend.CUDNN_ATTENTION)
    wan = (1, 12, 4608, 128), (1, 12, 32256, 128)
    chunk = "4,608 × 32,256 tokens, 12 × 128"
    flash_4 = partial(_against, "FlashAttention 4", must=0.9)
    for block, goals in (
        (64, (_against("FlashInfer", 0.222, 0.9), Goal(2.5, 2.622))),
        (128, (flash_4(0.199), flash_4(0.581))),
    ):
        yield from _rows(
            f"hierarchical-{block}",
            f"{chunk}, ratio 0.12, frames 6/1/2, blocks of {block}",
            _softmax(*wan, seen=3840),
            "Light Forcing",
            partial(peers.light_forcing, light_forcing, block) if light_forcing else None,
            *goals,
        )

    dense, flash_3 = _softmax(*wan, seen=32256), partial(_against, "FlashAttention 3")
    yield from _rows("dense", chunk, dense, "", None, flash_3(1.431, 1.12), flash_3(3.776, 0.97))
    yield from _rows("dense-step", "the same, as a step", dense, "", None, flash_3(1.431, 1))
    flash = partial(peers.sdpa, SDPBackend.FLASH_ATTENTION, *wan, False)
    work = "the same, on the portable path"
    yield from _rows("dense-portable", work, dense, "FlashAttention-2", flash, Goal(0.8), Goal(0.8))

    flash_3_or_cudnn = partial(_against, "FlashAttention 3 or cuDNN", must=0.85)
    for name, dim, value_dim, forward, backward in (
        ("dense-causal", 128, 128, flash_3(1.691, 1), flash_3(4.964, 0.97)),
        ("dense-causal-64", 64, 64, flash_3(1.089, 0.95), flash_3_or_cudnn(2.731)),
        ("dense-causal-96", 96, 96, flash_3(1.422, 0.95), flash_3_or_cudnn(4.079)),
        ("dense-causal-192", 192, 128, flash_3(2.035, 0.95), flash_3_or_cudnn(7.843)),
        ("dense-causal-256", 256, 256, flash_3(3.221, 0.95), flash_3_or_cudnn(12.368)),
    ):
        costs = _softmax((2, 32, 8192, dim), (2, 8, 8192, dim), 4096, value_dim)
        work = f"2 × 8,192 tokens, 32/8 × {dim}" + f"/{value_dim}" * (value_dim != dim)
        yield from _rows(name, work, costs, "", None, forward, backward)
    for name, batch, keys, must in (
        ("decode-batch", 64, 4096, 0.97),
        ("decode-long", 1, 131072, 0.95),
        ("decode-one", 1, 4096, 0.8),
    ):
        q, kv = (batch, 32, 1, 128), (batch, 8, keys, 128)
        work, decode = f"{batch} × {keys:,} keys, 32/8 × 128", partial(cudnn, q, kv, False)
        yield from _rows(name, work, _softmax(q, kv, keys), "cuDNN", decode, Goal(must))

    band = (4, 16, 4096, 64)
    costs, flex = _softmax(band, band, seen=7), partial(peers.flex_neighborhood, band, 7)
    work = "size 7, 4 × 4,096 tokens, 16 × 64"
    yield from _rows("neighborhood", work, costs, "FlexAttention", flex, Goal(2), Goal(2))

    video = (1, 16, 49152, 128)
    costs, work = _softmax(video, video, seen=4096), "49,152 tokens, 16 × 128, 64 blocks a row"
    yield from _rows(
        "block-sparse",
        work,
        costs,
        "FastVideo",
        None,
        _against("FlashInfer", 3.108, 0.97),
        Goal(1.2, 12.827),
    )
    fast_video = partial(_against, "FastVideo")
    gated = fast_video(5.383), fast_video(13.869)
    yield from _rows("video-sparse", "the same, gated", costs, "", None, *gated)
    clip = (1, 12, 29120, 128)
    costs, work = _softmax(clip, clip, seen=6240), "29,120 tokens, 12 × 128, 6 of 28 chunks"
    yield from _rows("moba", work, costs, "", None, fast_video(12.866), fast_video(18.034))


def _modified_rows() -> Iterator[Row]:
    best, goals = "PyTorch's fastest", (Goal(0.8), Goal(0.8))
    for dim, suffix in (128, ""), (64, "-64"):
        q, kv = (2, 32, 8192, dim), (2, 8, 8192, dim)
        costs, sdpa = _softmax(q, kv, 4096), partial(peers.every_sdpa, q, kv, True)
        work = f"2 × 8,192 tokens, 32/8 × {dim}, causal, a bias for each head"
        yield from _rows(f"bias{suffix}", work, costs, best, partial(sdpa, bias=True), *goals)
        flex = partial(peers.flex_alibi, q, kv)
        yield from _rows(f"alibi{suffix}", "the same, ALiBi", costs, "FlexAttention", flex, *goals)
        dropping, work = partial(sdpa, dropout_p=0.1), "the same, dropout of 0.1"
        yield from _rows(f"dropout{suffix}", work, costs, best, dropping, *goals)
        goal = _against("FlashAttention 3", *((5.74, 0.85) if dim == 128 else (2.878, None)))
        name, work = f"deterministic{suffix}-backward", "the same, deterministic"
        yield Row(name, work, True, costs[1], goal, goal.library, None)
    t5, work = (32, 12, 512, 64), "32 × 512 tokens, 12 × 64, a bias and its gradient"
    learning = partial(peers.every_sdpa, t5, t5, False, bias=True, learned=True)
    yield from _rows("learned-bias", work, _softmax(t5, t5, 512), best, learning, Goal(), Goal())


def _format_rows() -> Iterator[Row]:
    """Steps over int8 pages and latent ones."""
    for name, batch, keys, goal in (
        ("decode-batch", 64, 4096, _against("FlashInfer's XQA in FP8", 0.165, 0.95)),
        ("decode-long", 1, 131072, _against("FlashAttention 3 in FP8", 0.099, 0.95)),
    ):
        cost = Cost(4 * batch * keys * 32 * 128, batch * keys * 8 * (2 * 128 + 4))
        yield from _rows(f"{name}-int8", f"{name}, in int8", (cost, cost), "", None, goal)
    for name, seen in (
        ("dense-step", 32256),
        ("hierarchical-64", 3840),
        ("hierarchical-128", 3840),
    ):
        cost, _ = _softmax((1, 12, 4608, 128), (1, 12, 32256, 128), seen)
        yield Row(
            f"{name}-int8", f"{name}, in int8", False, cost, Goal(0.9), "attnd in bf16", None, name
        )
    for heads, ms, must in ((16, 0.095, 0.9), (128, 0.123, 0.75)):
        cost = Cost(2 * 64 * 4096 * heads * (576 + 512), 2 * 64 * 4096 * 576)
        work, goal = f"64 × 4,096 keys, {heads}/1 × 576/512", _against("FlashMLA", ms, must)
        yield from _rows(f"decode-latent-{heads}", work, (cost, cost), "", None, goal)


def _scan_rows(fast_attn_kernels: Path | None) -> Iterator[Row]:
    tokens = 4 * 8192
    yield from _rows(
        "linear",
        "4 × 8,192 tokens, 16 × 64",
        _scan(tokens, 16, 16, 64, 0),
        "fast-attn-kernels",
        partial(peers.fast_attn_kernels, fast_attn_kernels, (4, 16, 8192, 64))
        if fast_attn_kernels
        else None,
        Goal(4, 1.054),
        Goal(3, 3.352),
    )
    costs, work = _scan(tokens, 16, 16, 128, 4), "4 × 8,192 tokens, 16 × 128, a gate per head"
    yield from _rows("gated-linear", work, costs, "FLA", None, Goal(1.5, 0.602), Goal(1.5, 1.659))
    costs, work = _scan(tokens, 16, 16, 128, 512), "4 × 8,192 tokens, 16 × 128, a gate per channel"
    fla = partial(_against, "FLA")
    yield from _rows("gated-linear-channel", work, costs, "", None, fla(1.329), fla(4.599))

    flash_qla = partial(_against, "FlashQLA")
    costs, work = _scan(tokens, 16, 32, 128, 6), "4 × 8,192 tokens, 16/32 × 128, gated, normalised"
    yield from _rows(
        "delta", work, costs, "", None, _against("FlashInfer", 0.509, 1.05), flash_qla(2.39, 1.05)
    )
    work = "the same, 1 × 32,768 tokens"
    yield from _rows(
        "delta-long", work, costs, "", None, flash_qla(0.846, 0.95), flash_qla(2.45, 0.8)
    )
    states = Cost(0, 2 * 256 * 32 * 128 * 128 * 4)
    work = "the same, one token for 256 sessions"
    yield from _rows(
        "delta-token", work, (states, states), "", None, _against("FlashInfer", 0.2645, 0.97)
    )
    costs, work = _scan(tokens, 16, 16, 128, 514), "4 × 8,192 tokens, 16 × 128, a gate per channel"
    yield from _rows("delta-channel", work, costs, "", None, fla(1.716), fla(5.401))


def all_rows(light_forcing: Path | None, fast_attn_kernels: Path | None) -> list[Row]:
    """The forward rows, and then the backward ones."""
    rows = [
        *_softmax_rows(light_forcing),
        *_format_rows(),
        *_modified_rows(),
        *_scan_rows(fast_attn_kernels),
    ]
    return sorted(rows, key=lambda row: row.backward)
