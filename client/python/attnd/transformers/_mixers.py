"""The recurrent layers that attnd knows: Gated DeltaNet, KDA, Mamba-2 and LFM2's convolution.

They call no registered function, so each gets one of these in place of its `forward`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from attnd.operators import DeltaRule, GatedLinear
from attnd.transformers._binding import binding_of
from attnd.transformers._pass import CACHES
from attnd.transformers._recurrence import Recurrence

_DELTA_RULE, _MAMBA_2 = DeltaRule(normalize_qk=True), GatedLinear(scale=1.0)

_Mixer = Callable[[Any, Recurrence, Tensor], Any]
"""Takes the layer, its call, and the hidden states with their padding zeroed."""


def _gated_delta(layer: Any, call: Recurrence, qkv: Tensor, beta: Tensor, a: Tensor) -> Tensor:
    qkv = ACT2FN[layer.activation](call.convolve(layer.conv1d, qkv))
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    q, k = (x.unflatten(2, (-1, layer.head_k_dim)) for x in (q, k))
    g = -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)
    return call.scan(_DELTA_RULE, q, k, v.unflatten(2, (-1, layer.head_v_dim)), g=g, beta=beta)


def _normed(norm: Any, out: Tensor, gate: Tensor) -> Any:
    """[rows, tokens, heads, dim] through a gated norm of each head, with the heads side by side."""
    dim = out.shape[3]
    return norm(out.reshape(-1, dim), gate.reshape(-1, dim)).view(*out.shape[:2], -1)


def _side_by_side(layer: Any, x: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)


def _qwen3_next(layer: Any, call: Recurrence, x: Tensor) -> Any:
    *qkv, gate, b, a = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    )
    out = _gated_delta(layer, call, torch.cat([part.flatten(2) for part in qkv], 2), b.sigmoid(), a)
    return layer.out_proj(_normed(layer.norm, out, gate))


def _qwen3_5(layer: Any, call: Recurrence, x: Tensor) -> Any:
    beta = layer.in_proj_b(x).sigmoid()
    out = _gated_delta(layer, call, layer.in_proj_qkv(x), beta, layer.in_proj_a(x))
    return layer.out_proj(_normed(layer.norm, out, layer.in_proj_z(x)))


def _olmo(layer: Any, call: Recurrence, x: Tensor) -> Any:
    beta = layer.b_proj(x).sigmoid() * (2 if layer.allow_neg_eigval else 1)
    out = _gated_delta(layer, call, _side_by_side(layer, x), beta, layer.a_proj(x))
    return layer.o_proj(_normed(layer.o_norm, out, layer.g_proj(x)))


def _kda(layer: Any, call: Recurrence, x: Tensor, gate: Tensor) -> Any:
    qkv = ACT2FN[layer.activation](call.convolve(layer.conv1d, _side_by_side(layer, x)))
    q, k, v = qkv.unflatten(2, (3, -1, layer.head_dim)).unbind(2)
    out = call.scan(_DELTA_RULE, q, k, v, g=layer.forget_gate(x), beta=layer.b_proj(x).sigmoid())
    return layer.o_proj(_normed(layer.o_norm, out, gate))


def _kimi(layer: Any, call: Recurrence, x: Tensor) -> Any:
    return _kda(layer, call, x, layer.g_b_proj(layer.g_a_proj(x)))


def _bailing(layer: Any, call: Recurrence, x: Tensor) -> Any:
    return _kda(layer, call, x, layer.g_proj(x))


def _state_space(layer: Any, call: Recurrence, projected: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba-2's scan in float32, and the gate of its norm."""
    gate, mixed, dt = projected.split([layer.intermediate_size, layer.conv_dim, layer.num_heads], 2)
    mixed = call.without_padding(ACT2FN[layer.activation](call.convolve(layer.conv1d, mixed)))
    x = mixed[..., : layer.intermediate_size].unflatten(2, (layer.num_heads, -1))
    b, c = mixed[..., layer.intermediate_size :].unflatten(2, (2, layer.n_groups, -1)).unbind(2)
    dt = softplus(dt + layer.dt_bias.to(dt.dtype)).float()
    if x.shape[1] > 1 or not call.has_past:  # transformers doesn't limit a decoded token's step.
        dt = dt.clamp(*layer.time_step_limit)
    v = (x * dt[..., None]).to(x.dtype)
    out = call.scan(_MAMBA_2, c, b, v, g=-layer.A_log.float().exp() * dt)
    return (out + layer.D.float()[:, None] * x).flatten(2), gate


