"""Masks as numbers that are added to the scores, [rows, heads, queries, keys], which broadcast."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnd.compat._masks import ABSORBING, HIDING

LEAST = torch.finfo(torch.float32).min


def check_shape(mask: Tensor, q: Tensor, keys: int) -> None:
    """`q` is [rows, queries, heads, dim]."""
    shape = (len(q), q.shape[2], q.shape[1], keys)
    if mask.ndim != 4 or any(n not in (1, full) for n, full in zip(mask.shape, shape, strict=True)):
        raise ValueError(f"The mask is {list(mask.shape)}, but must be {list(shape)}.")


def additive(mask: Tensor) -> Tensor:
    """A query that a bool mask shows nothing gets zeros, as in SDPA."""
    return torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask


def hidden(bias: Tensor) -> Tensor:
    """Which keys get no weight to speak of."""
    return (bias == -math.inf) | (bias - bias.amax(-1, keepdim=True) <= HIDING)


class Levelled(NamedTuple):
    """A query and a bias that give what eager attention does where the bias swamps every score.

    There the scores are rounded away, so the query weighs its keys by the bias alone.
    """

    q: Tensor
    bias: Tensor
    lowered: Tensor
    """What to add to `lse`, [rows, queries, heads]."""

    @staticmethod
    def of(q: Tensor, bias: Tensor, keys: int) -> Levelled:
        bias = additive(bias).to(q.device)
        bias = bias.float() if bias.dtype == torch.float64 else bias
        most = bias.detach().amax(-1, keepdim=True)
        swamping = max(ABSORBING, torch.finfo(bias.dtype).min)  # In float16, its least value.
        is_swamped = (most <= swamping) & (most > -math.inf)
        lowered = most.where(is_swamped, 0)
        bias = (bias - lowered).expand(-1, -1, -1, keys)
        return Levelled(q.masked_fill(is_swamped.transpose(1, 2), 0), bias, lowered[..., 0].mT)

    def lse(self, lse: Tensor | None) -> Tensor | None:
        return None if lse is None else lse + self.lowered


def real_first(real: Tensor) -> Tensor | None:
    """For each row, its real columns and then its others. None if they are in that order."""
    if not (real[:, 1:] & ~real[:, :-1]).any():
        return None
    return (~real).argsort(dim=1, stable=True)


def reordered(bias: Tensor, order: Tensor | None) -> Tensor:
    """With its keys in the order that `real_first` gave."""
    return bias if order is None else bias.take_along_dim(order.to(bias.device)[:, None, None], 3)
