"""An encoder-decoder's cross-attention cache, whose keys and values are sent to attnd once.

A layer's first attention moves them into sessions, and leaves stand-ins with the model. They never
change, so rows with the same keys share a session, as beams do. Those that a layer attends over in
any but the plain way stay with the model.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from attnd._core._owner import Owner
from attnd._core._pytorch import needs_autograd
from attnd.layer import Layer
from attnd.operators import Dense
from attnd.session import Batch, Session
from attnd.transformers._masks import Mask
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Remote
from attnd.transformers._store import stand_in


@dataclass(eq=False)
class _Sent:
    """The sessions last until it is collected."""

    spec: Layer
    real: Tensor
    """bool [sessions, keys], on the CPU: which of the encoder's tokens each holds."""
    sessions: list[Session] = field(default_factory=list)


class Home(NamedTuple):
    """Where a cache's sessions are, and how many layers each has."""

    remote: Remote
    owner: Owner
    layers: int


class CrossCache(DynamicCache):
    def __init__(self, home: Home | None = None, **options: Any) -> None:
        """T5Gemma makes another of its cache's type. That has no home, so its keys stay local."""
        super().__init__(**options)
        self._home = home
        self._sent: _Sent | None = None
        self._sources = torch.zeros(0, dtype=torch.long, device="cpu")  # Each row's session.
        self._moved: set[int] = set()
        self._zero_bias: Tensor | None = None

    def attend(
        self, op: Dense, q: Tensor, cached: tuple[Tensor, Tensor], mask: object, bias: Tensor | None
    ) -> Tensor | None:
        """None unless what the layer took from its cache is, or can now be, in the sessions."""
        held = ((x.keys, x.values) for x in self._layers())
        index = next(
            (n for n, x in enumerate(held) if x[0] is cached[0] and x[1] is cached[1]), None
        )
        if index is None or (home := self._home) is None:
            return None
        real = _plain_keys(mask, cached[0])
        is_plain = real is not None and not op.dropout and self._is_zero(bias)
        if index not in self._moved:
            k, v = (x.transpose(1, 2).to(q.dtype) for x in cached)
            if real is None or not is_plain or needs_autograd([q, k, v]):
                return None
            if not self._send(home, index, q, k, v, real):
                return None
        sent, (_, tokens, heads, dim) = self._sent, q.shape
        assert sent is not None
        if real is None or not is_plain or not real.equal(sent.real[self._sources]):
            refuse("cross-attention whose mask or bias changes", "Call the cache's reset().")
        counts = zip(sent.sessions, self._sources.bincount().tolist(), strict=False)
        batch = Batch({session: n * tokens for session, n in counts if n})
        order = self._sources.argsort(stable=True).to(q.device)
        result = batch.attend(index, q[order].reshape(1, -1, heads, dim), op=op)
        return home.remote.count(result).out.view(*q.shape[:3], -1)[order.argsort()]

    def reorder_cache(self, beam_idx: Any) -> None:
        if self._sent:
            self._sources = self._sources[beam_idx.cpu()]
        for index, layer in enumerate(self._layers()):
            if index in self._moved:
                _leave_stand_ins(layer, len(beam_idx))
            else:
                layer.reorder_cache(beam_idx)

    def __deepcopy__(self, memo: dict[int, Any]) -> CrossCache:
        twin = copy.copy(self)
        twin.layers, twin._moved = [copy.copy(x) for x in self.layers], set(self._moved)
        return twin

    def _layers(self) -> list[Any]:
        return self.layers

    def _is_zero(self, bias: Tensor | None) -> bool:
        """T5 gives all of a pass's layers the same one."""
        if bias is not None and bias is not self._zero_bias and not bias.any():
            self._zero_bias = bias
        return bias is None or bias is self._zero_bias

    def _send(self, home: Home, index: int, q: Tensor, k: Tensor, v: Tensor, real: Tensor) -> bool:
        """False if the layer doesn't fit the sessions that an earlier one made."""
        shape: dict[str, Any] = {"query_heads": q.shape[2], "kv_heads": k.shape[2]}
        spec = Layer(Dense(), dtype=q.dtype, key_dim=k.shape[3], value_dim=v.shape[3], **shape)
        differs = [(x[1:] != x[:-1]).flatten(1).any(1).cpu() for x in (k, v, real)]
        begins = torch.nn.functional.pad(torch.stack(differs).any(0), (1, 0), value=True)
        sources, real = begins.cumsum(0) - 1, real[begins]
        if (sent := self._sent) is None:
            sent = _Sent(spec, real)
            sent.sessions = home.owner.create(sent, [spec] * home.layers, len(real))
            self._sent, self._sources = sent, sources
        if index >= home.layers or spec != sent.spec:
            return False
        if not (sources.equal(self._sources) and real.equal(sent.real)):
            return False
        batch = Batch(dict(zip(sent.sessions, real.sum(1).tolist(), strict=True)))
        again = [x for x in sent.sessions if x.length(index)]  # After a pass that failed.
        batch.store(index, k[begins][real][None], v[begins][real][None], replace=again)
        self._moved.add(index)
        _leave_stand_ins(self.layers[index], len(q))
        return True


def _plain_keys(mask: object, keys: Tensor) -> Tensor | None:
    """Which keys are real, if every query sees all of its row's, and there are some."""
    if mask is None:
        return torch.ones(len(keys), keys.shape[2], dtype=torch.bool, device="cpu")
    if not isinstance(mask, Mask) or mask.has_blind or mask.real.shape[1] != keys.shape[2]:
        return None
    return mask.real if (mask.spans.diff()[..., 0] == mask.real.sum(1, True)).all() else None


def _leave_stand_ins(layer: Any, rows: int) -> None:
    layer.keys, layer.values = (
        stand_in((rows, *x.shape[1:]), x.dtype, x.device) for x in (layer.keys, layer.values)
    )
