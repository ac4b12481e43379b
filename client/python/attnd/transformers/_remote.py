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
from attnd.compat._call import attend
from attnd.compat._masks import only_hides, unexpanded
from attnd.compat.pytorch import plan_mask
from attnd.inputs import Inputs
from attnd.operators import Dense, Operator
from attnd.paths import Path
from attnd.result import Result
from attnd.times import StageTimes
from attnd.transformers import _biases
from attnd.transformers._masks import Mask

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

    def attend(
        self, op: Dense, q: Tensor, k: Tensor, v: Tensor, mask: Mask, bias: Tensor | None, lse: bool
    ) -> Attended:
        self._check_past(mask.past > 0)
        if bias is not None:
            _biases.check_shape(bias, q, k.shape[1])
            bias = bias.expand(-1, -1, -1, k.shape[1])
        if mask.real.all() and mask.past + q.shape[1] == k.shape[1] and mask.is_causal():
            op = replace(op, causal=True, window=mask.window)
            result = self.count(self.client.forward(op, q, k, v, bias=bias, return_lse=lse))
            return result.out, result.lse
        result = self.attend_ranges(op, q, k, v, mask.real, mask.spans, lse, bias)
        if not mask.has_blind:
            return result.out, result.lse
        return mask.fill_blind(result.out, v.mean(1)), result.lse

    def attend_under(
        self, op: Dense, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, lse: bool
    ) -> Attended:
        """Under a bool or additive [rows, heads, queries, keys] mask, which broadcasts, or none."""
        if mask is None:
            result = self.count(self.client.forward(op, q, k, v, return_lse=lse))
            return result.out, result.lse
        _biases.check_shape(mask, q, k.shape[1])
        # Ranges and block maps are faster, but they drop what is added to all of a query's scores.
        is_plain = not (lse or op.softcap or needs_autograd([mask]))
        if is_plain and (mask.dtype == torch.bool or only_hides(mask := unexpanded(mask))):
            layout = {"mask": unexpanded(mask), "batch": [len(q)], "is_causal": False}
            return self.count(attend(op, q, k, v, plan_mask, layout, client=self.client)).out, None
        level = _biases.Levelled.of(q, mask, k.shape[1])
        result = self.client.forward(op, level.q, k, v, bias=level.bias, return_lse=lse)
        return self.count(result).out, level.lse(result.lse)

    def attend_ranges(
        self,
        op: Dense,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        real: Tensor,
        spans: Tensor,
        lse: bool,
        bias: Tensor | None = None,
    ) -> Result[Tensor]:
        """Each query sees its span, which counts only the keys that are `real`."""
        if (order := _biases.real_first(real)) is not None:
            k, v = (x.take_along_dim(order.to(x.device)[..., None, None], 1) for x in (k, v))
            bias = None if bias is None else _biases.reordered(bias, order)
        inputs: Inputs = {"key_ranges": spans[:, :, None], "bias": bias}
        return self.count(self.client.forward(op, q, k, v, return_lse=lse, **inputs))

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
