"""attnd.compat against the packages that it stands in for, on a GPU, in bfloat16.

Each test is skipped without its package: fla-core 0.6, flash-linear-attention or liger-kernel.
Their kernels are slow to compile, so run this with pytest-xdist.
"""

import inspect
from functools import partial

import pytest
import torch
from torch.nn import functional

import agreement
from agreement import served  # noqa: F401
from attnd import compat
from oracle import TOLERANCE

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU"),
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
    pytest.mark.usefixtures("served"),
    pytest.mark.also_embedded,
]

TOKENS, HEADS, DIM = 200, 4, 64
SCANS = ("simple_gla", "gla", "delta_rule", "gated_delta_rule", "kda")
IN_KERNEL = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
}


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    """Triton would spend minutes in compiling every tiling of FLA's kernels. One will do."""
    tuner = pytest.importorskip("triton.runtime.autotuner").Autotuner
    prune = tuner.prune_configs
    monkeypatch.setattr(tuner, "prune_configs", lambda *given: prune(*given)[:1])


def randn(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def assert_agree(ours, theirs, inputs, **options):
    """Each side may be a whole tolerance from the truth."""
    tolerance = 2 * TOLERANCE[torch.bfloat16]
    got, want = agreement.assert_agree(ours, theirs, inputs, tolerance=tolerance, **options)
    assert {n: x.dtype for n, x in got.items()} == {n: x.dtype for n, x in want.items()}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("mask", ["none", "causal", "padded", "additive", "sliding", "scattered"])
def test_pytorch(mask):
    row, key = torch.arange(TOKENS, device="cuda")[:, None], torch.arange(328, device="cuda")
    padded = (key <= row + 128) & (key >= torch.tensor([0, 90], device="cuda").view(2, 1, 1, 1))
    options = {
        "none": {"scale": 0.2},
        "causal": {"is_causal": True},
        "padded": {"attn_mask": padded},
        "additive": {"attn_mask": padded.bfloat16().log()},
        "sliding": {"attn_mask": (row - key).abs() < 40},
        "scattered": {"attn_mask": randn(2, HEADS, TOKENS, 328) > 0},
    }[mask] | {"enable_gqa": True}
    key, value = randn(2, 2, 2, 328, DIM)
    assert_agree(
        partial(compat.scaled_dot_product_attention, **options),
        partial(functional.scaled_dot_product_attention, **options),
        {"query": randn(2, HEADS, TOKENS, DIM), "key": key, "value": value},
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (True, (40, 0)), (False, (40, 9))]
)
def test_the_flash_attention_2_inside_pytorch(causal, window, packed):
    inputs = {"q": randn(2, TOKENS, HEADS, DIM), "k": randn(2, 300, 2, DIM)}
    inputs["v"] = randn(2, 300, 2, DIM)
    function, packing = compat.flash_attn_func, (None, None, TOKENS, 300)
    if packed:
        inputs = {name: x.flatten(0, 1) for name, x in inputs.items()}
        offsets = torch.tensor([[0, 70, 71, 400], [0, 170, 250, 600]], device="cuda").int()
        function, packing = compat.flash_attn_varlen_func, (*offsets, 329, 350)

    def ours(q, k, v):
        options = {"causal": causal, "window_size": window, "return_attn_probs": True}
        out, lse, _ = function(q, k, v, *packing * packed, **options)
        return out, lse.detach()

    def theirs(q, k, v):
        sides = dict(zip(["window_size_left", "window_size_right"], window, strict=True))
        flash = torch.ops.aten._flash_attention_forward
        out, lse, *_ = flash(q, k, v, *packing, 0.0, causal, False, **sides)
        return out, lse.detach()

    assert_agree(ours, theirs, inputs)


@pytest.mark.parametrize("options", [{}, {"kernel_size": 8, "dilation": 3, "scale": 0.2}], ids=str)
def test_liger(options):
    liger = pytest.importorskip("liger_kernel.transformers.functional")
    functions = [x.liger_fused_neighborhood_attention for x in (compat, liger)]
    assert parameters(functions[0]) == parameters(functions[1])
    inputs = dict(zip(["query", "key", "value"], randn(3, 2, HEADS, TOKENS, DIM), strict=True))
    assert_agree(*functions, inputs | options)


