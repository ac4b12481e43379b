"""FlashAttention 3's and 4's functions, and the caches of versions 2 and 3."""

import math
from functools import partial

import pytest
import torch

from agreement import assert_agree, served  # noqa: F401
from attnd.compat import flash_attn_3, flash_attn_4, flash_attn_with_kvcache
from oracle import attention, qkv

pytestmark = [pytest.mark.also_embedded, pytest.mark.usefixtures("served")]

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_dtype=False)
LENGTHS = torch.tensor([5, 0, 9], dtype=torch.int32)


def plain(q, k, v, left=math.inf, right=math.inf, chunk=0, qv=None, sink=None, **scores):
    """`out` and a token-major `lse`."""
    own, key = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None], torch.arange(k.shape[1])
    visible = (key >= own - left) & (key <= own + right)
    if chunk:
        visible &= key // chunk == own // chunk
    if qv is not None:
        q, k = torch.cat([q, qv], 3), torch.cat([k, v], 3)
    blind = ~visible.any(1)[:, None]
    out, lse = attention(q, k, v, visible | blind, **scores)
    out, lse = out * ~blind[..., None], lse.masked_fill(blind, -math.inf)
    if sink is None:
        return out, lse
    total = lse.exp() + sink.exp()
    return out * (lse.exp() / total)[..., None], total.log()


def batched(queries=7, keys=12, **more):
    inputs = dict(zip("qkv", qkv(queries, keys, batch=3, dim=8), strict=True))
    return inputs | {name: torch.randn(shape) for name, shape in more.items()}


@pytest.mark.parametrize(
    ("rest", "rule"),
    [
        ((0.3, True), {"scale": 0.3, "right": 0}),
        ((None, False, *[None] * 4, (2, -1), 0, 1.5), {"left": 2, "softcap": 1.5}),
        ((None, False, *[None] * 4, (-1, -1), 4), {"chunk": 4}),
        ((None, True, *[None] * 4, (1, 3), 5, 0.0, 2, True), {"left": 1, "right": 0, "chunk": 5}),
    ],
    ids=str,
)
@pytest.mark.parametrize("lengths", [(7, 12), (12, 7)], ids=str)
def test_version_3_by_position(lengths, rest, rule):
    inputs = batched(*lengths)
    assert_agree(
        lambda q, k, v: flash_attn_3.flash_attn_func(q, k, v, *rest),
        lambda **x: plain(**x, **rule)[0],
        inputs,
    )
    _, lse = flash_attn_3.flash_attn_func(*inputs.values(), *rest, return_attn_probs=True)
    close(lse, plain(**inputs, **rule)[1].mT)


def test_version_3_with_all_heads_in_one_axis():
    inputs = batched(7, 7)
    joined = torch.cat([*inputs.values()], 2)
    got = flash_attn_3.flash_attn_qkvpacked_func(joined, 0.3, True, num_heads_q=4)
    close(got, plain(**inputs, scale=0.3, right=0)[0])
    with pytest.raises(ValueError, match="8 heads, which aren't num_heads_q, 3"):
        flash_attn_3.flash_attn_qkvpacked_func(joined, num_heads_q=3)


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"causal": True, "window_size": (-1, -1)}, {"right": 0}),
        ({"window_size": (-1, 0)}, {}),
        ({"window_size": (-1, 3)}, {"left": -1, "right": 3}),
        ({"window_size": (None, -2), "softcap": 1.5}, {"right": -2, "softcap": 1.5}),
    ],
    ids=str,
)
def test_version_4_with_its_windows_and_sinks(options, rule):
    def ours(sink, **x):
        return flash_attn_4.flash_attn_func(**x, learnable_sink=sink, **options)

    def theirs(**x):
        out, lse = plain(**x, **rule)
        return out, lse.mT

    assert_agree(ours, theirs, batched(sink=4))
    assert ours(**batched(sink=4))[1] is None


def test_qv_scores_the_values():
    inputs = batched(qv=(3, 7, 4, 8))
    assert_agree(flash_attn_4.flash_attn_func, plain, inputs)
    close(flash_attn_3.flash_attn_func(**inputs), plain(**inputs)[0])


@pytest.mark.parametrize("left", [None, 2])
@pytest.mark.parametrize("form", ["packed", "rows", "pages"])
def test_sequences_that_use_part_of_their_room(form, left):
    used_q, table = torch.tensor([3, 2, 7]), torch.tensor([[0, 1, -1], [-1] * 3, [0, 5, 7]])
    options = {"seqused_q": used_q, "seqused_k": LENGTHS, "causal": True, "window_size": (left, 0)}

    def ours(q, k, v):
        if form == "packed":
            cuts = torch.arange(4) * 7, torch.arange(4) * 12, 7, 9
            flat = (x.flatten(0, 1) for x in (q, k, v))
            return flash_attn_3.flash_attn_varlen_func(*flat, *cuts, **options).view_as(q)
        if form == "pages":
            k, v = k.view(9, 4, 2, 8), v.view(9, 4, 2, 8)
        pages = table if form == "pages" else None
        return flash_attn_4.flash_attn_varlen_func(q, k, v, page_table=pages, **options)[0]

    def theirs(q, k, v):
        if form == "pages":
            k, v = (x.view(9, 4, 2, 8)[table].flatten(1, 2) for x in (k, v))
        out = torch.zeros_like(q)
        for n in 0, 2:
            parts = q[n, None, : used_q[n]], k[n, None, : LENGTHS[n]], v[n, None, : LENGTHS[n]]
            out[n, : used_q[n]] = plain(*parts, left or math.inf, 0)[0][0]
        return out

    assert_agree(ours, theirs, batched())


