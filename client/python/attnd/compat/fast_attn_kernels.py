"""fast-attn-kernels' `linear_attention` and `LinearAttention`."""

from __future__ import annotations

from torch import Tensor, nn

from attnd.compat._call import attend_head_major
from attnd.compat._common import HEAD_MAJOR, check_layout
from attnd.operators import Linear


def linear_attention(q: Tensor, k: Tensor, v: Tensor, chunk_size: int = 64) -> Tensor:
    """Causal and normalised, over [batch, heads, tokens, dim]. Any `chunk_size` gives the same.

    As upstream, tensors on the CPU are computed and returned in float32.
    """
    check_layout(HEAD_MAJOR, q=q, k=k, v=v)
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}, but must be at least 1.")
    if q.is_cpu:
        q, k, v = q.float(), k.float(), v.float()
    return attend_head_major(Linear(), q, k, v).out


class LinearAttention(nn.Module):
    """Self-attention over [batch, tokens, dim]. It loads upstream's checkpoints."""

    def __init__(
        self, dim: int, num_heads: int, chunk_size: int = 64, qkv_bias: bool = False
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"num_heads is {num_heads}, but must divide dim, which is {dim}.")
        self.num_heads, self.head_dim, self.chunk_size = num_heads, dim // num_heads, chunk_size
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(dim, dim, bias=qkv_bias) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        check_layout(("batch", "tokens", "dim"), x=x)
        q, k, v = (
            project(x).unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        heads = linear_attention(q, k, v, self.chunk_size).to(q.dtype)
        out: Tensor = self.out_proj(heads.transpose(1, 2).flatten(2))
        return out
