"""A stateless call as operators of torch.library, which torch.compile keeps inside its graph.

It is imported by the first call that is compiled. A graph holds only numbers, text and tensors, so
it names the executor by its key, and the tensors in one string.
"""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from attnd import errors, operators
from attnd._core import _autograd, _calls, _executor, _pytorch, _work
from attnd._core._waiting import finish
from attnd.inputs import Inputs
from attnd.operators import Operator
from attnd.result import Result
from attnd.times import StageTimes

# Every call is planned on the host, so a CUDA graph couldn't replay it.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_NAMES = ("q", "k", "v", *Inputs.__annotations__)
_NO_TIMES = StageTimes(*[0.0] * len(StageTimes._fields))
_UNKNOWN = "?"


def forward(
    key: int, op: Operator, given: dict[str, Any], lse: bool, state: bool
) -> Result[Any] | None:
    """None if the call has to be a graph break, as when it is malformed."""
    ints: list[int] = []
    floats: list[float] = []
    if not isinstance(op, Operator) or any(name not in _NAMES for name in given):
        return None
    if torch.autograd.forward_ad._current_level >= 0:  # An operator would drop the tangents.
        return None
    spelling = _spell([op.kind, *op._fields().items()], ints, floats)
    tensors = {
        name: torch.tensor(x) if name in _work.INDICES and isinstance(x, list | tuple) else x
        for name, x in given.items()
        if x is not None
    }
    if _UNKNOWN in spelling or not all(isinstance(x, Tensor) for x in tensors.values()):
        return None
    if any(name not in tensors or tensors[name].ndim != 4 for name in "qkv"):
        return None
    tensors = _pytorch.autocast(tensors)
    saves_lse = op.has_lse and _pytorch.needs_autograd(tensors.values())
    out, sums, last = _forward(
        key, spelling, ints, floats, " ".join(tensors), [*tensors.values()], lse or saves_lse, state
    )
    return Result(out, sums if lse else None, last if state else None, _NO_TIMES, "compiled")


def _spell(x: object, ints: list[int], floats: list[float]) -> str:
    """`x` as JSON with a slot for each number, since a graph may keep its numbers symbolic."""
    if x is None or isinstance(x, bool):
        return "null" if x is None else "true" if x else "false"
    if isinstance(x, str):
        return f'"{x}"'
    if isinstance(x, int):
        ints.append(x)
        return f"{{0[{len(ints) - 1}]}}"
    if isinstance(x, float):
        floats.append(x)
        return f"{{1[{len(floats) - 1}]}}"
    if isinstance(x, list | tuple):
        return "[" + ",".join([_spell(y, ints, floats) for y in x]) + "]"
    return _UNKNOWN


def _read(spelling: str, ints: list[int], floats: list[float]) -> Operator:
    kind, *fields = json.loads(spelling.format(ints, [json.dumps(x) for x in floats]))
    return operators.KINDS[kind](**dict(fields))


def _find(key: int) -> _executor.Executor:
    if (executor := _executor.BY_KEY.get(key)) is None:
        raise errors.closed("this graph")
    return executor


@torch.library.custom_op("attnd::forward", mutates_args=(), tags=_TAGS)
def _forward(
    key: int,
    op: str,
    ints: list[int],
    floats: list[float],
    names: str,
    tensors: list[Tensor],
    lse: bool,
    state: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A result that wasn't asked for is empty."""
    given = dict(zip(names.split(), tensors, strict=True))
    result = finish(_calls.forward(_find(key), _read(op, ints, floats), given, None, lse, state))
    out, sums, last = (
        result.out.new_empty(0) if x is None else x for x in (result.out, result.lse, result.state)
    )
    return out, sums, last


@_forward.register_fake
def _(
    key: int, op: str, ints: Any, floats: Any, names: str, tensors: Any, lse: bool, state: bool
) -> tuple[Tensor, ...]:
    given = dict(zip(names.split(), tensors, strict=True))
    q, v, kind = given["q"], given["v"], op.split('"')[1]
    sequences = given["cu_seqlens"].numel() - 1 if "cu_seqlens" in given else v.shape[0]
    shapes = _work.output_shapes(q.shape, v.shape, kind * (kind in operators.RECURRENT), sequences)
    sums = q.new_empty(shapes["lse"], dtype=torch.float32) if lse else q.new_empty(0)
    last = q.new_empty(shapes["state"], dtype=torch.float32) if state else q.new_empty(0)
    return q.new_empty(shapes["out"]), sums, last


@torch.library.custom_op("attnd::backward", mutates_args=(), tags=_TAGS)
def _backward(
    key: int, op: str, ints: list[int], floats: list[float], names: str, tensors: list[Tensor]
) -> list[Tensor]:
    """The gradients of those of the tensors that have one, in their order."""
    _autograd.obey_deterministic_mode()
    given = dict(zip(names.split(), tensors, strict=True))
    gradients = finish(_calls.backward(_find(key), _read(op, ints, floats), given, None))
    return [
        getattr(gradients, f"d_{name}").to(x.device)
        for name, x in given.items()
        if name in _work.DIFFERENTIABLE
    ]


@_backward.register_fake
def _(key: int, op: str, ints: Any, floats: Any, names: str, tensors: Any) -> list[Tensor]:
    given = zip(names.split(), tensors, strict=True)
    return [x.new_empty(x.shape) for name, x in given if name in _work.DIFFERENTIABLE]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *ctx.call, names, tensors, ctx.has_lse, ctx.has_state = inputs
    ctx.names = names.split()
    ctx.save_for_backward(*tensors, *(output[:2] if ctx.has_lse else ()))


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, d_state: Tensor) -> tuple[Any, ...]:
    given = dict(zip([*ctx.names, "out", "lse"], ctx.saved_tensors, strict=False))
    given["d_out"] = d_out
    if ctx.has_lse:
        given["d_lse"] = d_lse
    if ctx.has_state:
        given["d_state"] = d_state
    found = iter(_backward(*ctx.call, " ".join(given), [*given.values()]))
    gradients = [next(found) if name in _work.DIFFERENTIABLE else None for name in ctx.names]
    # An empty list counts as a list of tensors, which needs a list of gradients.
    for_numbers: list[Any] = [None if numbers else [] for numbers in ctx.call[2:]]
    return None, None, *for_numbers, None, gradients, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
