"""A stateless call as a node of PyTorch's autograd. It is imported by the first that needs it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from attnd import operators
from attnd._core import _arrays, _calls, _pytorch, _work
from attnd._core._executor import Executor
from attnd._core._waiting import finish
from attnd.buffer import BufferTensor, SavedTensor
from attnd.inputs import Into
from attnd.operators import Operator
from attnd.result import Result


@dataclasses.dataclass
class _Call:
    """All of a call but its PyTorch tensors, which autograd keeps and watches for changes."""

    executor: Executor
    op: Operator
    names: list[str]
    """The names of the tensors, in order."""
    constants: dict[str, Any]

    def inputs(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        constants = {name: _as_saved(name, x) for name, x in self.constants.items()}
        return constants | dict(zip(self.names, tensors, strict=True))


def forward(
    executor: Executor,
    op: Operator,
    given: dict[str, Any],
    into: Into,
    return_lse: bool,
    return_state: bool,
) -> Result[Any]:
    if _work.destinations(into):
        raise ValueError(
            "into can't take the results of inputs that require a gradient. Leave it out, or make "
            "the call under torch.no_grad()."
        )
    if not _arrays.is_torch(given["q"]):
        raise TypeError(
            f"q is a {type(given['q']).__name__}, but another input requires a gradient. Pass a "
            "PyTorch tensor, so that autograd can follow the results."
        )
    if _pytorch.needs_autograd([given.get("alibi_slopes")]):
        raise NotImplementedError(
            "alibi_slopes requires a gradient, but slopes are constants. To learn them, pass the "
            "bias that they make."
        )
    given = {name: _snapshot_if_foreign(name, x) for name, x in _calls.seeded(op, given).items()}
    tensors = {n: x for n, x in given.items() if _arrays.is_torch(x) and n not in _work.INDICES}
    constants = {name: _frozen(name, x) for name, x in given.items() if name not in tensors}
    operators.encode(op)  # It says what an operator is, if this is none.
    call = _Call(executor, op, list(tensors), constants)
    out, lse, state, rest = _Forward.apply(call, return_lse, return_state, *tensors.values())
    return Result(out, lse if return_lse else None, state, *rest)


def _snapshot_if_foreign(name: str, x: Any) -> Any:
    """Autograd can't see a change that another library makes, even through a PyTorch view."""
    adopted = _arrays.adopt(name, x)
    return adopted.clone() if adopted is not x and _arrays.is_torch(adopted) else adopted


def _frozen(name: str, x: Any) -> Any:
    """A copy of what its owner could change before the backward pass, unseen by autograd."""
    if type(x) is BufferTensor:
        return SavedTensor(x)  # It is copied only if it is about to be overwritten.
    if name in _work.INDICES and (_arrays.is_array(x) or isinstance(x, Sequence)):
        return _arrays.as_int32(name, x)
    return x.copy() if isinstance(x, np.ndarray) else x


def _as_saved(name: str, x: Any) -> Any:
    if type(x) is not SavedTensor:
        return x
    if x.value is None:
        raise RuntimeError(
            f"{name}, a BufferTensor, has been overwritten since this graph's first backward pass, "
            "so the graph can't have another. Run the forward pass again."
        )
    return x.value


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, lse: bool, state: bool, *tensors: torch.Tensor) -> Any:
        inputs, lse = call.inputs(tensors), lse or call.op.has_lse
        result = finish(_calls.forward(call.executor, call.op, inputs, None, lse, state))
        ctx.call = call
        # These two spare the server a forward pass. An operator with no lse has no use for out.
        ctx.save_for_backward(result.out if call.op.has_lse else None, result.lse, *tensors)
        ctx.set_materialize_grads(False)
        return result.out, result.lse, result.state, (result.times, result.path)

    @staticmethod
    @_pytorch.untraced
    def backward(ctx: Any, *d_results: Any) -> Any:
        needed = ctx.needs_input_grad[3:]
        gradients = _Backward.apply(ctx.call, needed, *d_results[:3], *ctx.saved_tensors)
        return None, None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError("attnd has no forward mode. Take gradients with backward().")


class _Backward(torch.autograd.Function):
    """A node too, since `once_differentiable` silently drops a penalty on the gradients."""

    @staticmethod
    def forward(ctx: Any, call: _Call, needed: tuple[bool, ...], *given: Any) -> Any:
        d_out, d_lse, d_state, out, lse, *tensors = given
        inputs = call.inputs(tensors)
        if d_out is None:
            q, v = inputs["q"], inputs["v"]
            d_out = q.new_zeros(*q.shape[:2], max(q.shape[2], v.shape[2]), v.shape[3])
        inputs |= {"d_out": d_out, "d_lse": d_lse, "d_state": d_state, "out": out, "lse": lse}
        op, d_bias = for_current_mode(call.op), "bias" in itertools.compress(call.names, needed)
        gradients = finish(_calls.backward(call.executor, op, inputs, None, d_bias))
        for x in call.constants.values():
            if type(x) is SavedTensor:
                x.is_needed = False  # A graph often outlives its backward pass, unused.
        return tuple(
            getattr(gradients, f"d_{name}").to(x.device) if wanted else None
            for name, x, wanted in zip(call.names, tensors, needed, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *d_gradients: Any) -> NoReturn:
        raise NotImplementedError(
            "attnd has no double backward: its gradients can't be differentiated. Compute this "
            "attention locally, as with PyTorch's math backend."
        )


def for_current_mode(op: Operator) -> Operator:
    """As with PyTorch's own functions, the mode at the time of the backward pass decides."""
    if torch.are_deterministic_algorithms_enabled():
        return dataclasses.replace(op, deterministic=True)
    return op
