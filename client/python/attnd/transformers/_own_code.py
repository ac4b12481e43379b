"""Finds the attention in a layer that computes it with code of its own.

Such a layer multiplies queries by keys, scales, biases and masks the product, takes its softmax,
and multiplies that by values. While it runs, the first product is put off: a stand-in takes its
place, and each of those operations only adds to what is known of it. The last becomes a call of
attnd. Any other use of a stand-in computes it after all, just as the layer asked. Keys and values
that are in a ServerCache can't be computed with here, so any other use of them is refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from attnd._core._pytorch import untraced
from attnd.operators import Dense
from attnd.transformers import _deferred
from attnd.transformers._binding import binding_of
from attnd.transformers._deferred import Cached, Deferred, Scores, Weights
from attnd.transformers._refusal import refuse
from attnd.transformers._store import Note, same_type, stand_in, take_note

# These read no element of the tensor in that place among their arguments.
_READS_ONLY_FORM = {"size": 0, "dim": 0, "numel": 0, "expand_as": 1, "type_as": 1}
_READS_ONLY_FORM |= dict.fromkeys(("shape", "dtype", "device", "ndim"), 0)
_IN_PLACE = frozenset(
    {"masked_fill_", "add_", "mul_", "div_", "__iadd__", "__imul__", "__itruediv__"}
)
_WRITES = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__")


class _Tracer(TorchFunctionMode):
    """One call of one layer."""

    def __init__(self, layer: Module) -> None:
        super().__init__()
        self._layer = layer
        self._known: dict[int, tuple[Tensor, Deferred | Tensor]] = {}  # By the id of a stand-in.
        self._read: list[Tensor] = []  # The tensors on which what is put off depends.
        self._has_grad = torch.is_grad_enabled()
        self.pending: Note | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if note := take_note():
            self._adopt(note)
        place = _READS_ONLY_FORM.get(name)
        read = [x for n, x in enumerate(args) if n != place], kwargs
        is_deferred = any(id(x) in self._known for x in pytree.tree_leaves(read))
        if not (is_deferred or name in _deferred.PRODUCTS):
            self._before_writing(name, args, kwargs)
            return func(*args, **kwargs)

        given, options = pytree.tree_map(self._resolved, (args, kwargs))
        is_in_place = name in _IN_PLACE
        is_shared = is_in_place and (not isinstance(given[0], Deferred) or given[0].is_aliased)
        if is_shared or torch.is_grad_enabled() != self._has_grad:
            return self._compute(func, name, args, kwargs)
        if (result := _deferred.apply(name, given, options)) is None:
            return self._compute(func, name, args, kwargs)
        if isinstance(result, _deferred.Attention):
            return self._attend(result)
        result.recipe = lambda: _deferred.compute(func, given, options, is_in_place)
        self._read += [x for x in pytree.tree_leaves((given, options)) if isinstance(x, Tensor)]
        x = args[0] if is_in_place else stand_in(result.shape, result.dtype, result.device)
        self._known[id(x)] = x, result
        return x

    def _compute(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        for x in pytree.tree_leaves((args, kwargs)):
            self._settle(x)
        args, kwargs = pytree.tree_map(self._resolved, (args, kwargs))
        self._before_writing(name, args, kwargs)
        return func(*args, **kwargs)

    def _settle(self, x: object) -> None:
        """A stand-in becomes a tensor for good."""
        if isinstance(deferred := self._resolved(x), Deferred):
            with torch.set_grad_enabled(self._has_grad):
                self._read.append(value := deferred.value())
            self._known[id(x)] = self._known[id(x)][0], value

    def _before_writing(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Computes all that is put off, if this call would change what any of it is made of."""
        if not self._read:
            return
        writes_first = kwargs.get("inplace") or _WRITES.fullmatch(name)
        targets = pytree.tree_leaves(args[:1] if writes_first else kwargs.get("out"))
        written = [x.untyped_storage() for x in targets if isinstance(x, Tensor)]
        if any(x.untyped_storage() is y for y in written for x in self._read):
            for x, found in list(self._known.values()):
                if not isinstance(found, Cached):
                    self._settle(x)

    def returned(self, x: object) -> object:
        """What the layer's caller gets for one of its results. There are no weights to give."""
        found = self._resolved(x)
        if isinstance(found, Weights):
            return None
        return found.value() if isinstance(found, Deferred) else found

    def _resolved(self, x: object) -> object:
        return self._known[id(x)][1] if id(x) in self._known else x

    def _adopt(self, note: Note) -> None:
        if self.pending:
            refuse(f"{type(self._layer).__name__}, which caches keys that it doesn't attend over")
        self.pending = note
        for x, is_keys in (note.keys, True), (note.values, False):
            self._known[id(x)] = x, Cached(x.shape, x.dtype, x.device, note, is_keys)

    def _attend(self, found: _deferred.Attention) -> Tensor:
        scores: Scores = found.weights.scores
        op, binding = (
            Dense(scale=scores.scale, dropout=found.weights.dropout),
            binding_of(self._layer),
        )
        binding.was_reached, k, v = True, scores.keys, found.values
        if isinstance(k, Cached):
            if k.note is not self.pending or k.note.new is None:
                refuse(f"{type(self._layer).__name__}, which attends twice over its cache")
            store, self.pending = k.note.store, None
            store.check_user(self._layer)
            qkv = same_type(*(x.transpose(1, 2) for x in (scores.queries, *k.note.new)))
            out, _ = store.attend_under(k.note.layer, op, *qkv, scores.bias, None, False)
        else:
            assert isinstance(v, Tensor)
            qkv = same_type(*(x.transpose(1, 2) for x in (scores.queries, k, v)))
            out, _ = binding.remotes[-1].attend_under(op, *qkv, scores.bias, False)
        return out.transpose(1, 2).contiguous().view(*found.weights.shape[:-1], -1)


@untraced
def traced(layer: Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the `forward` of such a layer."""
    take_note()  # Any is from a pass that failed.
    with _Tracer(layer) as tracer:
        result = forward(*args, **kwargs)
    if tracer.pending or take_note():
        refuse(f"{type(layer).__name__}, which caches keys that it doesn't attend over")
    return pytree.tree_map(tracer.returned, result)
