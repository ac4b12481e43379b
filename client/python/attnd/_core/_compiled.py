"""A stateless call as operators of torch.library, which torch.compile keeps inside its graph.

It is imported by the first call that is compiled. A graph holds only numbers, text and tensors, so
it names the executor by its key, code by its import path, and the tensors in one string.
"""

from __future__ import annotations

import functools
import json
import pkgutil
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from attnd import errors, operators
from attnd._core import _autograd, _calls, _executor, _pytorch, _work
from attnd._core._waiting import finish
from attnd.operators import Operator
from attnd.result import Gradients, Result
from attnd.times import StageTimes

# Every call is planned on the host, so a CUDA graph couldn't replay it.
TAGS = (torch.Tag.cudagraph_unsafe,)
_NO_TIMES = StageTimes(*[0.0] * len(StageTimes._fields))
_UNKNOWN = "?"

find = functools.cache(pkgutil.resolve_name)


class Runner:
    """Carries out a graph's call when the graph runs. A gradient goes by its input's name."""

    def __init__(self, key: int) -> None:
        if (executor := _executor.BY_KEY.get(key)) is None:
            raise errors.closed("this graph")
        self._executor = executor

    def forward(
        self, op: Operator, given: dict[str, Any], lse: bool, state: bool
    ) -> dict[str, Any]:
        result = finish(_calls.forward(self._executor, op, given, None, lse, state))
        return {"out": result.out, "lse": result.lse, "state": result.state}

    def backward(self, op: Operator, given: dict[str, Any], d_bias: bool) -> dict[str, Any]:
        gradients = finish(_calls.backward(self._executor, op, given, None, d_bias))
        return {x: getattr(gradients, f"d_{x}") for x in _work.differentiated(given, d_bias)}


def forward(
    runner: list[Any], op: Operator, given: dict[str, Any], lse: bool, state: bool
) -> Result[Any] | None:
    """None if the call has to be a graph break, as when it is malformed.

    `runner` is a `Runner` class, and then its arguments.
    """
    if _pytorch.needs_autograd([given.get("alibi_slopes")]):
        return None
    if (call := _describe(runner, op, _calls.seeded(op, given))) is None:
        return None
    saves_lse = op.has_lse and _pytorch.needs_autograd(call[-1])
    out, sums, last = _forward(*call, lse or saves_lse, state)
    return Result(out, sums if lse else None, last if state else None, _NO_TIMES, "compiled")


def backward(
    runner: list[Any], op: Operator, given: dict[str, Any], d_bias: bool
) -> Gradients[Any] | None:
    """As `forward`, for a caller that asks for gradients itself."""
    if (call := _describe(runner, op, given)) is None or _pytorch.needs_autograd(call[-1]):
        return None
    names = _work.differentiated(given, d_bias)
    found = dict(zip(names, _backward(*call, d_bias, False), strict=True))
    fields: dict[str, Any] = {f"d_{name}": found.get(name) for name in _work.DIFFERENTIABLE}
    return Gradients(**fields, times=_NO_TIMES, path="compiled")


def _describe(
    runner: list[Any], op: Operator, given: dict[str, Any]
) -> tuple[str, list[int], list[float], str, list[Tensor]] | None:
    """The arguments that both operators begin with."""
    ints: list[int] = []
    floats: list[float] = []
    # An operator would drop a forward-mode tangent.
    if not isinstance(op, Operator) or torch.autograd.forward_ad._current_level >= 0:
        return None
    spelling = _spell([op.kind, [*op._fields().items()], *runner], ints, floats)
    tensors = {
        name: torch.tensor(x) if name in _work.INDICES and isinstance(x, list | tuple) else x
        for name, x in given.items()
        if x is not None
    }
    if _UNKNOWN in spelling or not all(isinstance(x, Tensor) for x in tensors.values()):
        return None
    if any(name not in tensors or tensors[name].ndim != 4 for name in "qkv"):
        return None
    return spelling, ints, floats, " ".join(tensors), [*tensors.values()]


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
    if isinstance(x, type | FunctionType):
        return f'"{x.__module__}:{x.__name__}"'
    return _UNKNOWN


