"""FlashAttention 4's functions, which upstream has in `flash_attn.cute`.

Each returns `out` and `lse`, which is None unless it is asked for or an input requires a gradient.
It is head-major, or with `qv` token-major. Arguments that only tune the kernels, or that only a
`score_mod` or `mask_mod` would read, can't change a result.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from attnd.compat import _flash
from attnd.compat._common import check_unused
from attnd.compat._flash import Window
from attnd.operators import Dense


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: object = None,
    score_mod_bwd: object = None,
    mask_mod: object = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    block_sparse_tensors: object = None,
    block_sparse_tensors_bwd: object = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Tensors are [batch, tokens, heads, dim]. `learnable_sink` has a score for each head."""
    check_unused(block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        qv,
        gather_kv_indices=gather_kv_indices,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        learnable_sink=learnable_sink,
        softcap=softcap,
        deterministic=deterministic,
        score_mod=score_mod,
        score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        return_lse=return_lse,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: object = None,
    score_mod_bwd: object = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """A side with offsets is packed, [tokens, heads, dim]. With `page_table`, k and v are pages."""
    check_unused(
        gather_kv_indices=gather_kv_indices,
        score_mod=score_mod,
        score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
    )
    floats = q, k, v, qv, learnable_sink
    return_lse = return_lse or any(isinstance(x, Tensor) and x.requires_grad for x in floats)
    out, lse = _flash.attend(
        Dense(scale=softmax_scale, softcap=softcap),
        (q, k, v),
        _window(window_size, causal),
        lse=return_lse or learnable_sink is not None,
        qv=qv,
        deterministic=deterministic,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        table=page_table,
    )
    if learnable_sink is not None:  # It is the score of one more key, whose value is zero.
        if learnable_sink.shape != lse.shape[-1:]:
            raise ValueError(
                f"learnable_sink is {list(learnable_sink.shape)}, but q has {lse.shape[-1]} heads."
            )
        sink = learnable_sink.float()
        out = (out * (lse - sink).sigmoid()[..., None]).to(out.dtype)
        lse = torch.logaddexp(lse, sink)
    if not return_lse:
        return out, None
    return out, lse.mT.contiguous() if qv is None else lse


def _window(window_size: Sequence[int | None], causal: bool) -> Window:
    """Only None is open here. A negative side moves the window, unless that leaves it empty."""
    left, right = window_size[0], 0 if causal else window_size[1]
    if left is not None and right is not None and left + right < 0:
        return Window(None, 0 if causal else None)
    return Window(left, right)
