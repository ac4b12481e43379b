"""The server as one `with` block uses it, and the stateless calls of passes without its cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from attnd._core._pytorch import needs_autograd
from attnd.client import Client
from attnd.compat import _masks as tensor_masks
from attnd.operators import BlockSparse, Dense, Operator
from attnd.paths import Path
from attnd.result import Result
from attnd.times import StageTimes
from attnd.transformers._masks import Mask
from attnd.transformers._refusal import refuse

Attended = tuple[Tensor, Tensor | None]
"""`out`, and `lse` if it was asked for."""


@dataclass(eq=False)
class Remote:
    """Tensors are [rows, tokens, heads, dim]."""

    client: Client
    on_step: Callable[[StageTimes], object] | None
    has_cache: bool
    paths: Counter[Path] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        if not isinstance(self.client, Client):
            raise TypeError(f"client is {self.client!r}, not what attnd.connect returns.")

    def attend(self, op: Dense, q: Tensor, k: Tensor, v: Tensor, mask: Mask, lse: bool) -> Attended:
        self._check_past(mask.past > 0)
        if mask.real.all() and mask.past + q.shape[1] == k.shape[1] and mask.is_causal():
            op = replace(op, causal=True, window=mask.window)
            result = self.count(self.client.forward(op, q, k, v, return_lse=lse))
            return result.out, result.lse
        result = self.attend_ranges(op, q, k, v, mask.real, mask.spans, lse)
        if not mask.has_blind:
            return result.out, result.lse
        return mask.fill_blind(result.out, v.mean(1)), result.lse

    def attend_under(
        self, op: Dense, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, lse: bool
    ) -> Attended:
        """Under a bool or additive [rows, heads, queries, keys] mask, which broadcasts, or none."""
        inputs: dict[str, Any] = {}
        masked: Operator = op
        if mask is not None:
            shape = (len(q), q.shape[2], q.shape[1], k.shape[1])
            if mask.ndim != 4 or any(
                n not in (1, full) for n, full in zip(mask.shape, shape, strict=True)
            ):
                raise ValueError(f"The mask is {list(mask.shape)}, but must be {list(shape)}.")
            if needs_autograd([mask]):
                refuse("a mask that requires a gradient", "attnd has no learned bias.")
            visible = tensor_masks.unexpanded(mask)
            if visible.dtype != torch.bool:
                if lse and visible.amax(-1).nan_to_num(neginf=0).any():
                    refuse("a mask that adds to all of a query's scores, beside learned sinks")
                visible, even = tensor_masks.from_additive(visible)
                if even.any():
                    q = q.masked_fill(even.transpose(1, 2).to(q.device), 0)
            visible = visible.expand(*visible.shape[:3], shape[3])
            if (
                visible.shape[1] == 1
                and (ranges := tensor_masks.key_ranges(visible[:, 0])) is not None
            ):
                inputs["key_ranges"] = ranges.expand(*q.shape[:2], -1, -1)
            elif op.softcap:
                refuse("a softcap under a mask in which a token sees over two spans of tokens")
            else:
                masked = BlockSparse(block_size=1, scale=op.scale)
                inputs["block_map"] = visible.expand(shape)
        result = self.count(self.client.forward(masked, q, k, v, return_lse=lse, **inputs))
        return result.out, result.lse

    def attend_ranges(
        self, op: Dense, q: Tensor, k: Tensor, v: Tensor, real: Tensor, spans: Tensor, lse: bool
    ) -> Result[Tensor]:
        """Each query sees its span, which counts only the keys that are `real`."""
        if not real.all():
            order = (~real).argsort(dim=1, stable=True).to(k.device)[..., None, None]
            k, v = k.take_along_dim(order, 1), v.take_along_dim(order, 1)
        ranges = spans[:, :, None]
        return self.count(self.client.forward(op, q, k, v, key_ranges=ranges, return_lse=lse))

    def scan(self, op: Operator, q: Tensor, k: Tensor, v: Tensor, **inputs: Any) -> Result[Tensor]:
        self._check_past(inputs.get("initial_state") is not None)
        return self.count(self.client.forward(op, q, k, v, **inputs))

    def count(self, result: Result[Tensor]) -> Result[Tensor]:
        self.paths[result.path] += 1
        if self.on_step:
            self.on_step(result.times)
        return result

    def _check_past(self, is_local: bool) -> None:
        if is_local and self.has_cache:
            raise ValueError(
                "The model is using a cache of its own inside a ServerCache's block. "
                "Pass the cache to it, as `**cache.as_kwargs()`. If it needs a second cache, as "
                "for guidance_scale, enter a ServerAttention block inside that one."
            )
