"""The call that the functions end in.

torch.compile traces the functions, so they look only at shapes. What hangs on a tensor's values,
such as a mask's or offsets', they leave to a planner. That runs at once, or when the graph does.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Size, Tensor

from attnd._core._pytorch import is_compiling, untraced
from attnd.client import Client
from attnd.compat._client import get_client
from attnd.operators import Operator
from attnd.result import Result

Tokens: TypeAlias = slice | tuple[Tensor, Tensor] | None
"""Some of [batch, tokens, ...]: a span of every row, indices of both axes, or with None all."""

_OF_QUERIES = ("q", "gate", "g", "beta", "out", "lse", "d_out", "d_lse")
_OF_KEYS = ("k", "v")


class Plan(NamedTuple):
    """What to send. The other tokens are padding: their results and gradients are zeros."""

    op: Operator
    inputs: dict[str, Any]
    """The inputs that the planner has made, such as `key_ranges`."""
    queries: Tokens = None
    keys: Tokens = None
    zeroed: Tensor | None = None
    """The queries that count as zeros, and so weigh their keys equally. It broadcasts to q."""

    def gather(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs of the call to send, from the caller's."""
        sent = {**given, **self.inputs}
        for name, x in given.items():
            if isinstance(tokens := self._tokens(name), slice):
                sent[name] = x[:, tokens]
            elif tokens is not None:
                sent[name] = x[tokens[0].to(x.device), tokens[1].to(x.device)]
        return sent | {"q": self._zero(sent["q"])}

    def scatter(self, name: str, x: Tensor | None, whole: Size) -> Any:
        """A result, or the gradient of the input `name`, among the tokens of that whole shape."""
        if x is None:
            return None
        x, tokens = self._zero(x) if name == "q" else x, self._tokens(name)
        if tokens is None or (isinstance(tokens, slice) and x.shape[1] == whole[1]):
            return x
        spread = x.new_full((*whole[:2], *x.shape[2:]), -math.inf if name == "lse" else 0)
        if isinstance(tokens, slice):
            spread[:, tokens] = x
            return spread
        rows, columns = (indices.to(x.device) for indices in tokens)
        # Sequences may share a page of keys.
        return spread.index_put_((rows, columns), x, accumulate=name in _OF_KEYS)

    def _tokens(self, name: str) -> Tokens:
        return self.queries if name in _OF_QUERIES else self.keys if name in _OF_KEYS else None

    def _zero(self, q: Tensor) -> Tensor:
        if self.zeroed is None:
            return q
        return q.masked_fill(self.zeroed.to(q.device), 0).contiguous()


Planner: TypeAlias = Callable[..., Plan]
"""A module's function of the operator, the shapes of q and k, and a layout's items by name."""


def attend(
    op: Operator,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    planner: Planner | None = None,
    layout: Mapping[str, Any] | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    lse: bool = False,
    state: bool = False,
    client: Client | None = None,
) -> Result[Tensor]:
    """`Client.forward` in the tensors' own type: only PyTorch's own function obeys autocast."""
    given = {"q": q, "k": k, "v": v} | {n: x for n, x in (inputs or {}).items() if x is not None}
    if is_compiling():
        from attnd.compat import _compiled  # Its operators need PyTorch 2.8.

        result = _compiled.forward(client, op, given, planner, layout or {}, lse, state)
        if result is not None:
            return result
    return _attend_now(client, op, given, planner, layout or {}, lse, state)


def attend_head_major(
    op: Operator, q: Tensor, k: Tensor, v: Tensor, lse: bool = False, **inputs: Any
) -> Result[Tensor]:
    """`out` and `lse` are head-major too, and contiguous, so that callers may `view` them."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    result = attend(op, q, k, v, inputs=inputs, lse=lse)
    sums = None if result.lse is None else result.lse.transpose(1, 2).contiguous()
    return dataclasses.replace(result, out=result.out.transpose(1, 2).contiguous(), lse=sums)


def make_plan(
    op: Operator, given: Mapping[str, Any], planner: Planner | None, layout: Mapping[str, Any]
) -> Plan:
    if planner is None:
        return Plan(op, {})
    return planner(op, given["q"].shape, given["k"].shape, **layout)


@untraced
def _attend_now(
    client: Client | None,
    op: Operator,
    given: dict[str, Any],
    planner: Planner | None,
    layout: Mapping[str, Any],
    lse: bool,
    state: bool,
) -> Result[Tensor]:
    plan, q = make_plan(op, given, planner, layout), given["q"]
    with torch.autocast(q.device.type, enabled=False):
        result: Result[Tensor] = (client or get_client()).forward(
            plan.op, **plan.gather(given), return_lse=lse, return_state=state
        )
    out, sums = plan.scatter("out", result.out, q.shape), plan.scatter("lse", result.lse, q.shape)
    return Result(out, sums, result.state, result.times, result.path)
