"""The sparse attention of FastVideo's `fastvideo_kernel`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Size, Tensor

from attnd.compat import _common
from attnd.compat._call import Plan, attend, attend_head_major
from attnd.compat._common import HEAD_MAJOR, PACKED, check_layout
from attnd.operators import BlockSparse, Dense, Moba, Operator, SlidingTile, VideoSparse

_BLOCK_TOKENS = 64
_TILE = (6, 8, 8)


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Attends [batch, heads, tokens, dim] in the blocks of 64 that `block_map` marks.

    Also returns the [batch, heads, tokens] log-sum-exp, in base 2 as upstream's Triton kernel does.
    """
    check_layout(HEAD_MAJOR, q=q, k=k, v=v)
    op = BlockSparse(block_size=_BLOCK_TOKENS)
    result = attend_head_major(
        op, q, k, v, lse=True, block_map=block_map.bool(), block_sizes=variable_block_sizes
    )
    assert result.lse is not None
    return result.out, result.lse / math.log(2)


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = _BLOCK_TOKENS,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """VSA over [batch, heads, tokens, dim]. `block_size` is a block's three sides, or a cube's one.

    The default is 64 tokens. Upstream would cube that too, and then find no whole block.
    """
    check_layout(HEAD_MAJOR, q=q, k=k, v=v)
    if not isinstance(block_size, int):
        block_size = math.prod(block_size)
    elif block_size != _BLOCK_TOKENS:
        block_size **= 3
    if (gate := compress_attn_weight) is not None:
        gate = _common.broadcast("compress_attn_weight", gate.to(q.dtype), *q.shape[:3], v.shape[3])
        gate = gate.transpose(1, 2)
    op = VideoSparse(top_k=topk, block_size=block_size)
    sizes = {"block_sizes": variable_block_sizes, "query_block_sizes": q_variable_block_sizes}
    return attend_head_major(op, q, k, v, lse=False, gate=gate, **sizes).out


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Sequence[Sequence[int]],
    text_length: int,
    has_text: bool = True,
    seq_shape: str = "30x48x80",
) -> Tensor:
    """STA over [batch, heads, tokens, dim]: a video in tiles of 6 by 8 by 8, then any text.

    `window_size` has each head's window, in tiles. `seq_shape` may be any whole number of tiles.
    """
    check_layout(HEAD_MAJOR, q=q, k=k, v=v)
    grid = _grid(seq_shape)
    video = math.prod(grid) * math.prod(_TILE)
    if not has_text and q.shape[2] != video:
        raise ValueError(f"q has {q.shape[2]} tokens, but a video of {seq_shape} has {video}.")
    op = SlidingTile(
        tile_tokens=math.prod(_TILE),
        grid=grid,
        # Upstream reaches size // 2 tiles each way, so an even size sees one more.
        windows=[[int(size) | 1 for size in window] for window in window_size],
        text_tokens=int(text_length) if has_text else 0,
    )
    return attend_head_major(op, q, k, v).out


def moba_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    moba_chunk_size: int,
    moba_topk: int,
    select_mode: str = "threshold",
    simsum_threshold: float = 0.25,
    threshold_type: str = "query_head",
) -> Tensor:
    """VMoBA over packed [tokens, heads, dim]. `select_mode` is "threshold" or "topk"."""
    check_layout(PACKED, q=q, k=k, v=v)
    if threshold_type != "query_head":
        _common.refuse(
            f"threshold_type={threshold_type!r}", "Each query ranks its own: pass 'query_head'."
        )
    op: Operator
    if select_mode == "threshold":
        op = Moba(chunk_tokens=moba_chunk_size, threshold=simsum_threshold)
    elif select_mode == "topk":
        # When no query picks a chunk but its own, upstream attends the whole sequence.
        op = Dense() if moba_topk in (0, 1) else Moba(chunk_tokens=moba_chunk_size, top_k=moba_topk)
    else:
        raise ValueError(f"select_mode is {select_mode!r}, but must be 'threshold' or 'topk'.")
    _common.check_pair(k, v, 0)
    layout = {"cu_seqlens": cu_seqlens, "longest": max_seqlen}
    return attend(op, q[None], k[None], v[None], _plan_packed, layout).out.squeeze(0)


def _plan_packed(op: Operator, q: Size, k: Size, cu_seqlens: Tensor, longest: int) -> Plan:
    offsets = _common.offsets("cu_seqlens", cu_seqlens, q[1], longest)
    used = slice(int(offsets[-1]))
    return Plan(op, {"cu_seqlens": offsets}, used, used)


def _grid(seq_shape: str) -> list[int]:
    sides = seq_shape.split("x")
    if len(sides) == len(_TILE) and all(side.isdecimal() for side in sides):
        tiles = [divmod(int(side), tile) for side, tile in zip(sides, _TILE, strict=True)]
        if not any(rest for _, rest in tiles):
            return [count for count, _ in tiles]
    raise ValueError(
        f"seq_shape is {seq_shape!r}, but must be frames, height and width in whole tiles of "
        f"{_TILE}, such as '30x48x80'."
    )
