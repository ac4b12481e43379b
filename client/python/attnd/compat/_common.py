"""The call that the functions end in, and the checks that they share."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from attnd._core._arrays import as_int32
from attnd.compat._client import get_client
from attnd.operators import Operator
from attnd.result import Result

TOKEN_MAJOR = ("batch", "tokens", "heads", "dim")
HEAD_MAJOR = ("batch", "heads", "tokens", "dim")
PACKED = ("tokens", "heads", "dim")


def refuse(what: str, way_out: str) -> NoReturn:
    raise NotImplementedError(f"attnd can't honour {what}. {way_out}")


def check_no_dropout(dropout_p: float) -> None:
    if dropout_p:
        refuse(f"dropout_p={dropout_p}", "It has no dropout: pass 0.")


def check_layout(axes: tuple[str, ...], **tensors: object) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a PyTorch tensor.")
        if x.ndim != len(axes):
            raise ValueError(f"{name} is {list(x.shape)}, but must be [{', '.join(axes)}].")


def broadcast(name: str, x: Tensor, *shape: int) -> Tensor:
    try:
        return x.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"{name} is {list(x.shape)}, which doesn't broadcast to {list(shape)}."
        ) from None


def offsets(
    name: str, given: Tensor, tokens: int | None, longest: int | None = None
) -> npt.NDArray[np.int64]:
    """Checks that the sequences fit in `tokens` and none is over `longest`, if those are known.

    Any tokens after the last offset are padding.
    """
    cuts = as_int32(name, given).astype(np.int64)
    if cuts.ndim != 1 or not cuts.size or cuts[0] or (np.diff(cuts) < 0).any():
        raise ValueError(f"{name} is {cuts}, but must be a list of offsets that rise from 0.")
    if tokens is not None and cuts[-1] > tokens:
        raise ValueError(f"{name} ends at {cuts[-1]}, but there are {tokens} tokens.")
    if longest is not None and (length := np.diff(cuts).max(initial=0)) > int(longest):
        raise ValueError(f"{name} has a sequence of {length}, but its max_seqlen is {longest}.")
    return cuts


def padded(x: Tensor, tokens: int, value: float = 0.0) -> Tensor:
    """[batch, tokens, ...] filled up to so many tokens."""
    if x.shape[1] == tokens:
        return x
    return torch.cat([x, x.new_full((len(x), tokens - x.shape[1], *x.shape[2:]), value)], 1)


def attend_packed(
    op: Operator, q: Tensor, k: Tensor, v: Tensor, queries: int, keys: int, **more: Any
) -> tuple[Tensor, Tensor | None]:
    """`out` and `lse` for [tokens, heads, dim], of which the first `queries` and `keys` count.

    The rest is padding. It sees nothing, and is never sent, so its gradients are zeros.
    """
    if len(k) != len(v):
        raise ValueError(f"k has {len(k)} tokens, but v has {len(v)}.")
    result = attend(op, q[None, :queries], k[None, :keys], v[None, :keys], **more)
    lse = None if result.lse is None else padded(result.lse, len(q), -math.inf).squeeze(0)
    return padded(result.out, len(q)).squeeze(0), lse


def attend(op: Operator, q: Tensor, k: Tensor, v: Tensor, **more: Any) -> Result[Tensor]:
    """`Client.forward` in the tensors' own type: only PyTorch's own function obeys autocast."""
    with torch.autocast(q.device.type, enabled=False):
        return get_client().forward(op, q, k, v, **more)


def attend_head_major(op: Operator, q: Tensor, k: Tensor, v: Tensor, **more: Any) -> Result[Tensor]:
    """`out` and `lse` are head-major too, and contiguous, so that callers may `view` them."""
    result = attend(op, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **more)
    lse = None if result.lse is None else result.lse.transpose(1, 2).contiguous()
    return dataclasses.replace(result, out=result.out.transpose(1, 2).contiguous(), lse=lse)
