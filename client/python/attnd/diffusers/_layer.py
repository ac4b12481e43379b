"""Sends one attention layer's calls of PyTorch's scaled_dot_product_attention to attnd.

Each model has processors of its own, which all end in that function. So catching it follows any of
them, and affects no other layer or thread.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnd.client import Client
from attnd.compat.pytorch import attend_as_pytorch
from attnd.operators import RECURRENT, Dense, Operator
from attnd.paths import Path

Choice: TypeAlias = Operator | Callable[[str, int], Operator | None] | None

_TAKEN: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def check_operator(op: object) -> None:
    if op is not None and (not isinstance(op, Operator) or op.kind in RECURRENT):
        raise TypeError(f"op is {op!r}, not a softmax operator such as attnd.Neighborhood().")


class Layer:
    """Between `take_over` and `give_back`, the module's `forward` runs inside a `_Redirect`."""

    def __init__(
        self, name: str, module: Any, client: Client, choice: Choice, paths: Counter[Path]
    ) -> None:
        if module in _TAKEN:
            raise ValueError("The pipeline already has a ServerAttention. Close that one first.")
        if getattr(module.processor, "_parallel_config", None) is not None:
            raise NotImplementedError(
                f"{name} uses context parallelism, whose attention attnd can't take over."
            )
        self.name, self.is_open, self.has_reached = name, False, False
        self.chosen: Operator | None = None
        self.module, self._client, self._choice, self._paths = module, client, choice, paths
        self._is_cross = bool(getattr(module, "is_cross_attention", False))
        self._own_forward = vars(module).get("forward")
        self._new_forward = _redirected(self, module.forward)

    @property
    def operator(self) -> Operator:
        return self.chosen or Dense()

    def take_over(self) -> None:
        self.module.forward, self.is_open = self._new_forward, True
        _TAKEN.add(self.module)

    def give_back(self) -> None:
        """A hook that has wrapped the new `forward` meanwhile keeps it, and it does nothing."""
        if self.is_open:
            _TAKEN.remove(self.module)
        self.is_open = False
        if vars(self.module).get("forward") is self._new_forward:
            del self.module.forward
            if self._own_forward is not None:
                self.module.forward = self._own_forward

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Tensor:
        op, tokens = None, query.shape[-2]
        if self._choice is not None and not self._is_cross and tokens == key.shape[-2]:
            op = self._choice(self.name, tokens) if callable(self._choice) else self._choice
            check_operator(op)
            self.chosen = op
        out, path = attend_as_pytorch(self._client, op, query, key, value, *rest, **named)
        self.has_reached = True
        if not torch.compiler.is_compiling():  # A graph would be compiled again for each count.
            self._paths[path] += 1
        return out


def _redirected(layer: Layer, forward: Callable[..., Any]) -> Callable[..., Any]:
    """With any callable but a plain function, torch.compile would make a graph for each block."""

    def redirected(*args: Any, **kwargs: Any) -> Any:
        if not layer.is_open:
            return forward(*args, **kwargs)
        with _Redirect(layer):
            return forward(*args, **kwargs)

    return redirected


class _Redirect(TorchFunctionMode):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = self._layer.attend
        elif func is Tensor.unflatten:  # PyTorch 2.11 can't compile that method from in here.
            func = torch.unflatten
        return func(*args, **kwargs or {})
