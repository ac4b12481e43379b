import itertools
import math
from functools import partial

import pytest
import torch

from agreement import assert_agree, assert_padding_is_idle, served  # noqa: F401
from attnd import compat
from attnd.compat import flash_attn_func, flash_attn_varlen_func
from oracle import attention, qkv

pytestmark = [pytest.mark.also_embedded, pytest.mark.usefixtures("served")]

OF_Q, OF_K = (torch.tensor(x, dtype=torch.int32) for x in ([0, 4, 4, 13, 16], [0, 9, 11, 20, 22]))
PACKING = {"cu_seqlens_q": OF_Q, "cu_seqlens_k": OF_K, "max_seqlen_q": 9, "max_seqlen_k": 9}
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.7, "softcap": 1.5},
    {"causal": True, "window_size": (3, 5)},
    {"window_size": (3, 0)},
    {"window_size": (2, 1), "softcap": 1.5},
    {"window_size": (2, -1)},
    {"window_size": (-1, 2)},
    {"window_size": (2**31 - 1, 2**31 - 1), "causal": True},
]


def plain(q, k, v, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=0, slopes=None):
    """`out`, and a head-major `lse`."""
    left, right = (math.inf if side < 0 else side for side in window_size)
    ahead = torch.arange(k.shape[1]) - torch.arange(-q.shape[1], 0)[:, None] - k.shape[1]
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    blind = ~visible.any(1)
    bias = 0 if slopes is None else -slopes[..., None, None] * ahead.abs()
    out, lse = attention(
        q, k, v, visible | blind[:, None], scale=softmax_scale, softcap=softcap, bias=bias
    )
    return out * ~blind[:, None, None], lse.mT.masked_fill(blind, math.inf)


def plain_packed(q, k, v, slopes=None, **options):
    bounds = zip(itertools.pairwise(OF_Q), itertools.pairwise(OF_K), strict=True)
    each = [None] * 4 if slopes is None else slopes.expand(4, 4)
    parts = [
        plain(q[None, a:b], k[None, c:d], v[None, c:d], slopes=own, **options)
        for ((a, b), (c, d)), own in zip(bounds, each, strict=True)
    ]
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]


def batched(queries=12, keys=20):
    return dict(zip("qkv", qkv(queries, keys, batch=2, dim=8), strict=True))


def packed():
    return {name: x[0] for name, x in batched(16, 22).items()}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("lengths", [(12, 20), (20, 12), None], ids=str)
def test_results_gradients_and_lse(lengths, options):
    if lengths:
        inputs, ours, theirs = batched(*lengths), flash_attn_func, plain
    else:
        inputs, ours, theirs = packed(), partial(flash_attn_varlen_func, **PACKING), plain_packed
    assert_agree(partial(ours, **options), lambda **x: theirs(**x, **options)[0], inputs)
    _, lse, probabilities = ours(**inputs, **options, return_attn_probs=True, deterministic=True)
    torch.testing.assert_close(lse, theirs(**inputs, **options)[1].float())
    assert lse.is_contiguous()
    assert probabilities.shape == (0,)


@pytest.mark.parametrize("options", OPTIONS[:5], ids=str)
@pytest.mark.parametrize("for_each_row", [False, True])
def test_alibi(for_each_row, options):
    for rows, inputs, ours, theirs in (
        (2, batched(), flash_attn_func, plain),
        (4, packed(), partial(flash_attn_varlen_func, **PACKING), plain_packed),
    ):
        slopes = torch.rand((rows, 4) if for_each_row else 4)
        want = partial(theirs, slopes=slopes, **options)
        assert_agree(
            partial(ours, alibi_slopes=slopes, **options), lambda f=want, **x: f(**x)[0], inputs
        )


def test_alibi_with_the_callers_cache():
    (q, k, v), slopes = batched(1).values(), torch.rand(2, 4)
    lengths = torch.tensor([20, 7], dtype=torch.int32)
    out = compat.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, alibi_slopes=slopes)
    want = plain(q[1:], k[1:, :7], v[1:, :7], slopes=slopes[1])[0]
    torch.testing.assert_close(out[1:], want.float())


def test_dropout_keeps_the_mean():
    inputs = batched(64, 64) | {"v": torch.ones(2, 64, 2, 8)}
    out = flash_attn_func(**inputs, dropout_p=0.2)
    assert abs(out.mean() - 1) < 0.03 < out.std()


@pytest.mark.parametrize("options", OPTIONS[:5], ids=str)
def test_tokens_after_the_last_offset_are_padding(options):
    function = partial(flash_attn_varlen_func, **PACKING, **options)
    assert_padding_is_idle(function, packed(), {"q": 5, "k": 2, "v": 2}, axis=0)
    inputs = packed() | {"q": torch.randn(19, 4, 8)}
    lse = function(**inputs, return_attn_probs=True)[1]
    assert lse[:, 16:].equal(torch.full((4, 3), math.inf))


