"""Liger Kernel's `liger_fused_neighborhood_attention`."""

from __future__ import annotations

from torch import Tensor

from attnd.compat._call import attend_head_major
from attnd.compat._common import HEAD_MAJOR, check_layout
from attnd.operators import Neighborhood


def liger_fused_neighborhood_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int = 7,
    dilation: int = 1,
    scale: float | None = None,
) -> Tensor:
    """Tensors are [batch, heads, tokens, dim]. A query sees `kernel_size // 2` keys each way."""
    check_layout(HEAD_MAJOR, query=query, key=key, value=value)
    op = Neighborhood(size=[kernel_size | 1], dilation=[dilation], scale=scale)
    return attend_head_major(op, query, key, value).out
