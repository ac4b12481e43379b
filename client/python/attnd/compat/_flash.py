"""The attention that all versions of FlashAttention's functions come down to."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor

from attnd._core._pytorch import needs_autograd
from attnd.compat import _call
from attnd.compat._call import Plan
from attnd.compat._common import (
    PACKED,
    TOKEN_MAJOR,
    check_layout,
    check_longest,
    check_pair,
    refuse,
)
from attnd.compat._sequences import Numbers, Sequences
from attnd.operators import Dense


class Window(NamedTuple):
    """How far a query sees to either side of its own key. None is to the end."""

    left: int | None
    right: int | None
    chunk: int = 0
    """If not 0, it sees only the chunk of so many keys that holds its own."""

    @staticmethod
    def of(window_size: Sequence[int | None], causal: bool, chunk: int = 0) -> Window:
        """As in versions 2 and 3, where a negative side is open."""
        left, right = (None if side is None or side < 0 else side for side in window_size)
        return Window(left, 0 if causal else right, max(0, chunk))


def attend(
    op: Dense,
    qkv: tuple[Tensor, Tensor, Tensor],
    window: Window,
    *,
    lse: bool,
    qv: Tensor | None = None,
    deterministic: bool = False,
    **layout: Any,
) -> tuple[Tensor, Any]:
    """`out`, and None or a token-major `lse`. `_plan` has the arguments of the layout."""
    q, k, v = qkv
    packs_q = layout.get("cu_seqlens_q") is not None
    packs_k = layout.get("cu_seqlens_k") is not None and layout.get("table") is None
    check_layout(PACKED if packs_q else TOKEN_MAJOR, q=q)
    check_layout(PACKED if packs_k else TOKEN_MAJOR, k=k, v=v)
    check_pair(k, v, 0 if packs_k else 1)
    if qv is not None:  # It scores the values as q does the keys.
        if qv.shape != (wanted := (*q.shape[:-1], v.shape[-1])):
            raise ValueError(f"qv is {list(qv.shape)}, but must be {list(wanted)}.")
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    if deterministic:
        op = dataclasses.replace(op, deterministic=True)
    if needs_autograd([layout.get("alibi_slopes")]):
        refuse("alibi_slopes that require a gradient", "They are constants: detach them.")
    q, (k, v) = q[None] if packs_q else q, (k[None], v[None]) if packs_k else (k, v)
    layout = {name: x for name, x in layout.items() if x is not None}
    result = _call.attend(op, q, k, v, _plan, {"window": [*window], **layout}, lse=bool(lse))
    if not packs_q:
        return result.out, result.lse
    return result.out.squeeze(0), None if result.lse is None else result.lse.squeeze(0)


def check_slopes(slopes: Tensor, sequences: int, heads: int) -> None:
    if slopes.dtype != torch.float32 or slopes.shape not in ((heads,), (sequences, heads)):
        raise ValueError(
            f"alibi_slopes is {slopes.dtype} {list(slopes.shape)}, but must be float32 [{heads}] "
            f"or [{sequences}, {heads}]."
        )


def _plan(
    op: Dense,
    q: Size,
    k: Size,
    window: Sequence[Any],
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **cache: Any,
) -> Plan:
    """`cache` has more arguments of `Sequences.find`, for the keys."""
    reach = _within(Window(*window), max(q[1], k[1]) if "table" not in cache else 2**30)
    is_simple = not reach.chunk and (
        reach[:2] == (None, None) or (reach.right == 0 and (reach.left or 0) >= 0)
    )
    if is_simple and reach.right == 0:
        op = dataclasses.replace(
            op, causal=True, window=0 if reach.left is None else reach.left + 1
        )
    alibi = {"alibi_slopes": alibi_slopes}
    if not cache and all(x is None for x in (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)):
        if is_simple:
            return Plan(op, alibi)
        ranges = _ranges(reach, *(Sequences.find("", Size([1, x[1]])) for x in (q, k)))
        return Plan(op, {"key_ranges": np.broadcast_to(ranges, (q[0], *ranges.shape[1:])), **alibi})

    queries = Sequences.find("q", q, cu_seqlens_q, seqused_q)
    keys = Sequences.find("k", k, cu_seqlens_k, seqused_k, **cache)
    if len(queries.rows) != len(keys.rows):
        raise ValueError(f"q has {len(queries.rows)} sequences, but k has {len(keys.rows)}.")
    if cu_seqlens_q is not None:
        check_longest("cu_seqlens_q", queries.lengths, max_seqlen_q)
    if cu_seqlens_k is not None:
        check_longest("cu_seqlens_k", keys.lengths, max_seqlen_k)
    # The server takes no ranges with offsets, but they keep the sequences apart by themselves.
    cuts = {"cu_seqlens": queries.offsets, "cu_seqlens_k": keys.offsets}
    inputs = cuts if is_simple else {"key_ranges": _ranges(reach, queries, keys)}
    if not is_simple and alibi_slopes is not None:
        alibi = _alibi_as_one_sequence(alibi_slopes, q[2], queries, keys)
    return Plan(op, inputs | alibi, queries.tokens(), keys.tokens())


def _alibi_as_one_sequence(
    slopes: Tensor, heads: int, queries: Sequences, keys: Sequences
) -> dict[str, Any]:
    """The input that gives packed sequences their ALiBi, though the server sees only one."""
    check_slopes(slopes, len(keys.rows), heads)
    if slopes.ndim == 1 and np.array_equal(queries.lengths, keys.lengths):
        return {"alibi_slopes": slopes}
    sequence, place = queries.places()
    own = keys.offsets[sequence + 1] - queries.lengths[sequence] + place
    distances = torch.from_numpy(abs(own[:, None] - np.arange(keys.offsets[-1])))
    of_queries = slopes.expand(len(keys.rows), heads)[torch.from_numpy(sequence)].T
    return {"bias": (-of_queries[:, :, None] * distances.to(slopes.device))[None]}


def _within(window: Window, tokens: int) -> Window:
    """Opens each side that reaches past so many tokens, and so may not fit the server's types."""
    left, right = (None if x is None or x >= tokens else int(x) for x in window[:2])
    return Window(left, right, int(window.chunk))


def _ranges(window: Window, queries: Sequences, keys: Sequences) -> Numbers:
    """The `key_ranges` of the sequences, once they are packed."""
    sequence, place = queries.places()
    length = keys.lengths[sequence]
    own = length - queries.lengths[sequence] + place
    start = own * 0 if window.left is None else own - window.left
    end = length if window.right is None else own + window.right + 1
    if window.chunk:
        first = own - own % window.chunk
        start, end = np.maximum(start, first), np.minimum(end, first + window.chunk)
    spans = np.stack([start, np.maximum(start, end)], -1).clip(0, length[:, None])
    ranges: Numbers = (spans + keys.offsets[sequence, None])[None, :, None]
    return ranges