def rotated(x, positions, angles, interleaved):
    x, half = x.clone(), angles.shape[1]
    pair = torch.arange(half)
    a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
    turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles[positions, None])
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, {}),
        ({"causal": True, "rotary_interleaved": False}, {"right": 0}),
        ({"window_size": (3, 1), "softmax_scale": 0.2}, {"left": 3, "right": 1, "scale": 0.2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["rows", "chosen rows", "pages", "packed"])
def test_a_cache_is_rotated_into_and_attended(device, form, options, rule):
    q, k, v = batched(3, 3).values()
    angles, first = torch.rand(12, 3) * 6, [2, 0, 4] if form == "chosen rows" else [0] * 3
    want = torch.randn(2, 3, 12, 2, 8)
    for n, length in enumerate(LENGTHS):
        want[:, n, : first[n]] = want[:, n, length:] = math.nan
    order = torch.tensor([2, 0, 1]) if form == "chosen rows" else torch.arange(3)
    if form == "pages":
        order = torch.randperm(9)
    stored = want.view(2, len(order), -1, 2, 8)[:, order.argsort()].to(device)

    function, new = flash_attn_with_kvcache, {"q": q, "k": k, "v": v}
    more = {"cache_seqlens": LENGTHS, "rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    counts, positions = [3] * 3, LENGTHS
    if form == "chosen rows":
        more |= {"cache_batch_idx": order, "cache_leftpad": torch.tensor(first)}
    elif form == "pages":
        more |= {"block_table": order.view(3, 3)}
    elif form == "packed":
        function, counts, positions = flash_attn_3.flash_attn_with_kvcache, [1, 3, 2], LENGTHS // 2
        new = {n: torch.cat([x[0, :1], x[1], x[2, :2]]) for n, x in new.items()}
        cuts = torch.tensor([0, 1, 4, 6])
        more |= {"cu_seqlens_q": cuts, "cu_seqlens_k_new": cuts, "rotary_seqlens": positions}
    given = {name: x.to(device) for name, x in (new | more).items()}
    out, lse, *_ = function(
        k_cache=stored[0], v_cache=stored[1], **given, **options, return_softmax_lse=True
    )

    results, interleaved = [], options.get("rotary_interleaved", True)
    for n, count in enumerate(counts):
        steps, end = torch.arange(count), LENGTHS[n] + count
        want[0, n, LENGTHS[n] : end] = rotated(
            k[n, :count], positions[n] + steps, angles, interleaved
        )
        want[1, n, LENGTHS[n] : end] = v[n, :count]
        query = rotated(q[n, :count], positions[n] + steps * bool(rule), angles, interleaved)
        results.append(plain(query[None], *want[:, n, None, first[n] : end], **rule))
    close(stored.cpu()[:, order].view_as(want), want, equal_nan=True)
    close(out.cpu().view(1, -1, 4, 8), torch.cat([x for x, _ in results], 1))
    close(lse.mT.cpu().reshape(1, -1, 4), torch.cat([x for _, x in results], 1))


def test_a_cache_that_is_only_read():
    q, k, v = batched().values()
    close(flash_attn_with_kvcache(q, k, v), plain(q, k, v)[0])
    close(
        flash_attn_with_kvcache(q[:2], k, v, cache_seqlens=4), plain(q, k[:, :4], v[:, :4])[0][:2]
    )


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"cache_seqlens": LENGTHS + 1}, ValueError, "sequence 2 has 13, but may have 0 to 12"),
        ({"cache_seqlens": LENGTHS - 1}, ValueError, "cache_seqlens: sequence 1 has -1"),
        ({"cache_seqlens": LENGTHS[:2]}, ValueError, "one number for each sequence"),
        ({"cache_seqlens": None}, ValueError, "need all of k, v and cache_seqlens"),
        ({"cache_batch_idx": LENGTHS}, ValueError, "cache_batch_idx: sequence 0 has 5"),
        ({"v": torch.ones(3, 3, 1, 8)}, ValueError, "v has 1 heads of 8"),
        ({"rotary_cos": torch.ones(12, 2)}, ValueError, "must both be"),
        (
            dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(11, 2)),
            ValueError,
            "12 positions",
        ),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"must be float32 \[4\] or \[3, 4\]"),
        ({"k": torch.ones(3, 3, 2, 8, requires_grad=True)}, NotImplementedError, "no_grad"),
    ],
)
def test_a_refusal_leaves_the_cache_as_it_was(change, kind, words):
    caches = dict(zip(["k_cache", "v_cache"], torch.zeros(2, 3, 12, 2, 8), strict=True))
    with pytest.raises(kind, match=words):
        flash_attn_with_kvcache(**batched(3, 3) | caches | {"cache_seqlens": LENGTHS} | change)
    assert not any(x.any() for x in caches.values())


def test_what_the_later_versions_refuse():
    with pytest.raises(NotImplementedError, match="k_descale"):
        flash_attn_3.flash_attn_func(**batched(k_descale=(3, 2)))
    for name in "score_mod", "mask_mod", "gather_kv_indices", "block_sparse_tensors":
        with pytest.raises(NotImplementedError, match=name):
            flash_attn_4.flash_attn_func(**batched(), **{name: print})
