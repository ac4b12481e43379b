"""attnd.compat inside the graphs of torch.compile."""

import math

import pytest
import torch

from agreement import evaluate, served  # noqa: F401
from attnd import compat
from attnd.compat import flash_attn_3, flash_attn_4
from attnd.compat import scaled_dot_product_attention as sdpa

pytestmark = [pytest.mark.also_embedded, pytest.mark.usefixtures("served")]


def pytorch(q, k, v, cuts):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    key = torch.arange(k.shape[2], device=k.device)
    hidden = (key > key[:, None]) | (key < cuts[1])  # The first rows see nothing.
    return (
        sdpa(q[:, :, 2:], k, v, is_causal=True),
        sdpa(q, k, v, key % cuts[1] == 0),
        sdpa(q, k, v, hidden * torch.finfo().min, scale=0.3),
    )


def flash(q, k, v, cuts):
    packed = q[0], k[0], v[0], cuts, cuts, q.shape[1], q.shape[1]
    return (
        compat.flash_attn_func(q, k, v, window_size=(2, 1)),
        compat.flash_attn_varlen_func(*packed, causal=True),
        flash_attn_3.flash_attn_varlen_func(*packed, seqused_k=cuts.diff() - 1, attention_chunk=3),
        *flash_attn_4.flash_attn_func(q, k, v, learnable_sink=q[0, 0, :, 0]),
    )


def scans(q, k, v, cuts):
    q, k, v, g, beta = q[:1], k[:1], v[:1], q[1:], k[1:, :, :, 0]
    options = {"cu_seqlens": cuts, "output_final_state": True}
    raw = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "dt_bias": v[0, 0]}
    return (
        *compat.chunk_kda(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, **raw, **options),
        *compat.fused_recurrent_gla(q, k, v, -g.abs(), reverse=True, **options),
        compat.linear_attention(q, k, v),
    )


def sparse(q, k, v, cuts):
    return (
        compat.moba_attn_varlen(q[0], k[0], v[0], cuts, q.shape[1], 2, 2, "topk"),
        compat.liger_fused_neighborhood_attention(*(x.transpose(1, 2) for x in (q, k, v)), 3),
        compat.na1d(q, k, v, 3, stride=2, dilation=2),
        compat.na2d(*(x.unflatten(1, (2, -1)) for x in (q, k, v)), (2, 3)),
    )


def whole(function, varying="", backend="aot_eager"):
    """The inputs that `varying` names may have any number of tokens.

    A graph holds no client, so the server and the embedded engine share it.
    """
    compiled = torch.compile(function, fullgraph=True, backend=backend)

    def call(**inputs):
        for name in varying:
            torch._dynamo.mark_dynamic(inputs[name], 1)
        return compiled(**inputs)

    return call


def only_first_compiles(index):
    return torch.compiler.set_stance("fail_on_recompile" if index else "default")


@pytest.mark.parametrize("function", [pytorch, flash, scans, sparse])
def test_one_graph_serves_all_lengths_masks_and_offsets(device, function):
    compiled = whole(function, "qkv")
    for index, (tokens, cuts) in enumerate([(12, [0, 4, 12]), (12, [0, 2, 9]), (18, [0, 7, 15])]):
        inputs = {name: torch.randn(2, tokens, 4, 8, device=device) for name in "qkv"}
        inputs["cuts"] = torch.tensor(cuts, device=device)
        with only_first_compiles(index):
            got = evaluate(compiled, inputs)
        torch.testing.assert_close(got, evaluate(function, inputs))


def video(q, k, v, sizes):
    block_map = (sizes > sizes[:, None] - 9).expand(1, 2, -1, -1)
    return (
        *compat.block_sparse_attn(q, k, v, block_map, sizes),
        compat.video_sparse_attn(q, k, v, sizes, sizes, 2, (4, 4, 4), v),
        compat.sliding_tile_attention(q, k, v, [(1, 1, 1)] * 2, 0, False, "6x8x8"),
    )


def test_blocks_of_video(device):
    inputs = {name: torch.randn(1, 2, 384, 8, device=device) for name in "qkv"}
    inputs["sizes"] = torch.tensor([64, 20, 41, 64, 7, 30], device=device)
    torch.testing.assert_close(evaluate(whole(video), inputs), evaluate(video, inputs))


def decode(q, cache, lengths, angles):
    rotary = angles.cos(), angles.sin()
    return compat.flash_attn_with_kvcache(q, *cache, q + 1, q * 2, *rotary, lengths, causal=True)


def test_a_cache_is_written_in_place(device):
    compiled = whole(decode, "q", "inductor" if device == "cuda" else "aot_eager")
    ours, theirs = (torch.full((2, 3, 9, 4, 8), math.nan, device=device) for _ in range(2))
    rest = {
        "angles": torch.rand(9, 2, device=device),
        "lengths": torch.zeros(3, device=device).int(),
    }
    for index, tokens in enumerate([5, 2, 2]):
        q = torch.randn(3, tokens, 4, 8, device=device)
        with only_first_compiles(index):
            got = compiled(q=q, cache=ours, **rest)
        torch.testing.assert_close((got, ours), (decode(q, theirs, **rest), theirs), equal_nan=True)
        rest["lengths"] += tokens
    assert ours.isfinite().all()
    with pytest.raises(ValueError, match="sequence 0 has 11, but may have 0 to 9"):
        compiled(q=q, cache=ours, **rest)


def masked(x, mask):
    with torch.autocast("cpu"):
        return sdpa(x, x, x, mask), compat.flash_attn_func(x, x, x)


def test_autocast_and_a_mask_that_turns_out_to_be_a_bias():
    compiled, x = whole(masked), torch.randn(2, 4, 6, 8)
    mask = torch.zeros(6, 6).masked_fill(torch.ones(6, 6).triu().bool(), torch.finfo().min)
    assert [y.dtype for y in compiled(x=x, mask=mask)] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(compiled(x=x, mask=mask), masked(x, mask))
    bias = torch.rand(6, 6)
    torch.testing.assert_close(compiled(x=x, mask=bias), masked(x, bias))
