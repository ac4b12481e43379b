"""FlashAttention 2's functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from attnd.compat import _flash, _flash_cache
from attnd.compat._common import unpack
from attnd.compat._flash import Window
from attnd.operators import Dense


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
    tensor in place of the probabilities, which FlashAttention gives only to test its dropout.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend((q, k, v), *options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`. `kv` is [batch, tokens, 2, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend((q, *unpack("kv", kv, 5)), *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`. `qkv` is [batch, tokens, 3, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(unpack("qkv", qkv, 5), *options, return_attn_probs)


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
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(
        (q, k, v),
        *options,
        return_attn_probs,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        table=block_table,
        table_name="block_table",
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
) -> Any:
    """As `flash_attn_varlen_func`. `kv` is [tokens, 2, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    k, v = unpack("kv", kv, 4)
    arguments = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options
    return flash_attn_varlen_func(*arguments, return_attn_probs=return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`. `qkv` is [tokens, 3, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    q, k, v = unpack("qkv", qkv, 4)
    arguments = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options
    return flash_attn_varlen_func(*arguments, return_attn_probs=return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any `k` and `v` into the caches at `cache_seqlens`, and attends all that they hold.

    The caches are [batch, tokens, heads, dim], or with `block_table`, pages. It has no gradient.
    """
    out, lse = _flash_cache.attend(
        Dense(scale=softmax_scale, softcap=softcap),
        q,
        (k_cache, v_cache),
        (k, v),
        Window.of(window_size, causal),
        rotary=(rotary_cos, rotary_sin, rotary_interleaved),
        cache_seqlens=cache_seqlens,
        rows=cache_batch_idx,
        leftpad=cache_leftpad,
        table=block_table,
        table_name="block_table",
        alibi_slopes=alibi_slopes,
        lse=return_softmax_lse,
    )
    return out if lse is None else (out, _as_version_2(lse))


def _attend(
    qkv: Any,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int | None],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    **layout: Any,
) -> Any:
    _check_version_2(dropout_p, softmax_scale, causal)
    op = Dense(scale=softmax_scale, softcap=softcap, dropout=float(dropout_p))
    window, layout = Window.of(window_size, causal), layout | {"alibi_slopes": alibi_slopes}
    out, lse = _flash.attend(
        op, qkv, window, lse=return_attn_probs, deterministic=deterministic, **layout
    )
    return out if lse is None else (out, _as_version_2(lse), out.new_empty(0))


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
        "written for version 3 or 4, import it from attnd.compat.flash_attn_3 or flash_attn_4."
    )


def _is_number(x: object) -> bool:
    if isinstance(x, Tensor):
        return x.ndim == 0 and x.is_floating_point()
    return isinstance(x, int | float | np.integer | np.floating)


def _as_version_2(lse: Tensor) -> Tensor:
    """Head-major, with +inf for a query that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf).mT.contiguous()
