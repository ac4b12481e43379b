import math
from functools import partial

import pytest
import torch
from torch.nn import functional

import attnd
from agreement import assert_agree, served  # noqa: F401
from attnd.compat import scaled_dot_product_attention as sdpa
from oracle import TOLERANCE, error

pytestmark = [pytest.mark.also_embedded, pytest.mark.usefixtures("served")]

GQA = {"enable_gqa": True}
ROW, KEY = torch.arange(12)[:, None], torch.arange(20)
LEFT_PADDED = torch.tensor([0, 13]).view(2, 1, 1, 1) <= KEY
SCATTERED = torch.rand(2, 4, 12, 20, generator=torch.Generator().manual_seed(0)) < 0.5
RANGES = {
    "padding": LEFT_PADDED,
    "expanded": LEFT_PADDED.expand(2, 4, 12, 20),
    "copied to each head": LEFT_PADDED.repeat(1, 4, 12, 1),
    "causal and padding": LEFT_PADDED & (KEY <= ROW + 8),  # Some rows see nothing.
    "sliding": (ROW - KEY).abs() < 3,
    "sinks": (KEY < 2) | ((KEY > ROW) & (KEY < ROW + 5)),
    "rows": ROW > 3,
}
MAPS = {
    "scattered": SCATTERED,
    "shared": SCATTERED[0, 0],
    "scattered padding": SCATTERED[:, :1, :1],
    "for each head": torch.arange(1, 5).view(4, 1, 1) > KEY - ROW,
}


def tensors(query=(2, 4, 12, 8), key=(2, 4, 20, 8), value=None):
    shapes = {"query": query, "key": key, "value": value or key}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def compare(inputs, **options):
    theirs = functional.scaled_dot_product_attention
    return assert_agree(partial(sdpa, **options), partial(theirs, **options), inputs)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 12, 8), (2, 4, 12, 8)], {"scale": 0.9}),
        ([(2, 4, 12, 8), (2, 4, 20, 8), (2, 4, 20, 5)], {}),
        ([(2, 4, 20, 8), (2, 4, 12, 8)], {}),
        ([(12, 8), (20, 8)], {}),
        ([(1100, 3, 4), (1100, 5, 4)], {}),  # More than the server's limit on heads.
        ([(2, 3, 4, 12, 8), (2, 3, 4, 20, 8)], {}),
        ([(2, 1, 4, 12, 8), (3, 1, 20, 8), (20, 8)], {}),
        ([(2, 1, 12, 8), (1, 4, 20, 8)], {}),
        ([(2, 6, 12, 8), (2, 2, 20, 8)], GQA),
        ([(12, 12, 8), (2, 20, 8), (3, 20, 8)], GQA),
    ],
    ids=str,
)
def test_shapes(shapes, options, is_causal):
    compare(tensors(*shapes), is_causal=is_causal, **options)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("name", RANGES | MAPS)
def test_masks_and_the_operator_that_each_takes(client, monkeypatch, name, additive):
    ops, forward = [], client.forward
    monkeypatch.setattr(
        client, "forward", lambda op, *a, **k: ops.append(op) or forward(op, *a, **k)
    )
    mask = (RANGES | MAPS)[name]
    compare(tensors(key=(2, 2, 20, 8)), attn_mask=mask.float().log() if additive else mask, **GQA)
    assert [type(op) for op in ops] == [attnd.Dense if name in RANGES else attnd.BlockSparse]


@pytest.mark.parametrize("mask", [LEFT_PADDED[:, 0], SCATTERED[:, 0], KEY[None] >= 0], ids="abc")
@pytest.mark.parametrize("leading", [(2,), (3, 2), (3, 2, 2)], ids=str)
def test_masks_broadcast_at_any_rank(leading, mask):
    compare(tensors((*leading, 12, 8), (*leading, 20, 8)), attn_mask=mask)


@pytest.mark.parametrize("hiding", [torch.finfo().min, -1e9, -1e4])
def test_a_finite_number_hides_keys_unless_it_hides_them_all(hiding):
    inputs, mask = tensors(), torch.where(RANGES["causal and padding"], 0, hiding)
    want = functional.scaled_dot_product_attention(**inputs, attn_mask=mask)
    # PyTorch's float32 sum with -1e4 keeps three decimals of a score.
    assert error(sdpa(**inputs, attn_mask=mask), want) < 1e-3


@pytest.mark.parametrize("mask", [LEFT_PADDED, LEFT_PADDED.float().log()], ids=["bool", "float"])
def test_a_mask_and_is_causal_both_apply(mask):
    inputs, mask = tensors(), mask.flip(-1)
    both = LEFT_PADDED.flip(-1) & (KEY <= ROW)
    want = functional.scaled_dot_product_attention(**inputs, attn_mask=both)
    assert error(sdpa(**inputs, attn_mask=mask, is_causal=True), want) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("variant", ["causal_lower_right", "causal_upper_left"])
