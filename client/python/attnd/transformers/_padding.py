"""Attention for the queries that a session's causal step can't serve, because of their mask.

A session stores no masked token. But such a token's query still sees the real ones before it, and
it takes up room in a sliding window. The tokens of an image may see later ones, and those of a
chunk see less than a window. For these queries, the attention over the cached tokens and
over this pass's are computed apart, and joined by their lse.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from attnd.operators import Dense
from attnd.session import Batch, Session
from attnd.transformers import _masked_values
from attnd.transformers._masks import Mask
from attnd.transformers._past import Past
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Remote

_Part = tuple[Tensor, Tensor, Tensor]
"""Which queries, as bool [rows, queries], and their `out` and `lse` over the cached tokens."""


@dataclass
class PaddedPass:
    """One layer of a pass that has irregular queries. The layer must not hold the pass yet."""

    remote: Remote
    sessions: Sequence[Session]
    layer: int
    op: Dense
    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Sequence[int]
    """The tokens that each session held before the pass."""

    def attend(self, mask: Mask) -> tuple[Tensor, Tensor]:
        """`out` and `lse` for `mask.irregular`. It may leave a step that the pass must replace."""
        window = self.op.window
        picked, (starts, ends) = mask.irregular(window), mask.spans.unbind(2)
        cached = mask.real[:, : mask.past].sum(1, keepdim=True)
        first = (cached - window).clamp(min=0) if window else 0
        looks_back = picked & (starts < cached)
        fits = (ends >= cached) & (starts >= first if window else starts == 0)
        if not fits[looks_back].all():
            refuse("caching under a mask that hides some of a window's cached tokens")

        op = replace(self.op, causal=False, window=0)
        ranges = (mask.spans - cached[..., None]).clamp(min=0) * picked[..., None]
        result = self.remote.attend_ranges(op, self.q, self.k, self.v, mask.new, ranges, True)
        out, lse = result.out, result.lse
        assert lse is not None
        parts = [
            *self._whole_window(looks_back & (starts == first)),
            *self._shifted_window((starts + window - cached) * (looks_back & (starts > first))),
        ]
        for queries, cached_out, cached_lse in parts:
            share = (cached_lse - lse[queries]).sigmoid()[..., None]
            out[queries] = out[queries].float().lerp(cached_out.float(), share).to(out.dtype)
            lse[queries] = torch.logaddexp(lse[queries], cached_lse)
        return out[picked], lse[picked]

    def mean_value(self, past: Past, index: int, mask: Mask) -> Tensor:
        """For each row with a blind query, that of the pass's values and of the cached ones."""
        window, rows = self.op.window, mask.blind.any(1)
        held = past.real[:, _masked_values.first_held(mask.past, window) :]
        total = self.v.sum(1, dtype=torch.float32)
        for row in (rows & ~held.all(1)).nonzero()[:, 0].tolist():
            columns = _masked_values.held_columns(past.real[row], window)
            if (masked := past.masked[row].total(index, columns)) is None:
                raise ValueError(
                    f"A masked token in row {row} sees no real one, and so gets the mean of the "
                    "values. That needs those of cached padding, which save() didn't keep one by "
                    "one. Call the cache's reset(), and pass the whole text."
                )
            total[row] += masked.to(total.device)
        total += self._sum_of_last(held.sum(1) * rows)
        return total / (held.shape[1] + self.v.shape[1])

    def _sum_of_last(self, counts: Tensor) -> Tensor:
        """[rows, kv heads, dim]: that of so many cached values, fewer than the window, in each row.

        A query of zeros weighs all that it sees equally. This too may leave a step to replace.
        """
        total = torch.zeros_like(self.v[:, 0], dtype=torch.float32)
        even = replace(self, q=torch.zeros_like(self.q[:, :1]))
        shifts = ((self.op.window - counts) * (counts > 0))[:, None]
        for queries, out, _ in even._shifted_window(shifts):
            rows, group = queries[:, 0], out.shape[1] // total.shape[1]
            total[rows] = out[:, ::group].float() * counts[rows, None, None].to(total)
        return total

    def _whole_window(self, queries: Tensor) -> Iterator[_Part]:
        """These see all the cached tokens, or as many as the layer's window holds."""
        if queries.any():
            q, op = self.q[queries][None], replace(self.op, causal=False)
            result = self._batch(queries.sum(1)).attend(self.layer, q, op=op, return_lse=True)
            assert result.lse is not None
            yield queries, self.remote.count(result).out[0], result.lse[0]

    def _shifted_window(self, shifts: Tensor) -> Iterator[_Part]:
        """A session's window has one size, so these slide it on by their shift in filler tokens.

        A bias hides the fillers.
        """
        lengths = torch.tensor(self.lengths, device="cpu")
        while shifts.any():  # A step has room for one query at each shift of each row.
            rows, columns = shifts.nonzero().T
            counts = shifts.amax(1)
            slots = (counts.cumsum(0) - counts)[rows] + shifts[rows, columns] - 1
            firsts = torch.from_numpy(np.sort(np.unique(slots.numpy(), return_index=True)[1]))
            queries, slots = torch.zeros_like(shifts, dtype=torch.bool), slots[firsts]
            queries[rows[firsts], columns[firsts]] = True

            tensors = self.q, self.k, self.v
            q, k, v = (x.new_zeros(1, int(counts.sum()), *x.shape[2:]) for x in tensors)
            q[0, slots] = self.q[queries]
            stepped = zip(self.sessions, self.lengths, counts, strict=True)
            again = [x for x, length, n in stepped if n and x.length(self.layer) > length]
            keys = torch.arange(int((lengths + counts)[counts > 0].max()), device="cpu")
            is_filler = keys >= lengths[counts > 0, None, None, None]
            bias = torch.where(is_filler, -math.inf, 0.0).to(q.device, torch.float32)
            result = self._batch(counts).step(
                self.layer, q, k, v, op=self.op, bias=bias, replace=again, return_lse=True
            )
            assert result.lse is not None
            yield queries, self.remote.count(result).out[0, slots], result.lse[0, slots]
            shifts = shifts * ~queries

    def _batch(self, counts: Tensor) -> Batch:
        pairs = zip(self.sessions, counts.tolist(), strict=True)
        return Batch({session: count for session, count in pairs if count})
