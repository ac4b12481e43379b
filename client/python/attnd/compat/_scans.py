"""What FLA's functions share: their gates, their leftover keywords, and the call itself."""

from __future__ import annotations

import itertools
import math
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor
from torch.nn import functional

from attnd.compat._call import Plan, Tokens, attend
from attnd.compat._common import TOKEN_MAJOR, check_layout, offsets, refuse
from attnd.operators import Operator

Scanned: TypeAlias = tuple[Tensor, Tensor | None]
"""`out`, and the final state if it was asked for."""

# No value of these can change a scan. They tune FLA's kernels, or transformers hands them on.
_BYSTANDERS = frozenset(
    {"chunk_size", "chunk_indices", "cu_seqlens_cpu", "disable_recompute", "safe_gate"}
    | {"max_num_seqs", "use_cache", "return_dict", "num_items_in_batch"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
    | {"cu_seq_lens_k", "max_length_q", "max_length_k"}
)


def scan(
    op: Operator,
    qkv: tuple[Tensor, Tensor, Tensor],
    initial_state: Tensor | None,
    output_final_state: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
    *,
    reverse: bool = False,
    out: Tensor | None = None,
    **gates: Tensor | None,
) -> Scanned:
    """`gates` are `g` and `beta`, as the server takes them."""
    q, k, v = qkv
    tensors = {"q": q, "k": k, "v": v}
    check_layout(TOKEN_MAJOR, **tensors)
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    tensors = {name: x.to(dtype) for name, x in tensors.items()}
    tensors |= {name: x for name, x in gates.items() if x is not None}
    tokens = q.shape[1]
    for name, x in tensors.items():
        if x.shape[1:2] != (tokens,):
            raise ValueError(f"{name} is {list(x.shape)}, but q has {tokens} tokens.")
    if initial_state is not None:
        tensors["initial_state"] = (initial_state.mT if state_v_first else initial_state).float()

    layout = {"cu_seqlens": cu_seqlens, "reverse": bool(reverse)}
    q, k, v = (tensors.pop(name) for name in "qkv")
    result = attend(op, q, k, v, _plan, layout, inputs=tensors, state=bool(output_final_state))
    scanned = result.out.to(qkv[0].dtype)
    if out is not None:
        if out.shape != scanned.shape:
            raise ValueError(f"out is {list(out.shape)}, but must be {list(scanned.shape)}.")
        scanned = out.copy_(scanned)
    state = result.state
    return scanned, state.mT.contiguous() if state_v_first and state is not None else state


def _plan(op: Operator, q: Size, k: Size, cu_seqlens: Tensor | None, reverse: bool) -> Plan:
    cuts = None if cu_seqlens is None else offsets("cu_seqlens", cu_seqlens, q[1])
    tokens: Tokens = None if cuts is None else slice(int(cuts[-1]))  # The rest is padding.
    if reverse:
        rows = torch.arange(q[0], device="cpu")[:, None]
        tokens = rows, _reversal([0, q[1]] if cuts is None else cuts.tolist())
    return Plan(op, {"cu_seqlens": cuts}, tokens, tokens)


def _reversal(cuts: list[int]) -> Tensor:
    """The indices that reverse each sequence in its place."""
    order = torch.arange(cuts[-1], device="cpu")
    for start, end in itertools.pairwise(cuts):
        order[start:end] = order[start:end].flip(0)
    return order


def zero_padding(gate: Tensor | None, cu_seqlens: Tensor | None) -> Tensor | None:
    """Padding may hold NaN, which the computing of a raw gate would carry into the gradients."""
    if gate is None or cu_seqlens is None or not torch.is_grad_enabled():
        return gate
    end = torch.as_tensor(cu_seqlens, device=gate.device).flatten()[-1:].sum()
    is_padding = torch.arange(gate.shape[1], device=gate.device) >= end
    return gate.masked_fill(is_padding.view(-1, *[1] * (gate.ndim - 2)), 0)


def joint_decay(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first.float() + second.float()


def computed_decay(
    g: Tensor | None, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None
) -> Tensor:
    """What `use_gate_in_kernel` makes of a raw `g`, [batch, tokens, heads] or with a dim."""
    if g is None:
        raise ValueError("use_gate_in_kernel is True, so g must be the raw gate, not None.")
    g = g.float()
    if dt_bias is not None:
        g = g + _parameter("dt_bias", dt_bias, g.shape[2:])
    rate = 1.0 if a_log is None else _parameter("A_log", a_log, (g.shape[2], 1)[: g.ndim - 2]).exp()
    if lower_bound is None:
        return -rate * functional.softplus(g)
    return lower_bound * torch.sigmoid(rate * g)


def _parameter(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.numel() != (size := math.prod(shape)):
        raise ValueError(f"{name} is {list(x.shape)}, but this g needs {size} values.")
    return x.float().reshape(shape)


def write_strength(
    beta: Tensor | None, v: Tensor, sigmoid: bool = False, allow_neg_eigval: bool = False
) -> Tensor:
    """`beta` as the server takes it."""
    if allow_neg_eigval and not sigmoid:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True.")
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    if beta.ndim == 4:
        refuse("a beta for each channel", "Pass one for each head: [batch, tokens, heads].")
    return beta.float().sigmoid() * (2 if allow_neg_eigval else 1) if sigmoid else beta


def read_keywords(keywords: dict[str, Any], state_v_first: bool = False) -> bool:
    """Checks what is left of a function's **kwargs, and gives `state_v_first`, or its old name."""
    if keywords.pop("head_first", False):
        refuse("head_first=True", "As in today's FLA, pass [batch, tokens, heads, dim].")
    state_v_first = keywords.pop("transpose_state_layout", False) or state_v_first
    if unknown := sorted([name for name in keywords if name not in _BYSTANDERS]):
        raise TypeError(f"Unexpected keyword arguments: {', '.join(unknown)}.")
    return state_v_first
