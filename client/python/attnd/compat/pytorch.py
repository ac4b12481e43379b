"""`torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any

import torch
from torch import Size, Tensor

from attnd._core._pytorch import autocast, needs_autograd
from attnd.client import Client
from attnd.compat import _masks
from attnd.compat._call import Plan, Planner, attend
from attnd.compat._common import check_broadcasts, refuse
from attnd.operators import BlockSparse, Dense, Operator
from attnd.paths import Path


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Tensors are [..., heads, tokens, dim], and `is_causal` aligns the first query and key.

    `attn_mask` may be any bool mask or any additive one, which gets a gradient if it requires one.
    """
    rest = attn_mask, dropout_p, is_causal, scale, enable_gqa
    return attend_as_pytorch(None, None, query, key, value, *rest)[0]


def attend_as_pytorch(
    client: Client | None,
    op: Operator | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Path]:
    """SDPA through any client. An `op` says which keys a query sees, in place of a mask."""
    for name, x in {"query": query, "key": key, "value": value}.items():
        _check(name, x, enable_gqa)
    # Where no axis is named as heads, all are batch: it has the higher limit and its own ranges.
    has_heads = enable_gqa or max(query.ndim, key.ndim, value.ndim) > 3
    q, k, v = (x if has_heads else x.unsqueeze(-3) for x in (query, key, value))
    batch, heads, kv_heads = _sizes(q, k, v, enable_gqa)
    q, k, v = _fold(q, batch, heads), _fold(k, batch, kv_heads), _fold(v, batch, kv_heads)
    queries, keys = q.shape[2], k.shape[2]
    leading = (*batch, heads) if has_heads else batch

    planner: Planner | None = None
    layout: dict[str, Any] = {}
    bias = None
    if (offset := _causal_offset(attn_mask, is_causal, queries, keys)) is not None:
        planner, layout = _plan_causal, {"offset": offset}
    elif attn_mask is not None:
        check_broadcasts("attn_mask", attn_mask, (*leading, queries, keys))
        mask = _prepared(attn_mask, len(leading) + 2, q.device)
        mask = mask if has_heads else mask.unsqueeze(-3)
        if needs_autograd([mask]):
            bias = _as_bias(mask, batch, keys)
            planner, layout = (_plan_causal, {"offset": 0}) if is_causal else (None, {})
        else:
            planner, layout = plan_mask, {"mask": mask, "batch": batch, "is_causal": is_causal}
    if op is None:
        op = Dense(scale=scale)
    elif planner is not None or bias is not None:
        refuse(f"{type(op).__name__} together with a mask", "Leave this layer dense.")
    elif op.scale is None:
        op = dataclasses.replace(op, scale=scale)
    if dropout_p:
        op = dataclasses.replace(op, dropout=dropout_p)

    q, k, v = (x.transpose(1, 2) for x in autocast({"q": q, "k": k, "v": v}).values())
    result = attend(op, q, k, v, planner, layout, inputs={"bias": bias}, client=client)
    out = result.out.transpose(1, 2)
    # As in PyTorch's fused kernels, heads and tokens keep the order that they had in memory.
    if not (query.ndim == 4 and query.stride(1) < query.stride(2)):
        out = out.contiguous()
    return out.view(*leading, queries, v.shape[3]), result.path


def _check(name: str, x: object, enable_gqa: bool) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be a PyTorch tensor.")
    if x.is_nested:
        refuse(f"a nested {name}", "Pass its values and offsets to flash_attn_varlen_func.")
    if x.ndim < 2 + enable_gqa:
        axes = "heads, tokens, dim" if enable_gqa else "tokens, dim"
        raise ValueError(f"{name} is {list(x.shape)}, but must be [..., {axes}].")


def _sizes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[list[int], int, int]:
    """The batch's shape, and the heads of the queries and of the keys and values."""
    counts = [x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v)]
    heads = counts[0] if enable_gqa else max(counts)
    if not all(n and heads % n == 0 if enable_gqa else n in (1, heads) for n in counts):
        rule = "divide the first" if enable_gqa else "be equal or 1, unless enable_gqa=True"
        raise ValueError(f"query, key and value have {counts} heads, which must {rule}.")
    batches = [list(x.shape[:-3]) for x in (q, k, v)]
    batch = [1] * max(len(shape) for shape in batches)
    for shape in batches:
        for axis, size in enumerate(shape, len(batch) - len(shape)):
            if batch[axis] == 1:
                batch[axis] = size
            elif size != 1 and size != batch[axis]:
                raise ValueError(f"query, key and value have batches {batches}: they must match.")
    _, of_k, of_v = counts
    return batch, heads, of_k if of_k == of_v else math.lcm(of_k, of_v)


