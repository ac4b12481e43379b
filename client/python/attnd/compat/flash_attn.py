"""FlashAttention 2's `flash_attn_func` and `flash_attn_varlen_func`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from attnd._core._pytorch import needs_autograd, untraced
from attnd.compat import _common
from attnd.compat._common import PACKED, TOKEN_MAJOR, check_layout, refuse
from attnd.operators import Dense


@untraced
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Tensors are [batch, tokens, heads, dim], and the queries are the last tokens.

    Returns `out`, or with `return_attn_probs` also `lse`, [batch, heads, tokens], and an empty
    tensor, which is all that FlashAttention gives of the probabilities without dropout.
    """
    check_layout(TOKEN_MAJOR, q=q, k=k, v=v)
    _check_version_2(dropout_p, softmax_scale, causal)
    _check_options((q, k, v), dropout_p, alibi_slopes, deterministic)
    offsets = np.array([0, q.shape[1]]), np.array([0, k.shape[1]])
    op, ranges = _window(window_size, causal, softmax_scale, softcap, offsets, len(q))
    result = _common.attend(op, q, k, v, key_ranges=ranges, return_lse=bool(return_attn_probs))
    return _returned(result.out, result.lse)


@untraced
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """As `flash_attn_func`, for packed [tokens, heads, dim]. `lse` is [heads, tokens].

    Tokens after the last offset are padding, with zeros for `out` and for their gradients.
    With `block_table`, [sequences, pages], `k` and `v` are [pages, page tokens, heads, dim].
    """
    _check_version_2(dropout_p, softmax_scale, causal)
    check_layout(PACKED, q=q)
    check_layout(PACKED if block_table is None else ("pages", *PACKED), k=k, v=v)
    _check_options((q, k, v), dropout_p, alibi_slopes, deterministic)
    of_q = _common.offsets("cu_seqlens_q", cu_seqlens_q, len(q), max_seqlen_q)
    keys = len(k) if block_table is None else None
    of_k = _common.offsets("cu_seqlens_k", cu_seqlens_k, keys, max_seqlen_k)
    if len(of_q) != len(of_k):
        raise ValueError(f"cu_seqlens_q has {len(of_q)} offsets, but cu_seqlens_k {len(of_k)}.")
    if block_table is not None:
        where = _paged(block_table, of_k, k.shape[1])
        k, v = k[where], v[where]
    op, ranges = _window(window_size, causal, softmax_scale, softcap, (of_q, of_k), 1)
    # The server takes no ranges with offsets, but they keep the sequences apart by themselves.
    cuts = {"cu_seqlens": of_q, "cu_seqlens_k": of_k} if ranges is None else {"key_ranges": ranges}
    return _returned(
        *_common.attend_packed(
            op, q, k, v, of_q[-1], of_k[-1], return_lse=bool(return_attn_probs), **cuts
        )
    )


def _check_version_2(dropout_p: Any, softmax_scale: object, causal: object) -> None:
    """Versions 3 and 4 have other arguments in these places, which their types give away."""
    if not (_is_number(dropout_p) and 0 <= dropout_p <= 1):
        problem = f"dropout_p is {dropout_p!r}, but must be a number from 0 to 1"
    elif isinstance(softmax_scale, bool) or not (
        softmax_scale is None or _is_number(softmax_scale)
    ):
        problem = f"softmax_scale is {softmax_scale!r}, but must be a number or None"
    elif isinstance(causal, float | Sequence):
        problem = f"causal is {causal!r}, but must be a bool"
    else:
        return
    raise TypeError(
        f"{problem}. This function has FlashAttention 2's order of arguments. If the call is "
        "written for version 3 or 4, pass all but q, k and v by name."
    )


def _is_number(x: object) -> bool:
    if isinstance(x, Tensor):
        return x.ndim == 0 and x.is_floating_point()
    return isinstance(x, numbers.Real)


def _check_options(
    qkv: Sequence[Tensor], dropout_p: float, alibi_slopes: Tensor | None, deterministic: bool
) -> None:
    _common.check_no_dropout(dropout_p)
    if alibi_slopes is not None:
        refuse("alibi_slopes", "It adds no bias to the scores.")
    if deterministic and needs_autograd(qkv):
        refuse(
            "deterministic=True for inputs that require a gradient",
            "Its forward pass always is, but a gradient's last bits may vary: pass False.",
        )


def _window(
    window_size: Sequence[int | None],
    causal: bool,
    scale: float | None,
    softcap: float,
    offsets: tuple[npt.NDArray[Any], npt.NDArray[Any]],
    batch: int,
) -> tuple[Dense, npt.NDArray[Any] | None]:
    """The operator, and `key_ranges` if it can't describe the window by itself."""
    of_q, of_k = offsets
    everything = int(max(of_q[-1], of_k[-1]))
    left, right = (
        int(side) if side is not None and 0 <= side < everything else everything
        for side in window_size
    )
    if causal or right == 0:
        window = left + 1 if left < everything else 0
        return Dense(causal=True, window=window, scale=scale, softcap=softcap), None
    op = Dense(scale=scale, softcap=softcap)
    if left == right == everything:
        return op, None
    sequence, place = _tokens(of_q)
    first, end = of_k[sequence], of_k[sequence + 1]
    own = end - np.diff(of_q)[sequence] + place
    ranges = np.stack([own - left, own + right + 1], -1).clip(first[:, None], end[:, None])
    return op, np.broadcast_to(ranges[:, None], (batch, len(ranges), 1, 2))


def _tokens(offsets: npt.NDArray[Any]) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    """Each packed token's sequence, and its place in that."""
    sequence = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return sequence, np.arange(len(sequence)) - offsets[sequence]


def _paged(block_table: Tensor, offsets: npt.NDArray[Any], size: int) -> tuple[Tensor, Tensor]:
    """Each packed key's page, and its slot in that."""
    needed = [len(offsets) - 1, -(-int(np.diff(offsets).max(initial=0)) // size)]
    if block_table.ndim != 2 or len(block_table) != needed[0] or block_table.shape[1] < needed[1]:
        raise ValueError(f"block_table is {list(block_table.shape)}, but the keys need {needed}.")
    sequence, place = (torch.as_tensor(x, device=block_table.device) for x in _tokens(offsets))
    return block_table[sequence, place // size], place % size


def _returned(out: Tensor, lse: Tensor | None) -> Any:
    if lse is None:
        return out
    # FlashAttention marks a query that sees no key with +inf.
    return out, lse.masked_fill(lse == -math.inf, math.inf).mT.contiguous(), out.new_empty(0)
