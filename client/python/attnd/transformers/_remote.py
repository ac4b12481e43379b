"""The server as one `with` block uses it, and the stateless calls of passes without its cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from attnd.client import Client
from attnd.operators import DeltaRule, Dense
from attnd.paths import Path
from attnd.result import Result
from attnd.times import StageTimes
from attnd.transformers._masks import Mask

DELTA_RULE = DeltaRule(normalize_qk=True)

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
        padded, ranges = not mask.real.all(), None
        if padded:  # Spans count real keys only, so those go first.
            order = (~mask.real).argsort(dim=1, stable=True).to(k.device)[..., None, None]
            k, v = k.take_along_dim(order, 1), v.take_along_dim(order, 1)
        if not padded and mask.past + q.shape[1] == k.shape[1] and mask.is_causal(mask.window):
            op = replace(op, causal=True, window=mask.window)
        else:
            ranges = mask.spans[:, :, None]
        result = self.count(self.client.forward(op, q, k, v, key_ranges=ranges, return_lse=lse))
        return result.out, result.lse

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, state: Tensor | None
    ) -> Result[Tensor]:
        self._check_past(state is not None)
        result = self.client.forward(
            DELTA_RULE, q, k, v, g=g, beta=beta, initial_state=state, return_state=True
        )
        return self.count(result)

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