def _fold(x: Tensor, batch: list[int], heads: int) -> Tensor:
    """[..., its heads, rows, columns] as [batch, heads, rows, columns]."""
    if x.ndim > 2 and 1 < x.shape[-3] < heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    return x.expand(*batch, heads, -1, -1).reshape(math.prod(batch), heads, *x.shape[-2:])


def _causal_offset(mask: Any, is_causal: bool, queries: int, keys: int) -> int | None:
    """The last key that the first query sees, if the mask is causal and no more."""
    if mask is None:
        return 0 if is_causal else None
    bias = sys.modules.get("torch.nn.attention.bias")  # Slow to import, so left to its users.
    if bias is None or not isinstance(mask, bias.CausalBias):
        return None
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False.")
    # As in PyTorch, one that starts at the top left fits any size.
    if mask.variant.name == "UPPER_LEFT" or mask.seq_len_q == mask.seq_len_kv:
        return 0
    if (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys, but there are "
            f"{queries} and {keys}."
        )
    return keys - queries


def _prepared(mask: Tensor, axes: int, device: torch.device) -> Tensor:
    """It gets so many axes, and still broadcasts."""
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"attn_mask has the type {mask.dtype}, but must be bool or a float type.")
    # Each copy that `expand` made has a gradient of its own.
    mask = (mask if needs_autograd([mask]) else _masks.unexpanded(mask))[
        (None,) * (axes - mask.ndim)
    ]
    # Autocast narrows the mask too, which turns float32's least value into -inf.
    if torch.is_autocast_enabled(device.type) and mask.dtype not in (torch.bool, torch.float64):
        return mask.to(torch.get_autocast_dtype(device.type))
    return mask


def _as_bias(mask: Tensor, batch: list[int], keys: int) -> Tensor:
    """[..., heads, queries, keys] with one batch axis. It still broadcasts, but not over keys."""
    mask = mask.expand(*mask.shape[:-1], keys)
    if mask.dtype == torch.float64:
        mask = mask.float()
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(1, *mask.shape[-3:])
    return _fold(mask, batch, mask.shape[-3])


def _plan_causal(op: Operator, q: Size, k: Size, offset: int) -> Plan:
    if offset == k[1] - q[1]:
        return Plan(Dense(causal=True, **_common_fields(op)), {})
    ends = (torch.arange(q[1]) + offset + 1).clamp(min=0)
    ranges = torch.stack([torch.zeros_like(ends), ends], -1)
    return Plan(op, {"key_ranges": ranges[:, None].expand(q[0], -1, -1, -1)})


def plan_mask(
    op: Operator, q: Size, k: Size, mask: Tensor, batch: list[int], is_causal: bool
) -> Plan:
    shape = q[2], q[1], k[1]
    if 0 in (q[0], *shape):
        return Plan(op, {})
    if mask.dtype != torch.bool and not _masks.only_hides(mask):
        plan = _plan_causal(op, q, k, 0) if is_causal else Plan(op, {})
        return Plan(plan.op, plan.inputs | {"bias": _as_bias(mask, batch, k[1])})
    if is_causal:
        earlier = torch.ones(shape[1:], dtype=torch.bool, device=mask.device).tril()
        mask = mask.where(earlier, False if mask.dtype == torch.bool else -math.inf)
    if mask.dtype == torch.bool:
        return Plan(*_masked(op, mask, batch, shape))
    visible, even = _masks.from_additive(mask)
    zeroed = _fold(even, batch, even.shape[-3]).transpose(1, 2) if even.any() else None
    return Plan(*_masked(op, visible, batch, shape), zeroed=zeroed)


def _masked(
    op: Operator, visible: Tensor, batch: list[int], shape: tuple[int, int, int]
) -> tuple[Operator, dict[str, Any]]:
    heads, queries, keys = shape
    if visible.all():
        return op, {}
    visible = visible.expand(*visible.shape[:-1], keys)
    first = visible[..., :1, :, :]
    if (visible == first).all() and (ranges := _masks.key_ranges(first[..., 0, :, :])) is not None:
        ranges = ranges.expand(*batch, queries, -1, -1)
        return op, {"key_ranges": ranges.reshape(-1, *ranges.shape[-3:])}
    # Blocks of one token can say anything, at a byte for each score.
    shared = math.prod(visible.shape[:-3]) == 1
    visible = visible.expand(*visible.shape[:-3], *shape)
    block_map = visible.reshape(shape) if shared else _fold(visible, batch, heads)
    return BlockSparse(block_size=1, **_common_fields(op)), {"block_map": block_map}


def _common_fields(op: Operator) -> dict[str, Any]:
    return {x.name: getattr(op, x.name) for x in dataclasses.fields(Operator)}
