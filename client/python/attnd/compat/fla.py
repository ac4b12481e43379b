"""The scans of flash-linear-attention (FLA), over [batch, tokens, heads, dim].

Each returns `out` and the float32 final state, or None. A `chunk_` function and its
`fused_recurrent_` twin differ only in their arguments: the server picks the kernel, and both are
differentiable. The arguments that only tune FLA's kernels can't change a result, so any value
will do: `chunk_size`, `chunk_indices`, `cu_seqlens_cpu`, `disable_recompute`, `safe_gate` and
`max_num_seqs`.
"""

# ruff: noqa: N803

from __future__ import annotations

from typing import Any

from torch import Tensor

from attnd.compat._common import broadcast, check_unused
from attnd.compat._scans import (
    Scanned,
    computed_decay,
    joint_decay,
    read_keywords,
    scan,
    write_strength,
    zero_padding,
)
from attnd.operators import DeltaRule, GatedLinear


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Scanned:
    """Simple GLA: `g` is a log decay for each token and head, and `g_gamma` one for each head."""
    state = initial_state, output_final_state, False, read_keywords(kwargs, state_v_first)
    return fused_recurrent_simple_gla(q, k, v, g, g_gamma, scale, *state, cu_seqlens)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Scanned:
    """As `chunk_simple_gla`. `reverse` scans each sequence from its end."""
    if g_gamma is not None:
        g = joint_decay(g, broadcast("g_gamma", g_gamma, *v.shape[:3]))
    state = initial_state, output_final_state, read_keywords(kwargs, state_v_first), cu_seqlens
    return scan(GatedLinear(scale=scale), (q, k, v), *state, g=g, reverse=reverse, out=out)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> Scanned:
    """GLA: `g` is a log decay for each channel of `k`."""
    check_unused(return_intermediate_states=return_intermediate_states)
    state = initial_state, output_final_state, state_v_first, cu_seqlens
    return scan(GatedLinear(scale=scale), (q, k, v), *state, g=g)


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Scanned:
    """As `chunk_gla`, whose `g` is `gk`. `reverse` scans each sequence from its end."""
    check_unused(gv=gv)
    state = initial_state, output_final_state, read_keywords(kwargs, state_v_first), cu_seqlens
    return scan(GatedLinear(scale=scale), (q, k, v), *state, g=gk, reverse=reverse, out=out)


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Scanned:
    """DeltaNet: `beta` is [batch, tokens, heads]."""
    op = DeltaRule(scale=scale, normalize_qk=use_qk_l2norm_in_kernel)
    state = initial_state, output_final_state, read_keywords(kwargs), cu_seqlens
    return scan(op, (q, k, v), *state, beta=write_strength(beta, v))


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Scanned:
    """As `chunk_delta_rule`, with a `beta` of ones by default."""
    rest = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    return chunk_delta_rule(q, k, v, write_strength(beta, v), *rest)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Scanned:
    """Gated DeltaNet. The keywords include `use_gate_in_kernel`, `A_log` and `dt_bias`."""
    check_unused(
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        use_graph=use_graph,
    )
    kwargs |= {
        "use_beta_sigmoid_in_kernel": use_beta_sigmoid_in_kernel,
        "allow_neg_eigval": allow_neg_eigval,
        "state_v_first": state_v_first,
        "cu_seqlens": cu_seqlens,
    }
    rest = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    return fused_recurrent_gated_delta_rule(q, k, v, g, None, None, beta, *rest, **kwargs)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Scanned:
    """As `chunk_gated_delta_rule`. `gk` is a further log decay, for each channel of `k`."""
    check_unused(gv=gv)
    if use_gate_in_kernel:
        if A_log is None:
            raise ValueError("use_gate_in_kernel is True, so A_log must be given.")
        g = computed_decay(zero_padding(g, cu_seqlens), A_log, dt_bias)
    if gk is not None:
        g = joint_decay(None if g is None else g[..., None], gk)
    raw = zero_padding(beta, cu_seqlens) if use_beta_sigmoid_in_kernel else beta
    beta = write_strength(raw, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    op = DeltaRule(scale=scale, normalize_qk=use_qk_l2norm_in_kernel)
    state = initial_state, output_final_state, read_keywords(kwargs, state_v_first), cu_seqlens
    return scan(op, (q, k, v), *state, g=g, beta=beta)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Scanned:
    """KDA: `g` is for each channel of `k`. The keywords include `A_log` and `dt_bias`."""
    check_unused(
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        use_graph=use_graph,
    )
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate and use_gate_in_kernel are True, so lower_bound must be given.")
    kwargs |= {
        "scale": scale,
        "initial_state": initial_state,
        "output_final_state": output_final_state,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        "use_gate_in_kernel": use_gate_in_kernel,
        "use_beta_sigmoid_in_kernel": use_beta_sigmoid_in_kernel,
        "allow_neg_eigval": allow_neg_eigval,
        "lower_bound": lower_bound,
        "state_v_first": state_v_first,
        "cu_seqlens": cu_seqlens,
    }
    return fused_recurrent_kda(q, k, v, g, beta, **kwargs)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Scanned:
    """As `chunk_kda`."""
    if use_gate_in_kernel:
        g = computed_decay(zero_padding(g, cu_seqlens), A_log, dt_bias, lower_bound)
    raw = zero_padding(beta, cu_seqlens) if use_beta_sigmoid_in_kernel else beta
    beta = write_strength(raw, v, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    op = DeltaRule(scale=scale, normalize_qk=use_qk_l2norm_in_kernel)
    state = initial_state, output_final_state, read_keywords(kwargs, state_v_first), cu_seqlens
    return scan(op, (q, k, v), *state, g=g, beta=beta)
