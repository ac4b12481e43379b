"""NATTEN's neighborhood attention.

The arguments from `attention_kwargs` to `torch_compile` choose and tune its kernels, so any value
gives the same result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Size, Tensor

from attnd.compat._call import Plan, attend
from attnd.compat._common import TOKEN_MAJOR, check_layout, refuse
from attnd.operators import Dense, Neighborhood, Operator
from attnd.result import Result

Sizes: TypeAlias = int | Sequence[int]
Flags: TypeAlias = bool | Sequence[bool] | None


def _function(*axes: str) -> Callable[..., Any]:
    def na(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        is_causal: Flags = False,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        attention_kwargs: object = None,
        backend: object = None,
        q_tile_shape: object = None,
        kv_tile_shape: object = None,
        backward_q_tile_shape: object = None,
        backward_kv_tile_shape: object = None,
        backward_kv_splits: object = None,
        backward_use_pt_reduction: bool = False,
        run_persistent_kernel: bool = True,
        kernel_schedule: object = None,
        torch_compile: bool = False,
        return_lse: bool = False,
    ) -> Any:
        """A query sees a window of keys, which moves inward at a border, and any additional keys.

        Tensors are [batch, one to three axes, heads, dim], and the additional ones have one axis.
        """
        check_layout(("batch", *axes, "heads", "dim"), query=query, key=key, value=value)
        grid = list(query.shape[1:-2])
        for name, x in ("key", key), ("value", value):
            if list(x.shape[1:-2]) != grid:
                raise ValueError(f"{name} is {list(x.shape)}, but query's grid is {grid}.")
        q, k, v = (x.flatten(1, -3) for x in (query, key, value))
        has_more = additional_keys is not None or additional_values is not None
        window, scale = (kernel_size, stride, dilation, is_causal), scale or None
        near = _attend_window((q, k, v), grid, *window, scale, bool(return_lse) or has_more)
        out, lse = near.out, near.lse
        if has_more:
            out, lse = _join(near, q, additional_keys, additional_values, scale)
        out = out.unflatten(1, grid)
        return (out, lse.unflatten(1, grid)) if return_lse and lse is not None else out

    na.__name__ = na.__qualname__ = f"na{len(axes)}d"
    return na


na1d = _function("tokens")
na2d = _function("height", "width")
na3d = _function("frames", "height", "width")


def _attend_window(
    qkv: tuple[Tensor, Tensor, Tensor],
    grid: list[int],
    kernel_size: Sizes,
    stride: Sizes,
    dilation: Sizes,
    is_causal: Flags,
    scale: float | None,
    lse: bool,
) -> Result[Tensor]:
    sizes = _for_each_axis("kernel_size", kernel_size, len(grid), 2)
    strides = _for_each_axis("stride", 1 if stride is None else stride, len(grid), 1)
    dilations = _for_each_axis("dilation", 1 if dilation is None else dilation, len(grid), 1)
    causal = _for_each_axis("is_causal", is_causal or False, len(grid), 0)
    if any(x * y > side for x, y, side in zip(sizes, dilations, grid, strict=True)):
        raise ValueError(
            f"kernel_size {sizes} times dilation {dilations} must fit in the grid, {grid}."
        )
    if any(step > size for step, size in zip(strides, sizes, strict=True)):
        raise ValueError(f"stride is {strides}, but must be at most kernel_size, {sizes}.")
    if all(step == 1 for step in strides) and not any(causal):
        op = Neighborhood(
            grid=grid, size=sizes, dilation=dilations, shift_borders=True, scale=scale
        )
        return attend(op, *qkv, lse=lse)
    if len(grid) > 1:
        refuse("a stride or is_causal on several axes", "Only na1d takes them.")
    line = {"size": sizes[0], "stride": strides[0], "dilation": dilations[0], "causal": causal[0]}
    return attend(Dense(scale=scale), *qkv, _plan_line, line, lse=lse)


def _for_each_axis(name: str, given: Any, axes: int, least: int) -> list[int]:
    values = list(given) if isinstance(given, list | tuple) else [given] * axes
    if len(values) != axes or not all(isinstance(x, int) and x >= least for x in values):
        kind = f"an integer of at least {least}" if least else "a bool"
        raise ValueError(f"{name} is {given!r}, but must be {kind}, or {axes} of them.")
    return values


def _plan_line(
    op: Operator, q: Size, k: Size, size: int, stride: int, dilation: int, causal: bool
) -> Plan:
    """Puts the tokens that are `dilation` apart side by side, which makes each window one span."""
    tokens, ranges, first = torch.arange(q[1], device="cpu"), [], 0
    groups = [tokens[start::dilation] for start in range(dilation)]
    for length in map(len, groups):
        place = tokens[:length]
        # The queries of a stride share the window of their last, or else of their middle one.
        leader = place - place % stride + (stride - 1 if causal else stride // 2)
        start = leader.clamp(max=length - 1) - (size - 1 if causal else size // 2)
        start = start.clamp(0, length - size)
        ranges.append(torch.stack([start, place + 1 if causal else start + size], -1) + first)
        first += length
    order = (torch.arange(q[0], device="cpu")[:, None], torch.cat(groups)) if dilation > 1 else None
    return Plan(
        op, {"key_ranges": torch.cat(ranges)[:, None].expand(q[0], -1, -1, -1)}, order, order
    )


def _join(
    near: Result[Tensor], q: Tensor, keys: Any, values: Any, scale: float | None
) -> tuple[Tensor, Tensor]:
    """`out` and `lse` of one softmax over the window and these keys."""
    check_layout(TOKEN_MAJOR, additional_keys=keys, additional_values=values)
    far = attend(Dense(scale=scale), q, keys, values, lse=True)
    assert near.lse is not None
    assert far.lse is not None
    share = (far.lse - near.lse).sigmoid()[..., None]
    out = near.out.float().lerp(far.out.float(), share)
    return out.to(q.dtype), torch.logaddexp(near.lse, far.lse)