def _mamba_2(layer: Any, call: Recurrence, x: Tensor) -> Any:
    return layer.out_proj(layer.norm(*_state_space(layer, call, layer.in_proj(x))).to(x.dtype))


def _falcon_h1(layer: Any, call: Recurrence, x: Tensor) -> Any:
    projected = layer.in_proj(x * layer.ssm_in_multiplier) * layer.mup_vector
    out, gate = _state_space(layer, call, projected)
    out = layer.norm(out, gate) if layer.mamba_rms_norm else out * silu(gate)
    return layer.out_proj(out.to(x.dtype))


def _short_convolution(layer: Any, call: Recurrence, x: Tensor) -> Any:
    b, c, x = layer.in_proj(x).chunk(3, 2)
    out = c * call.convolve(layer.conv, b * x)
    call.end_without_scan(x.shape[1])
    return layer.out_proj(out)


def _forward(
    mixer: _Mixer,
    layer: Any,
    own_forward: Callable[..., Any],
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    for name in CACHES:
        cache = options.pop(name, cache)
    if cache is not None and getattr(cache.layers[layer.layer_idx], "record_past", False):
        # The model's own cache then wants the state after each token.
        binding_of(layer).was_reached = True
        return own_forward(hidden_states, cache, attention_mask=attention_mask, **options)
    # These models' blocks attend too, under the same number.
    index = ~layer.layer_idx if type(layer).__name__ in _BESIDE_ATTENTION else layer.layer_idx
    is_transposed = mixer in (_mamba_2, _falcon_h1)
    call = Recurrence(
        layer, cache, attention_mask, options, index=index, is_transposed=is_transposed
    )
    return mixer(layer, call, call.without_padding(hidden_states))


_BESIDE_ATTENTION = ("FalconH1Mixer", "Zamba2MambaMixer")
_CLASSES: dict[_Mixer, tuple[str, ...]] = {
    _qwen3_next: ("Qwen3NextGatedDeltaNet",),
    _qwen3_5: (
        "Qwen3_5GatedDeltaNet",
        "Qwen3_5MoeGatedDeltaNet",
        "LaraMiniGatedDeltaNet",
        "Qwen4TextGatedDeltaNet",
        "Qwen4MoeTextGatedDeltaNet",
    ),
    _olmo: ("OlmoHybridGatedDeltaNet",),
    _kimi: ("KimiLinearDeltaAttention",),
    _bailing: ("BailingHybridDeltaAttention",),
    _mamba_2: (
        "Mamba2Mixer",
        "BambaMixer",
        "GraniteMoeHybridMambaLayer",
        "NemotronHMamba2Mixer",
        "Zamba2MambaMixer",
    ),
    _falcon_h1: ("FalconH1Mixer",),
    _short_convolution: ("Lfm2ShortConv", "Lfm2MoeShortConv", "Lfm3ShortConv"),
}
_FORWARDS = {name: partial(_forward, x) for x, names in _CLASSES.items() for name in names}


def forward_for(module: Module) -> Callable[..., Any] | None:
    """A checkpoint's own code may have a class of the same name that computes something else."""
    kind = type(module)
    return _FORWARDS.get(kind.__name__) if kind.__module__.startswith("transformers.") else None
