"""FlashAttention 3's functions, which upstream has in `flash_attn_interface`.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` only tune its kernels, so any value
gives the same result. `lse` is head-major, and -inf for a query that sees no key.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnd.compat import _flash, _flash_cache
from attnd.compat._common import TOKEN_MAJOR, check_layout, check_unused, unpack
from attnd.compat._flash import Window
from attnd.operators import Dense


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Tensors are [batch, tokens, heads, dim]. Returns `out`, or `out` and `lse`."""
    check_unused(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    op = Dense(scale=softmax_scale, softcap=softcap)
    window = Window.of(window_size, causal, attention_chunk)
    out, lse = _flash.attend(
        op, (q, k, v), window, lse=return_attn_probs, qv=qv, deterministic=deterministic
    )
    return out if lse is None else (out, lse.mT.contiguous())


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is [batch, tokens, 3, heads, dim], or has the heads of q, k and v along one axis."""
    if num_heads_q is None or qkv.ndim == 5:
        q, k, v = unpack("qkv", qkv, 5)
    else:
        check_layout(TOKEN_MAJOR, qkv=qkv)
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        if kv_heads < 1 or num_heads_q + 2 * kv_heads != qkv.shape[2]:
            raise ValueError(
                f"qkv has {qkv.shape[2]} heads, which aren't num_heads_q, {num_heads_q}, and then "
                "as many of k as of v."
            )
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    check_unused(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale,
        causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """For packed [tokens, heads, dim]. Only the first `seqused_` tokens of a sequence count."""
    check_unused(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    out, lse = _flash.attend(
        Dense(scale=softmax_scale, softcap=softcap),
        (q, k, v),
        Window.of(window_size, causal, attention_chunk),
        lse=return_attn_probs,
        qv=qv,
        deterministic=deterministic,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
    )
    return out if lse is None else (out, lse.mT.contiguous())


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As version 2's, but `q`, and the new `k` and `v`, may be packed.

    After `lse` come two empty tensors, which is what upstream gives when it splits no keys.
    """
    check_unused(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    out, lse = _flash_cache.attend(
        Dense(scale=softmax_scale, softcap=softcap),
        q,
        (k_cache, v_cache),
        (k, v),
        Window.of(window_size, causal, attention_chunk),
        rotary=(rotary_cos, rotary_sin, rotary_interleaved),
        cache_seqlens=cache_seqlens,
        rows=cache_batch_idx,
        leftpad=cache_leftpad,
        table=page_table,
        table_name="page_table",
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_seqlens=rotary_seqlens,
        max_seqlen_q=max_seqlen_q,
        qv=qv,
        lse=return_softmax_lse,
    )
    return out if lse is None else (out, lse.mT.contiguous(), lse.new_empty(0), lse.new_empty(0))
