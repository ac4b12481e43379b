"""A layer's steps of one token for each row, once the first has been checked.

Decoding is bound by the host, so each later step only has to show that it is like that one.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from attnd._core._executor import Appender

_FORM = operator.attrgetter("__class__", "shape", "dtype", "device")


def form_of(q: Tensor, k: Tensor, v: Tensor) -> object:
    """All that the checks of a step read of its tensors."""
    has_gradient = torch.is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad
    )
    is_negated = q.is_neg() or k.is_neg() or v.is_neg()
    return (
        has_gradient,
        is_negated,
        _FORM(q),
        _FORM(k),
        _FORM(v),
        q.stride(),
        k.stride(),
        v.stride(),
    )


@dataclass(slots=True)
class Decoder:
    appender: Appender
    form: object
    """What the model's call of the attention function must have in common with the first."""
    window: int
    copies_to: torch.dtype | None
    """The type of the contiguous copies that the appender takes, if it can't take the tensors."""
    out_shape: tuple[int, ...]
    columns: int
    """How many tokens of each row, with its padding, the layer holds. -1 if that is unknown."""
    inputs: int
    """How many of q, k and v the layer takes. A latent one has no v."""

    def step(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        """Takes [rows, heads, 1, dim]. None if it did nothing, and an ordinary step must."""
        if (dtype := self.copies_to) is not None:
            q, k, v = q.to(dtype).contiguous(), k.to(dtype).contiguous(), v.to(dtype).contiguous()
        out, columns, self.columns = q.new_empty(self.out_shape), self.columns, -1
        if not self.appender.append(*(q, k, v)[: self.inputs], out):
            return None
        self.columns = columns + 1
        return out
