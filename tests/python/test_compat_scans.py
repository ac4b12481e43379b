"""FLA's functions, and those of fast-attn-kernels."""

import inspect
import itertools
from functools import partial

import pytest
import torch
from torch.nn import functional

from agreement import assert_agree, assert_padding_is_idle, served  # noqa: F401
from attnd import compat
from oracle import TOLERANCE, error, scan

pytestmark = [pytest.mark.also_embedded, pytest.mark.usefixtures("served")]

OFFSETS = torch.tensor([0, 4, 11])
HEADS, CHANNELS = (1, 11, 4), (1, 11, 4, 8)
IN_KERNEL = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
}


def tensors(**shapes):
    """q, k and v, and others of those shapes: decays at most 0, and the rest from 0 to 1."""
    q, k = torch.randn(2, 1, 11, 2, 8) / 3
    more = {n: torch.rand(shape) * (-1 if n[0] == "g" else 1) for n, shape in shapes.items()}
    return {"q": q, "k": k, "v": torch.randn(1, 11, 4, 6), **more}


def plain(name, q, k, v, g=None, beta=None, initial_state=None, cu_seqlens=(0, 11), **options):
    """What FLA's documentation says of each option."""
    get = options.get
    if get("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if get("use_gate_in_kernel"):
        raw = (g.flatten(2) + get("dt_bias", 0)).view(*HEADS, -1)
        rate = get("A_log", torch.zeros(4)).exp().view(4, 1)
        bound = get("lower_bound")
        g = bound / (1 + (-rate * raw).exp()) if bound else -rate * raw.exp().log1p()
    g = torch.zeros(CHANNELS) + (0 if g is None else g.view(*HEADS, -1)) + get("gk", 0)
    g = g + get("g_gamma", torch.zeros(4))[:, None]
    if get("use_beta_sigmoid_in_kernel"):
        beta = (1 + get("allow_neg_eigval", 0)) / (1 + (-beta).exp())
    if beta is None and "delta" in name:
        beta = torch.ones(HEADS)
    turn = (lambda x: x.mT) if get("state_v_first") else (lambda x: x)
    flip = (lambda x: x.flip(1)) if get("reverse") else (lambda x: x)
    q = q * get("scale", 8**-0.5) * 8**0.5
    outs, states = [], []
    for n, (start, end) in enumerate(itertools.pairwise(cu_seqlens)):
        part = [None if x is None else flip(x[:, start:end]) for x in (q, k, v, g, beta)]
        out, state = scan(*part, None if initial_state is None else turn(initial_state[n, None]))
        outs.append(flip(out))
        states.append(turn(state))
    return torch.cat(outs, 1), torch.cat(states) if get("output_final_state") else None


GATED = {"g": HEADS, "beta": HEADS}
KDA = {"g": CHANNELS, "beta": HEADS}
TWINS = [
    ("simple_gla", {}, {}),
    ("simple_gla", {"g": HEADS}, {"scale": 0.9}),
    ("simple_gla", {"g_gamma": 4}, {}),
    ("delta_rule", {"beta": HEADS}, {"use_qk_l2norm_in_kernel": True, "scale": 0.9}),
    ("gated_delta_rule", GATED, {"scale": 0.9}),
    ("gated_delta_rule", GATED | {"A_log": 4}, IN_KERNEL),
    ("gated_delta_rule", GATED | {"A_log": 4, "dt_bias": 4}, IN_KERNEL | {"allow_neg_eigval": 1}),
    ("kda", KDA, {"scale": 0.9}),
    ("kda", KDA, IN_KERNEL | {"allow_neg_eigval": True}),
    ("kda", KDA | {"A_log": (1, 1, 4, 1), "dt_bias": 32}, IN_KERNEL),
    ("kda", KDA | {"A_log": 4, "dt_bias": 32}, IN_KERNEL | {"lower_bound": -5.0}),
]
CASES = [(mode + name, *rest) for name, *rest in TWINS for mode in ("chunk_", "fused_recurrent_")]
CASES += [
    ("chunk_gla", {"g": CHANNELS}, {"scale": 0.9}),
    ("fused_recurrent_gla", {"gk": CHANNELS}, {"scale": 0.9}),
    ("fused_recurrent_gla", {"gk": CHANNELS}, {"reverse": True}),
    ("fused_recurrent_simple_gla", {"g": HEADS, "g_gamma": 4}, {"reverse": True}),
    ("fused_recurrent_delta_rule", {}, {}),
    ("fused_recurrent_gated_delta_rule", {"g": HEADS, "gk": CHANNELS}, {}),
    ("chunk_kda", KDA, {"safe_gate": True, "disable_recompute": True, "chunk_size": 32}),
]


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize(("name", "shapes", "options"), CASES, ids=[case[0] for case in CASES])
def test_fla(name, shapes, options, stateful):
    inputs = tensors(**shapes) | options
    if stateful:
        state = torch.randn(2, 4, 8, 6)
        inputs |= {"initial_state": state, "output_final_state": True, "cu_seqlens": OFFSETS}
        if "gated" in name or "delta" not in name:
            inputs |= {"initial_state": state.mT.contiguous(), "state_v_first": True}
    got, _ = assert_agree(getattr(compat, name), partial(plain, name), inputs)
    assert got[0].is_contiguous()
    assert not stateful or got[1].is_contiguous()


@pytest.mark.parametrize(("name", "shapes", "options"), CASES, ids=[case[0] for case in CASES])
def test_tokens_after_the_last_offset_are_padding(name, shapes, options):
    inputs = tensors(**shapes)
    spare = dict.fromkeys(inputs.keys() & {"q", "k", "v", "g", "gk", "beta"}, 3)
    inputs |= options | {"cu_seqlens": OFFSETS, "output_final_state": True}
    assert_padding_is_idle(getattr(compat, name), inputs, spare, axis=1)


def test_types_and_older_keywords():
    inputs = {n: x.bfloat16() for n, x in tensors(**GATED, initial_state=(1, 4, 6, 8)).items()}
    inputs |= {"k": inputs["k"].float(), "output_final_state": True}
    old = {"transpose_state_layout": True, "head_first": False}
    out, state = compat.chunk_gated_delta_rule(**inputs, **old)
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert error(state, plain("delta", **inputs, state_v_first=True)[1]) < TOLERANCE[out.dtype]


@pytest.mark.parametrize("mode", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize(("kind", "shapes"), [("gated_delta_rule", GATED), ("kda", KDA)])
def test_either_twin_takes_what_only_tunes_the_kernels(mode, kind, shapes):
    tuning = {"chunk_size": 32, "chunk_indices": OFFSETS, "cu_seqlens_cpu": OFFSETS}
    tuning |= {"disable_recompute": True, "safe_gate": True, "max_num_seqs": 2}
    function = partial(getattr(compat, f"{mode}_{kind}"), **tensors(**shapes), cu_seqlens=OFFSETS)
    assert function(**tuning)[0].equal(function()[0])


def test_out_takes_the_result():
    inputs, out = tensors(gk=CHANNELS), torch.empty(1, 11, 4, 6)
    assert compat.fused_recurrent_gla(**inputs, out=out)[0] is out
    assert out.equal(compat.fused_recurrent_gla(**inputs)[0])


@pytest.mark.parametrize(
    ("name", "change", "kind", "words"),
    [
        ("chunk_kda", {"cp_context": object()}, NotImplementedError, "cp_context"),
        ("chunk_kda", {"return_intermediate_states": True}, NotImplementedError, "intermediate"),
        ("chunk_kda", {"use_graph": True}, NotImplementedError, "use_graph"),
        ("chunk_kda", {"head_first": True}, NotImplementedError, "head_first"),
        ("chunk_kda", {"beta": torch.ones(1, 11, 4, 6)}, NotImplementedError, "each channel"),
        ("chunk_kda", {"gate": True}, TypeError, "arguments: gate"),
        ("chunk_kda", {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid"),
        ("chunk_kda", IN_KERNEL | {"safe_gate": True}, ValueError, "lower_bound must be"),
        ("chunk_kda", IN_KERNEL | {"dt_bias": torch.ones(4)}, ValueError, "needs 32 values"),
        ("chunk_kda", {"cu_seqlens": OFFSETS * 2}, ValueError, "ends at 22, but there are 11"),
        ("chunk_kda", {"beta": torch.ones(1, 12, 4)}, ValueError, "but q has 11 tokens"),
        ("chunk_gated_delta_rule", IN_KERNEL, ValueError, "A_log must be"),
        ("chunk_gated_delta_rule", {"cp_context": object()}, NotImplementedError, "cp_context"),
        ("fused_recurrent_gated_delta_rule", {"gv": torch.ones(1)}, NotImplementedError, "gv"),
    ],
)
def test_fla_refusals(name, change, kind, words):
    with pytest.raises(kind, match=words):
        getattr(compat, name)(**tensors(**KDA) | change)


def test_qwen3_next_with_its_two_functions_replaced(monkeypatch):
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    sizes = {
        "vocab_size": 32,
        "hidden_size": 32,
        "intermediate_size": 32,
        "mlp_only_layers": [0, 1],
    }
    linear = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 8, "value_head_dim": 8}
    sizes |= {f"linear_{name}": size for name, size in linear.items()}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config = qwen.Qwen3NextConfig(**sizes, **layers, head_dim=8, initializer_range=0.2)
    model, prompt = qwen.Qwen3NextForCausalLM(config).eval(), torch.randint(32, (2, 5))
    names = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"

    def logits(*functions):
        for name, function in zip(names, functions, strict=True):
            monkeypatch.setattr(qwen, name, function)
        wanted = {"output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(prompt, max_new_tokens=3, **wanted).logits)

    # Unwrapped, they are transformers' own even where FLA is installed.
    want = logits(*(inspect.unwrap(getattr(qwen, name)) for name in names))
    got = logits(compat.chunk_gated_delta_rule, compat.fused_recurrent_gated_delta_rule)
    assert 0 < error(got, want) < TOLERANCE[torch.float32]


def plain_linear(q, k, v):
    weights = ((functional.elu(q) + 1) @ (functional.elu(k) + 1).mT).tril()
    return weights @ v / weights.sum(-1, keepdim=True)


def test_linear_attention():
    q, k = torch.randn(2, 2, 3, 70, 8)
    inputs = {"q": q, "k": k, "v": torch.randn(2, 3, 70, 5)}
    assert_agree(partial(compat.linear_attention, chunk_size=16), plain_linear, inputs)
    assert compat.linear_attention(*(x.half() for x in inputs.values())).dtype == torch.float32


def test_the_linear_attention_module():
    module = compat.LinearAttention(12, 3, qkv_bias=True)
    weights = module.state_dict()

    def project(name, x):
        return x @ weights[f"{name}_proj.weight"].T + weights[f"{name}_proj.bias"]

    def plain_module(x):
        heads = zip(*(project(name, x).split(4, 2) for name in "qkv"), strict=True)
        return project("out", torch.cat([plain_linear(*head) for head in heads], 2))

    assert_agree(module, plain_module, {"x": torch.randn(2, 9, 12)})
    assert module.bfloat16()(torch.randn(2, 9, 12).bfloat16()).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="must divide dim"):
        compat.LinearAttention(12, 5)
