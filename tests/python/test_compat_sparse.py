"""Liger's and FastVideo's functions."""

from functools import partial

import pytest
import torch

from agreement import assert_agree, assert_padding_is_idle, served  # noqa: F401
from attnd import compat
from oracle import attention

pytestmark = [pytest.mark.also_embedded, pytest.mark.usefixtures("served")]

SIZES = torch.tensor([64, 20, 41], dtype=torch.int32)
FILLED = (torch.arange(64) < SIZES[:, None]).flatten()


def tensors(*shape, names="qkv"):
    return {name: torch.randn(shape) for name in names}


def head_major(q, k, v, visible):
    out, lse = attention(*(x.transpose(1, 2) for x in (q, k, v)), visible)
    return out.transpose(1, 2), lse.mT


def spread(block_map, tokens=64):
    return block_map.repeat_interleave(tokens, -1).repeat_interleave(tokens, -2)


@pytest.mark.parametrize(("size", "dilation"), [(7, 1), (4, 1), (5, 3), (99, 2)])
def test_liger_neighborhood(size, dilation):
    apart = torch.arange(30) - torch.arange(30)[:, None]
    visible = (apart.abs() <= size // 2 * dilation) & (apart % dilation == 0)
    got, _ = assert_agree(
        lambda q, k, v: compat.liger_fused_neighborhood_attention(q, k, v, size, dilation, 0.5),
        lambda q, k, v: head_major(q * 0.5 * 8**0.5, k, v, visible)[0],
        tensors(2, 3, 30, 8),
    )
    assert got[0].is_contiguous()


@pytest.mark.parametrize("leading", [(2, 2), (2,)], ids=str)
def test_block_sparse(leading):
    block_map = (torch.rand(*leading, 3, 3) < 0.4) | torch.eye(3).bool()

    def plain(q, k, v):
        out, lse = head_major(q, k, v, spread(block_map) & FILLED)
        return out, lse.exp().log2()

    ours = partial(compat.block_sparse_attn, block_map=block_map.int(), variable_block_sizes=SIZES)
    assert_agree(ours, plain, tensors(2, 2, 192, 8))


@pytest.mark.parametrize("gate", [None, (2, 2, 128, 8), (2, 1, 1)], ids=str)
@pytest.mark.parametrize("block_size", [(4, 4, 4), 4, 64], ids=str)
def test_video_sparse(block_size, gate):
    query_sizes = torch.tensor([30, 64])

    def means(x, sizes):
        blocks = zip(x.double().split(64, 2), sizes, strict=True)
        return torch.stack([block[:, :, :size].mean(2) for block, size in blocks], 2)

    def plain(q, k, v, compress_attn_weight=1):
        scores = means(q, query_sizes) @ means(k, SIZES).mT / 8**0.5
        coarse = (scores.softmax(-1) @ means(v, SIZES)).repeat_interleave(64, 2)
        best_two = scores > scores.amin(-1, keepdim=True)
        return coarse * compress_attn_weight + head_major(q, k, v, spread(best_two) & FILLED)[0]

    def ours(q, k, v, **gate):
        return compat.video_sparse_attn(q, k, v, SIZES, query_sizes, 2, block_size, **gate)

    inputs = tensors(2, 2, 192, 8) | tensors(2, 2, 128, 8, names="q")
    assert_agree(ours, plain, inputs | ({"compress_attn_weight": torch.rand(gate)} if gate else {}))


@pytest.mark.parametrize("has_text", [False, True])
def test_sliding_tile(has_text):
    # Four tiles in a row. The first head's even window holds three, and moves inward at the ends.
    tiles = torch.stack([torch.tensor([[1, 1, 1, 0]] * 2 + [[0, 1, 1, 1]] * 2), torch.eye(4)])
    tokens = 4 * 384 + 9 * has_text
    visible = torch.ones(2, tokens, tokens, dtype=torch.bool)
    visible[:, :1536, :1536] = spread(tiles.bool(), 384)
    visible[..., 1536 + 5 :] = False
    windows = [(1, 1, 2), (3, 1, 1)]
    assert_agree(
        lambda q, k, v: compat.sliding_tile_attention(q, k, v, windows, 5, has_text, "6x8x32"),
        lambda q, k, v: head_major(q, k, v, visible)[0],
        tensors(1, 2, tokens, 4),
        gradients=has_text,
    )


@pytest.mark.parametrize(
    "options",
    [{"select_mode": "topk", "moba_topk": k} for k in (0, 1, 2, 50)]
    + [{"moba_topk": 1}, {"moba_topk": 1, "simsum_threshold": 0.7}],
    ids=str,
)
def test_moba(options):
    def picks(scores, own):
        ranked = [c for c in scores.argsort(descending=True).tolist() if c != own]
        if "select_mode" in options:
            return [own, *(ranked[: max(options["moba_topk"] - 1, 0)] or ranked)]
        shares, picked = scores - scores.min(), [own, ranked.pop(0)]
        while shares[picked].sum() < options.get("simsum_threshold", 0.25) * shares.sum():
            picked.append(ranked.pop(0))
        return picked

    def sequence(q, k, v):
        chunk = torch.arange(len(k)) // 4
        scores = torch.einsum("thd,chd->htc", q, torch.stack([x.mean(0) for x in k.split(4)]))
        visible = [
            torch.isin(chunk, torch.tensor(picks(row, token // 4)))
            for head in scores
            for token, row in enumerate(head)
        ]
        return attention(q[None], k[None], v[None], torch.stack(visible).view(2, len(q), -1))[0][0]

    def plain(q, k, v):
        return torch.cat([sequence(q[a:b], k[a:b], v[a:b]) for a, b in [(0, 18), (18, 40)]])

    packing = {"cu_seqlens": torch.tensor([0, 18, 40]), "max_seqlen": 22, "moba_chunk_size": 4}
    function = partial(compat.moba_attn_varlen, **packing, **options)
    assert_agree(function, plain, tensors(40, 2, 8))
    assert_padding_is_idle(function, tensors(40, 2, 8), dict.fromkeys("qkv", 5), axis=0)


def test_refusals():
    x = torch.ones(1, 2, 384, 8)
    moba = partial(compat.moba_attn_varlen, *[x[0]] * 3, torch.tensor([0, 2]), 2, 1, 1)
    with pytest.raises(NotImplementedError, match="threshold_type='overall'"):
        moba(threshold_type="overall")
    with pytest.raises(ValueError, match="select_mode is 'best'"):
        moba(select_mode="best")
    sta = partial(compat.sliding_tile_attention, x, x, x, [(1, 1, 1)] * 2, 0, False)
    for seq_shape in ("6x8x9", "6x8"):
        with pytest.raises(ValueError, match="whole tiles"):
            sta(seq_shape)
    with pytest.raises(ValueError, match="384 tokens, but a video of 30x48x80 has 115200"):
        sta()
    with pytest.raises(ValueError, match=r"must be \[batch, heads, tokens, dim\]"):
        compat.liger_fused_neighborhood_attention(x[0], x[0], x[0])
