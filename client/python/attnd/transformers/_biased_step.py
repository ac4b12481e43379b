"""A layer's step under a bias, which has columns for the padding that sessions don't hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from attnd.operators import Dense
from attnd.session import Batch, Session
from attnd.transformers import _biases
from attnd.transformers._masks import Mask
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Attended, Remote


@dataclass
class BiasedStep:
    remote: Remote
    sessions: Sequence[Session]
    layer: int
    ahead: Sequence[Session]
    """The sessions that hold a step to replace."""
    mask: Mask
    """Only its padding counts."""

    def attend(
        self, op: Dense, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, lse: bool
    ) -> Attended:
        """Tensors are [rows, tokens, heads, dim]."""
        real, new, keys = self.mask.real, self.mask.new, self.mask.real.shape[1]
        bias = q.new_zeros(1, 1, 1, keys) if bias is None else _biases.additive(bias)
        _biases.check_shape(bias, q, keys)
        if bias.shape[3] != keys or k.shape[1] != q.shape[1]:
            refuse(f"a mask of {bias.shape[3]} columns over a cache of {keys} tokens")
        lacks_keys = self.mask.past and not real.all()
        if lacks_keys and not (_biases.hidden(bias) | real.to(bias.device)[:, None, None]).all():
            refuse(
                "a pass after cached tokens in which a token sees padding, or only padding",
                "Pass all of a row's padding in its first pass.",
            )
        stored = (k,) if self.sessions[0]._shapes[self.layer].latent else (k, v)
        every = Batch(dict.fromkeys(self.sessions, q.shape[1]))
        if not (is_whole := bool(new.all())):
            some = Batch(dict(zip(self.sessions, new.sum(1).tolist(), strict=True)))
            some.store(self.layer, *(x[new][None] for x in stored), replace=self.ahead)
            if not self.mask.past:
                return self.remote.attend_under(op, q, k, v, bias, lse)

        level = _biases.Levelled.of(q, bias, keys)
        held = _biases.reordered(level.bias, _biases.real_first(real))[
            ..., : int(real.sum(1).max())
        ]
        packed = [x.flatten(0, 1)[None] for x in (level.q, *stored)]
        if is_whole:
            result = every.step(
                self.layer, *packed, op=op, bias=held, replace=self.ahead, return_lse=lse
            )
        else:
            result = every.attend(self.layer, packed[0], op=op, bias=held, return_lse=lse)
        sums = None if result.lse is None else result.lse.view(q.shape[:3])
        return self.remote.count(result).out.view(*q.shape[:3], -1), level.lse(sums)

    def looks_ahead(self, bias: Tensor | None) -> bool:
        """Whether a real token of the pass sees a later one."""
        if self.mask.queries == 1 or bias is None:
            return self.mask.queries > 1
        seen = ~_biases.hidden(_biases.additive(bias))
        seen = seen & self.mask.new.to(seen.device)[:, None, :, None]
        return bool(seen.triu(self.mask.past + 1).any())