def scan_inputs(kind):
    """What FLA's layers pass: packed sequences, a state, and gates that the kernel computes."""
    q, k, v = randn(3, 1, TOKENS, HEADS, DIM)
    g = randn(1, TOKENS, HEADS, *[DIM] * (kind in ("gla", "kda")))
    inputs = {"q": q, "k": k, "v": v, "initial_state": randn(2, HEADS, DIM, DIM).float()}
    inputs |= {"cu_seqlens": torch.tensor([0, 70, TOKENS]).cuda(), "output_final_state": True}
    beta = randn(1, TOKENS, HEADS)
    if kind == "delta_rule":
        return inputs | {"beta": beta.sigmoid(), "use_qk_l2norm_in_kernel": True}
    inputs["state_v_first"] = True
    if kind.endswith("gla"):
        return inputs | {"g": functional.logsigmoid(g.float()) / 16}
    gate = {"A_log": randn(HEADS).float() / 4, "dt_bias": randn(g[0, 0].numel()).float() - 3}
    return inputs | {"g": g, "beta": beta, **gate, **IN_KERNEL}


@pytest.mark.parametrize("mode", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("kind", SCANS)
def test_fla(kind, mode):
    fla, name = pytest.importorskip(f"fla.ops.{kind}"), f"{mode}_{kind}"
    ours, theirs, inputs = getattr(compat, name), getattr(fla, name), scan_inputs(kind)
    assert parameters(ours) == parameters(theirs)
    if name == "fused_recurrent_gla":
        inputs["gk"] = inputs.pop("g")
    if name in ("fused_recurrent_gated_delta_rule", "fused_recurrent_kda"):  # No backward pass.
        assert_agree(ours, theirs, inputs, gradients=False)
        return
    try:
        assert_agree(ours, theirs, inputs)
    except RuntimeError as refusal:
        # With some versions of Triton, FLA won't run this backward pass.
        if name != "chunk_simple_gla" or "on Hopper GPUs" not in str(refusal):
            raise
        print("FLA refused its backward pass, so gradients are from its token-by-token scan.")
        assert_agree(ours, theirs, inputs, gradients=False)
        assert_agree(ours, fla.fused_recurrent_simple_gla, inputs)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fused_recurrent_simple_gla", {"reverse": True}),
        ("chunk_simple_gla", {"g": None, "g_gamma": [-0.01, -0.03, -0.1, -0.3]}),
        ("fused_recurrent_gated_delta_rule", {"allow_neg_eigval": True}),
        ("fused_recurrent_kda", {"lower_bound": -5.0, "allow_neg_eigval": True}),
        ("chunk_kda", {"lower_bound": -5.0, "safe_gate": True}),
    ],
    ids=str,
)
def test_fla_options(name, change):
    kind = name.removeprefix("chunk_").removeprefix("fused_recurrent_")
    theirs = getattr(pytest.importorskip(f"fla.ops.{kind}"), name)
    change = {n: torch.tensor(x).cuda() if type(x) is list else x for n, x in change.items()}
    assert_agree(getattr(compat, name), theirs, scan_inputs(kind) | change, gradients=False)


@pytest.mark.parametrize("tokens", [5, TOKENS])
@pytest.mark.parametrize(
    ("module", "layer", "options"),
    [
        ("simple_gla", "SimpleGatedLinearAttention", {}),
        ("gla", "GatedLinearAttention", {"expand_k": 1}),
        ("delta_net", "DeltaNet", {}),
        ("gated_deltanet", "GatedDeltaNet", {"head_dim": DIM, "num_v_heads": 8, "expand_v": 1}),
        ("kda", "KimiDeltaAttention", {"head_dim": DIM}),
    ],
    ids=SCANS,
)
@torch.no_grad()
def test_the_layers_of_fla_with_only_the_import_changed(module, layer, options, tokens):
    module = pytest.importorskip(f"fla.layers.{module}")
    options = options | {"hidden_size": HEADS * DIM, "num_heads": HEADS, "use_short_conv": False}
    layer = getattr(module, layer)(**options).cuda().bfloat16().eval()

    def through_attnd(x):
        with pytest.MonkeyPatch.context() as patch:
            for name in set(compat.__all__) & set(vars(module)):
                patch.setattr(module, name, getattr(compat, name))
            return layer(x)[0]

    inputs = {"x": randn(2, tokens, HEADS * DIM)}
    assert not through_attnd(**inputs).equal(layer(inputs["x"])[0]), "attnd computed nothing"
    assert_agree(through_attnd, lambda x: layer(x)[0], inputs, gradients=False)