def test_a_causal_bias(variant):
    from torch.nn.attention import bias

    compare(tensors(), attn_mask=getattr(bias, variant)(12, 20))
    compare(tensors(), attn_mask=getattr(bias, variant)(5, 5))
    with pytest.raises(ValueError, match="for 11 queries and 20 keys, but there are 12 and 20"):
        sdpa(**tensors(), attn_mask=bias.causal_lower_right(11, 20))


@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_nothing_to_attend(batch, queries, keys, mask):
    inputs = tensors((batch, 4, queries, 8), (batch, 4, keys, 8))
    mask = mask and torch.zeros(batch, 1, queries, keys, dtype=mask)
    assert sdpa(**inputs, attn_mask=mask).equal(torch.zeros(batch, 4, queries, 8))


@pytest.mark.parametrize("token_major", [False, True])
def test_the_result_has_pytorchs_strides_and_under_autocast_its_type(token_major):
    inputs = tensors()
    if token_major:
        inputs = {n: x.transpose(1, 2).contiguous().transpose(1, 2) for n, x in inputs.items()}
    with torch.autocast("cpu"):
        got, want = sdpa(**inputs), functional.scaled_dot_product_attention(**inputs)
    assert (got.stride(), got.dtype) == (want.stride(), want.dtype)
    assert error(got, want) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("hiding", [torch.finfo().min, -1e9, -1e30])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_narrows_the_mask_too(dtype, hiding):
    """Where that makes it -inf, a row that is all hidden gives zeros, and else the values' mean."""
    inputs = tensors() | {"attn_mask": torch.where(RANGES["causal and padding"], 0, hiding)}
    with torch.autocast("cpu", dtype):
        got, want = sdpa(**inputs), functional.scaled_dot_product_attention(**inputs)
    assert error(got, want) < TOLERANCE[dtype]


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 3, 4, 12, 20), (4, 12, 20), (2, 1, 1, 1, 20), (3, 1, 12, 20), (20,)], ids=str
)
def test_a_mask_that_biases_the_scores(shape, is_causal, learned):
    inputs, mask = tensors((2, 3, 4, 12, 8), (2, 3, 4, 20, 8)), torch.randn(shape)
    mask[..., 5] = -math.inf
    fixed = {} if learned else {"attn_mask": mask}

    def theirs(attn_mask, **x):
        mask = attn_mask.expand(2, 3, 4, 12, 20).masked_fill((KEY > ROW) & is_causal, -math.inf)
        return functional.scaled_dot_product_attention(**x, attn_mask=mask)

    inputs |= {"attn_mask": mask} if learned else {}
    assert_agree(partial(sdpa, is_causal=is_causal, **fixed), partial(theirs, **fixed), inputs)


@pytest.mark.parametrize("mask", [None, LEFT_PADDED, SCATTERED, (KEY - ROW) / 8], ids=range(4))
@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_zeroes_some_weights_and_scales_the_rest(mask, is_causal):
    inputs = tensors() | {"value": torch.eye(20), "attn_mask": mask, "is_causal": is_causal}
    weights, dropped = sdpa(**inputs), sdpa(**inputs, dropout_p=0.25)
    torch.testing.assert_close(dropped, weights * (dropped != 0) / 0.75)
    assert 0.15 < (dropped[weights > 0] == 0).float().mean() < 0.35


def test_a_compiled_caller():
    compiled = torch.compile(lambda **x: sdpa(**x, attn_mask=LEFT_PADDED) * 2, backend="eager")
    local = partial(functional.scaled_dot_product_attention, attn_mask=LEFT_PADDED)
    assert_agree(compiled, lambda **x: local(**x) * 2, tensors())


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"dropout_p": 1.5}, attnd.InvalidArgumentError, "dropout is 1.5"),
        ({"attn_mask": LEFT_PADDED.long()}, TypeError, "attn_mask has the type torch.int64"),
        ({"attn_mask": SCATTERED[:, :3]}, ValueError, r"broadcast to \[2, 4, 12, 20\]"),
        ({"key": torch.zeros(2, 2, 20, 8)}, ValueError, "unless enable_gqa=True"),
        ({"key": torch.zeros(2, 3, 20, 8), **GQA}, ValueError, "must divide"),
        ({"key": torch.zeros(3, 4, 20, 8)}, ValueError, "have batches"),
        ({"key": torch.zeros(8)}, ValueError, r"key is \[8\]"),
        ({"query": torch.zeros(2, 4, 12, 8).double()}, TypeError, "float64"),
    ],
)
def test_refusals(change, kind, words):
    with pytest.raises(kind, match=words):
        sdpa(**tensors() | change)
