"""The attention functions of other packages, with their signatures and layouts, computed by attnd.

    from attnd.compat import scaled_dot_product_attention

They take PyTorch tensors and are differentiable. They call the server at $ATTND_ADDRESS, unless
`set_client` names another. An argument that attnd can't honour is a NotImplementedError.
"""

from attnd.compat._client import get_client, set_client
from attnd.compat.fast_attn_kernels import LinearAttention, linear_attention
from attnd.compat.fastvideo import (
    block_sparse_attn,
    moba_attn_varlen,
    sliding_tile_attention,
    video_sparse_attn,
)
from attnd.compat.fla import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    chunk_gla,
    chunk_kda,
    chunk_simple_gla,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gla,
    fused_recurrent_kda,
    fused_recurrent_simple_gla,
)
from attnd.compat.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from attnd.compat.liger import liger_fused_neighborhood_attention
from attnd.compat.natten import na1d, na2d, na3d
from attnd.compat.pytorch import scaled_dot_product_attention

__all__ = [
    "LinearAttention",
    "block_sparse_attn",
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_simple_gla",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_simple_gla",
    "get_client",
    "liger_fused_neighborhood_attention",
    "linear_attention",
    "moba_attn_varlen",
    "na1d",
    "na2d",
    "na3d",
    "scaled_dot_product_attention",
    "set_client",
    "sliding_tile_attention",
    "video_sparse_attn",
]
