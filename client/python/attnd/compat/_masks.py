"""A mask of queries by keys, in the forms that the server takes."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

# Models write -inf as their type's least value, as -1e9, or as -1e4, which is this in bfloat16.
HIDING = -9984.0
# Added to this or less in float32, any usual score is rounded away.
ABSORBING = -(2.0**29)
_MOST_SPANS = 2


def unexpanded(mask: Tensor) -> Tensor:
    """Undoes `expand`, so that no work is done for each copy."""
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def only_hides(mask: Tensor) -> bool:
    """Whether an additive mask says no more than which keys each query sees."""
    # One row gives most biases away, and spares several passes over the whole.
    for part in (mask[(-1,) * (mask.ndim - 1)], mask):
        most = part.amax(-1, keepdim=True)
        if not ((part == most) | (part == -math.inf) | (part - most <= HIDING)).all():
            return False
    return True


def from_additive(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The keys that each query sees, and the queries that weigh theirs equally.

    The mask `only_hides`.
    A softmax ignores what is added to a whole row. So where a finite number hides every key,
    PyTorch attends them all, and equally if that number swamps the scores.
    """
    most = mask.amax(-1, keepdim=True)
    return (mask == most) & (most > -math.inf), most <= ABSORBING


def key_ranges(visible: Tensor) -> Tensor | None:
    """[..., keys] as [..., 1 or 2, 2] spans, or None if a row has more than that."""
    edges = functional.pad(visible, (1, 0)) != functional.pad(visible, (0, 1))
    counts = edges.sum(-1, keepdim=True, dtype=torch.int32)
    spans = max(1, int(counts.max()) // 2)
    if spans > _MOST_SPANS:
        return None
    used = torch.arange(2 * spans, device=visible.device) < counts
    bounds = torch.zeros_like(used, dtype=torch.int64).masked_scatter(used, edges.nonzero()[:, -1])
    return bounds.view(*used.shape[:-1], spans, 2)
