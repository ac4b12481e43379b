"""The functions' calls inside a graph. It is imported by the first call that is compiled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnd._core import _compiled, _work
from attnd.client import Client
from attnd.compat import _flash_cache
from attnd.compat._call import Plan, Planner, make_plan
from attnd.compat._client import get_client
from attnd.operators import Operator
from attnd.result import Result


def forward(
    client: Client | None,
    op: Operator,
    given: dict[str, Any],
    planner: Planner | None,
    layout: Mapping[str, Any],
    lse: bool,
    state: bool,
) -> Result[Tensor] | None:
    """None if the call has to be a graph break."""
    tensors = {
        name: x
        for name, x in layout.items()
        if isinstance(x, Tensor) or (name in _work.INDICES and x is not None)
    }
    constants = [(name, x) for name, x in layout.items() if name not in tensors]
    key = None if client is None else client._key
    runner = [PlannedRunner, key, planner, constants, [*tensors]]
    return _compiled.forward(runner, op, given | tensors, lse, state)


class PlannedRunner(_compiled.Runner):
    """Without a key it takes the client of the moment, so `set_client` outdates no graph."""

    def __init__(
        self, key: int | None, planner: str | None, constants: list[Any], layout_tensors: list[str]
    ) -> None:
        super().__init__(get_client()._key if key is None else key)
        self._planner = None if planner is None else _compiled.find(planner)
        self._constants, self._layout_tensors = dict(constants), layout_tensors

    def forward(
        self, op: Operator, given: dict[str, Any], lse: bool, state: bool
    ) -> dict[str, Any]:
        plan, sent = self._plan(op, given)
        results = super().forward(plan.op, sent, lse, state)
        return {name: plan.scatter(name, x, given["q"].shape) for name, x in results.items()}

    def backward(self, op: Operator, given: dict[str, Any], d_bias: bool) -> dict[str, Any]:
        plan, sent = self._plan(op, given)
        gradients = super().backward(plan.op, sent, d_bias)
        return {name: plan.scatter(name, x, given[name].shape) for name, x in gradients.items()}

    def _plan(self, op: Operator, given: dict[str, Any]) -> tuple[Plan, dict[str, Any]]:
        layout = self._constants | {name: given[name] for name in self._layout_tensors}
        plan = make_plan(op, given, self._planner, layout)
        return plan, plan.gather({n: x for n, x in given.items() if n not in self._layout_tensors})


append_to_cache = torch.library.custom_op(
    "attnd::append_to_cache", mutates_args=("k_cache", "v_cache"), tags=_compiled.TAGS
)(_flash_cache.append)
append_to_cache.register_fake(lambda q, *_: q.new_empty(q.shape))
