"""Attention for the queries that a session's causal step can't serve, such as masked tokens.

A session stores no masked token, but such a token's query still sees the real ones before it. Its
attention over the cached tokens and over this pass's are computed apart, and joined by their lse.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attnd.operators import Dense
from attnd.session import Batch, Session
from attnd.transformers._masks import Mask
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Remote


def attend_irregular(
    remote: Remote,
    sessions: Sequence[Session],
    layer: int,
    op: Dense,
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Mask,
) -> tuple[Tensor, Tensor]:
    """`out` and `lse` for `mask.irregular(op.window)`. The layer must not hold this pass yet."""
    q, k, v = qkv
    picked, (starts, ends) = mask.irregular(op.window), mask.spans.unbind(2)
    cached = mask.real[:, : mask.past].sum(1, keepdim=True)
    if (ends > cached + mask.new.cumsum(1))[picked].any():
        refuse("caching under a mask that is not simply causal")
    looks_back = picked & (starts < cached)
    first = (cached - op.window).clamp(min=0) if op.window else 0
    if ((starts != first) | (ends < cached))[looks_back].any():
        if not op.window:
            refuse("caching under a mask that is not simply causal")
        refuse(
            "padding between tokens, or after them, where a sliding window begins in the cache",
            "Pad the whole conversations on the left.",
        )

    ranges = (mask.spans - cached[..., None]).clamp(min=0) * picked[..., None]
    result = remote.attend_ranges(
        replace(op, causal=False, window=0), q, k, v, mask.new, ranges, True
    )
    out, lse = result.out, result.lse
    assert lse is not None
    if looks_back.any():
        counts = zip(sessions, looks_back.sum(1).tolist(), strict=True)
        batch = Batch({session: count for session, count in counts if count})
        back = batch.attend(
            layer, q[looks_back][None], op=replace(op, causal=False), return_lse=True
        )
        remote.count(back)
        assert back.lse is not None
        share = (back.lse[0] - lse[looks_back]).sigmoid()[..., None]
        out[looks_back] = out[looks_back].float().lerp(back.out[0].float(), share).to(out.dtype)
        lse[looks_back] = torch.logaddexp(lse[looks_back], back.lse[0])
    return out[picked], lse[picked]