def test_nothing_but_padding():
    none, inputs = OF_Q[:2] * 0, {name: x.requires_grad_() for name, x in packed().items()}
    out = flash_attn_varlen_func(*inputs.values(), none, none, 0, 0)
    assert out.equal(torch.zeros(16, 4, 8))
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), [*inputs.values()]))


@pytest.mark.parametrize(
    ("varlen", "rest"),
    [
        (False, (None, True)),  # Version 3: softmax_scale and causal.
        (False, (0.3, False)),
        (False, (0.0, True)),
        (False, (None, None, 0.3, True)),  # Version 4: qv and gather_kv_indices come first.
        (False, (None, True, (3, 0))),
        (True, (OF_Q, OF_K, 9, 9, None, None, 0.3, True)),  # Version 3: seqused_q and seqused_k.
        (True, (OF_Q, OF_K, 9, 9, torch.tensor([0]))),
        (True, (None, OF_Q, OF_K, 9, 9)),  # Version 4: qv comes before the offsets.
    ],
)
def test_the_arguments_of_later_versions_are_not_misread(varlen, rest):
    function, inputs = (
        (flash_attn_varlen_func, packed()) if varlen else (flash_attn_func, batched())
    )
    with pytest.raises(TypeError, match="FlashAttention 2's order"):
        function(*inputs.values(), *rest)


def test_version_2_by_position_and_version_4s_open_window():
    inputs = batched()
    want = flash_attn_func(**inputs, softmax_scale=0.3, window_size=(-1, 2))
    assert flash_attn_func(*inputs.values(), 0, 0.3, False, (None, 2)).equal(want)


def test_paged_keys():
    inputs, table = packed(), torch.randperm(12).view(4, 3).int()
    want = flash_attn_varlen_func(**inputs, **PACKING, causal=True)
    for name in "kv":
        pages = torch.full((12, 4, 2, 8), math.nan)
        for row, sequence in zip(table, inputs[name].split(OF_K.diff().tolist()), strict=True):
            for page, piece in zip(row, sequence.split(4), strict=False):
                pages[page, : len(piece)] = piece
        inputs[name] = pages
    assert flash_attn_varlen_func(**inputs, **PACKING, causal=True, block_table=table).equal(want)
    with pytest.raises(ValueError, match=r"block_table is \[4, 2\], but the keys need \[4, 3\]"):
        flash_attn_varlen_func(**inputs, **PACKING, block_table=table[:, :2])
    with pytest.raises(ValueError, match="block_table names the page -1, but there are 12"):
        flash_attn_varlen_func(**inputs, **PACKING, block_table=table * 0 - 1)


def test_the_packed_functions():
    options = (0, 0.7, False, (2, 1), 1.5, None, False, True)
    qkv, q = torch.randn(2, 22, 3, 2, 8), torch.randn(2, 16, 4, 8)
    kv, both, own = qkv[:, :, 1:], (*PACKING.values(), *options), (OF_K, OF_K, 9, 9, *options)
    for got, want in [
        (
            compat.flash_attn_qkvpacked_func(qkv, *options),
            flash_attn_func(*qkv.unbind(2), *options),
        ),
        (
            compat.flash_attn_kvpacked_func(q, kv, *options),
            flash_attn_func(q, *kv.unbind(2), *options),
        ),
        (
            compat.flash_attn_varlen_qkvpacked_func(qkv[0], OF_K, 9, *options),
            flash_attn_varlen_func(*qkv[0].unbind(1), *own),
        ),
        (
            compat.flash_attn_varlen_kvpacked_func(q[0], kv[0], *both),
            flash_attn_varlen_func(q[0], *kv[0].unbind(1), *both),
        ),
    ]:
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"must be \[batch, tokens, 3, heads, dim\]"):
        compat.flash_attn_qkvpacked_func(kv)


def test_autocast_changes_nothing():
    inputs = {name: x.half() for name, x in batched().items()}
    want = flash_attn_func(**inputs)
    with torch.autocast("cpu"):
        torch.testing.assert_close(flash_attn_func(**inputs), want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"must be float32 \[4\] or \[4, 4\]"),
        ({"alibi_slopes": torch.ones(4).requires_grad_()}, NotImplementedError, "detach"),
        ({"max_seqlen_k": 8}, ValueError, "cu_seqlens_k has a sequence of 9"),
        ({"cu_seqlens_q": OF_Q + OF_Q // 16}, ValueError, "ends at 17, but there are 16"),
        ({"v": torch.zeros(23, 2, 8)}, ValueError, "k has 22 tokens, but v has 23"),
        ({"cu_seqlens_q": OF_Q.flip(0)}, ValueError, "rise from 0"),
        ({"cu_seqlens_q": OF_Q.unique()}, ValueError, "q has 3 sequences, but k has 4"),
        ({"q": torch.zeros(1, 16, 4, 8)}, ValueError, r"must be \[tokens, heads, dim\]"),
    ],
)
def test_refusals(change, kind, words):
    inputs = {name: x.requires_grad_() for name, x in packed().items()}
    with pytest.raises(kind, match=words):
        flash_attn_varlen_func(**inputs | PACKING | change, window_size=(2, 2))