def _read(spelling: str, ints: list[int], floats: list[float]) -> tuple[Runner, Operator]:
    text = spelling.format(ints, [json.dumps(x) for x in floats])
    kind, fields, runner, *arguments = json.loads(text)
    return find(runner)(*arguments), operators.KINDS[kind](**dict(fields))


@torch.library.custom_op("attnd::forward", mutates_args=(), tags=TAGS)
def _forward(
    call: str,
    ints: list[int],
    floats: list[float],
    names: str,
    tensors: list[Tensor],
    lse: bool,
    state: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A result that wasn't asked for is empty."""
    runner, op = _read(call, ints, floats)
    results = runner.forward(op, dict(zip(names.split(), tensors, strict=True)), lse, state)
    out, sums, last = (results["out"].new_empty(0) if x is None else x for x in results.values())
    return out, sums, last


@_forward.register_fake
def _(
    call: str, ints: Any, floats: Any, names: str, tensors: Any, lse: bool, state: bool
) -> tuple[Tensor, ...]:
    given = dict(zip(names.split(), tensors, strict=True))
    q, v, kind = given["q"], given["v"], call.split('"')[1]
    sequences = given["cu_seqlens"].numel() - 1 if "cu_seqlens" in given else v.shape[0]
    shapes = _work.output_shapes(q.shape, v.shape, kind * (kind in operators.RECURRENT), sequences)
    sums = q.new_empty(shapes["lse"], dtype=torch.float32) if lse else q.new_empty(0)
    last = q.new_empty(shapes["state"], dtype=torch.float32) if state else q.new_empty(0)
    return q.new_empty(shapes["out"]), sums, last


@torch.library.custom_op("attnd::backward", mutates_args=(), tags=TAGS)
def _backward(
    call: str,
    ints: list[int],
    floats: list[float],
    names: str,
    tensors: list[Tensor],
    d_bias: bool,
    for_autograd: bool,
) -> list[Tensor]:
    """The gradients of those of the tensors that have one, in their order.

    Autograd wants each on its tensor's device. `Client.backward` gives all on q's.
    """
    given = dict(zip(names.split(), tensors, strict=True))
    runner, op = _read(call, ints, floats)
    gradients = runner.backward(
        _autograd.for_current_mode(op) if for_autograd else op, given, d_bias
    )
    return [
        gradients[name].to(given[name if for_autograd else "q"].device)
        for name in _work.differentiated(given, d_bias)
    ]


@_backward.register_fake
def _(
    call: str, ints: Any, floats: Any, names: str, tensors: Any, d_bias: bool, for_autograd: bool
) -> Any:
    given = dict(zip(names.split(), tensors, strict=True))
    return [
        given[name].new_empty(given[name].shape, device=given[name if for_autograd else "q"].device)
        for name in _work.differentiated(given, d_bias)
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *ctx.call, names, tensors, ctx.has_lse, ctx.has_state = inputs
    ctx.names = names.split()
    ctx.d_bias = "bias" in ctx.names and tensors[ctx.names.index("bias")].requires_grad
    ctx.save_for_backward(*tensors, *(output[:2] if ctx.has_lse else ()))


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, d_state: Tensor) -> tuple[Any, ...]:
    given = dict(zip([*ctx.names, "out", "lse"], ctx.saved_tensors, strict=False))
    given["d_out"] = d_out
    if ctx.has_lse:
        given["d_lse"] = d_lse
    if ctx.has_state:
        given["d_state"] = d_state
    found = _backward(*ctx.call, " ".join(given), [*given.values()], ctx.d_bias, True)
    by_name = dict(zip(_work.differentiated(given, ctx.d_bias), found, strict=True))
    gradients = [by_name.get(name) for name in ctx.names]
    # An empty list counts as a list of tensors, which needs a list of gradients.
    for_numbers: list[Any] = [None if numbers else [] for numbers in ctx.call[1:]]
    return None, *for_numbers, None, gradients, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
