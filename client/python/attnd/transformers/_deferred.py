"""The tensors that `_own_code` puts off, and the operations that keep them part of an attention.

Each rule takes an operation's arguments, and gives what it makes. It gives None if it isn't sure
that this is still scale * q @ k.mT + bias, its softmax, or a cache's keys or values as they are.
A tensor is [rows, heads, ., .], or has those two axes merged.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Size, Tensor
from torch.utils import _pytree as pytree

from attnd.compat._masks import ABSORBING
from attnd.transformers._biases import LEAST
from attnd.transformers._refusal import refuse
from attnd.transformers._store import Note


@dataclass(eq=False)
class Deferred:
    shape: Size
    dtype: torch.dtype
    device: torch.device
    recipe: Callable[[], Tensor] = field(init=False)
    is_aliased: bool = field(init=False, default=False)
    """Whether another may be a view of the same memory."""
    _value: Tensor | None = field(init=False, default=None)

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self.recipe()
        return self._value


@dataclass(eq=False)
class Cached(Deferred):
    """All the keys, or all the values, of a layer of a ServerCache."""

    note: Note
    is_keys: bool
    is_transposed: bool = False

    def value(self) -> Tensor:
        refuse("a layer that computes with its cached keys or values in a way of its own")


@dataclass(eq=False)
class Scores(Deferred):
    queries: Tensor
    keys: Tensor | Cached
    """These two are [rows, heads, tokens, dim]. While merged heads aren't known, there is one."""
    scale: float = 1.0
    bias: Tensor | None = None


@dataclass(eq=False)
class Weights(Deferred):
    scores: Scores
    dropout: float = 0.0


_D = TypeVar("_D", bound=Deferred)


class Attention(NamedTuple):
    weights: Weights
    values: Tensor | Cached


def apply(name: str, args: Any, options: dict[str, Any]) -> Deferred | Attention | None:
    """What PyTorch's function or method of this name makes, if a rule knows."""
    if (rule := _RULES.get(name)) is None:
        return None
    try:
        inspect.signature(rule).bind(*args, **options)
    except TypeError:
        return None
    return rule(*args, **options)


def compute(
    function: Callable[..., Tensor], args: Any, options: dict[str, Any], is_in_place: bool
) -> Tensor:
    args, options = pytree.tree_map(_computed, (args, options))
    return (
        function(args[0].clone(), *args[1:], **options)
        if is_in_place
        else function(*args, **options)
    )


def _computed(x: Any) -> Any:
    return x.value() if isinstance(x, Deferred) else x


def _product(a: Any, b: Any) -> Deferred | Attention | None:
    if len(a.shape) not in (3, 4) or len(a.shape) != len(b.shape) or a.shape[-1] != b.shape[-2]:
        return None
    shares_keys = len(b.shape) == 4 and b.shape[:2] == (a.shape[0], 1)
    if not (a.shape[:-2] == b.shape[:-2] or shares_keys) or 0 in (*a.shape, *b.shape):
        return None
    if isinstance(a, Weights):
        return _weighted(a, b)
    if not isinstance(a, Tensor) or not a.is_floating_point():
        return None
    device = a.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else a.dtype
    form = Size([*a.shape[:-1], b.shape[-1]]), dtype, a.device
    if isinstance(b, Cached) and b.is_keys and b.is_transposed:
        return Scores(*form, a.reshape(len(b.note.keys), -1, *a.shape[-2:]), b)
    if isinstance(b, Tensor):
        q, k = (x if x.ndim == 4 else x[:, None] for x in (a, b.mT))
        return Scores(*form, q, k)
    return None


def _weighted(weights: Weights, values: Any) -> Attention | None:
    keys = weights.scores.keys
    if isinstance(keys, Cached):
        are_its = isinstance(values, Cached) and values.note is keys.note and not values.is_keys
        return Attention(weights, values) if are_its and not values.is_transposed else None
    if not isinstance(values, Tensor) or values.shape[:-2].numel() != keys.shape[:2].numel():
        return None
    return Attention(weights, values.reshape(*keys.shape[:3], -1))


def _einsum(equation: Any, *operands: Any) -> Deferred | Attention | None:
    """Only a matrix product in so many words."""
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    terms = str(equation).replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or len(operands) != 2 or min(map(len, terms)) < 3:
        return None
    left, right, result = terms
    if (right[:-1], result) != (left[:-2] + left[-1], left[:-1] + right[-1]):
        return None
    return _product(*operands) if len({*left, right[-1]} - {"."}) == len(left) + 1 else None


def _baddbmm(x: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Scores | None:
    scaled = _times(_product(batch1, batch2), alpha)
    return _plus(scaled, x * beta) if beta and isinstance(x, Tensor) else None if beta else scaled


def _times(x: Any, factor: Any) -> Scores | None:
    if not isinstance(x, Scores) or type(factor) not in (int, float) or not 0 < factor < math.inf:
        return None
    return replace(x, scale=x.scale * factor, bias=None if x.bias is None else x.bias * factor)


def _over(x: Any, divisor: Any) -> Scores | None:
    return _times(x, 1 / divisor) if type(divisor) in (int, float) and divisor else None


def _plus(x: Any, y: Any) -> Scores | None:
    scores, other = (x, y) if isinstance(x, Scores) else (y, x)
    if (term := _term(scores, other)) is None or not term.is_floating_point():
        return None
    dtype = torch.promote_types(scores.dtype, term.dtype)
    if dtype == torch.float16:  # Its least value swamps a score there, but wouldn't in attnd.
        term = term.float().masked_fill(term == torch.finfo(dtype).min, LEAST)
    return replace(scores, dtype=dtype, bias=term if scores.bias is None else scores.bias + term)


def _masked_fill(x: Any, mask: Any, value: Any) -> Deferred | None:
    scores = x.scores if isinstance(x, Weights) else x
    if isinstance(value, Deferred) or (isinstance(value, Tensor) and value.ndim):
        return None
    if (hides := _term(scores, mask, x)) is None:
        return None
    bias = torch.zeros((), device=hides.device) if scores.bias is None else scores.bias.float()
    if isinstance(x, Weights):  # Of a query that sees no key, attnd makes zeros too.
        return replace(x) if float(value) == 0 and not (hides & (bias > -math.inf)).any() else None
    # A bias does the same as putting a value in a score's place only if it swamps that score.
    is_least = any(float(value) == torch.finfo(y.dtype).min for y in (x, x.queries))
    least = LEAST if is_least else float(value)
    return replace(x, bias=bias.where(~hides, least)) if least <= ABSORBING else None


def _where(condition: Any, x: Any, value: Any) -> Deferred | None:
    is_mask = isinstance(condition, Tensor) and condition.dtype == torch.bool
    return _masked_fill(x, ~condition, value) if is_mask else None


def _max(x: Any, least: Any) -> Scores | None:
    """With the least of their type, which only turns a mask's -inf back into that."""
    if not (isinstance(x, Scores) and isinstance(least, Tensor) and least.ndim == 0):
        return None
    if float(least) != torch.finfo(x.dtype).min:
        return None
    floor = LEAST if x.dtype == torch.float16 else float(least)
    return replace(x, bias=None if x.bias is None else x.bias.float().clamp(min=floor))


def _term(scores: Any, x: Any, seen_as: Deferred | None = None) -> Tensor | None:
    """A tensor that broadcasts to the scores, with the four axes of a bias."""
    if not (isinstance(scores, Scores) and isinstance(x, Tensor)):
        return None
    shape = (seen_as or scores).shape
    if x.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        return None
    term: Tensor = x[(None,) * (len(shape) - x.ndim)]
    if term.ndim == 4:
        return term
    return term[None] if len(term) == 1 else term.unflatten(0, scores.queries.shape[:2])


def _softmax(x: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Weights | None:
    if not isinstance(x, Scores) or dim not in (-1, len(x.shape) - 1):
        return None
    return Weights(x.shape, dtype or x.dtype, x.device, x)


def _dropout(
    x: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Weights | None:
    if not isinstance(x, Weights) or x.dropout or inplace:
        return None
    return replace(x, dropout=p) if training and p else _alias(x)


def _to(x: Any, dtype: Any) -> Deferred | None:
    dtype = (
        dtype.dtype if isinstance(dtype, Tensor | Deferred) and dtype.device == x.device else dtype
    )
    is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point
    return _alias(x, dtype=dtype) if is_float and isinstance(x, Deferred) else None


def _transpose(x: Any, dim0: int, dim1: int) -> Cached | None:
    axes = len(x.shape)
    if not isinstance(x, Cached) or {dim0 % axes, dim1 % axes} != {axes - 2, axes - 1}:
        return None
    shape = Size([*x.shape[:-2], x.shape[-1], x.shape[-2]])
    return replace(x, shape=shape, is_transposed=not x.is_transposed)


def _view(x: Any, *sizes: Any) -> Deferred | None:
    """Only one that merges the rows and the heads, or parts them."""
    if (
        not isinstance(x, Cached | Scores | Weights)
        or not sizes
        or isinstance(sizes[0], torch.dtype)
    ):
        return None
    shape = torch.empty(x.shape, device="meta").view(*sizes).shape
    if len(shape) not in (3, 4) or shape[-2:] != x.shape[-2:]:
        return None
    if isinstance(x, Cached):
        return (
            _alias(x, shape=shape)
            if len(shape) == 3 or shape[:2] == x.note.keys.shape[:2]
            else None
        )
    scores = x if isinstance(x, Scores) else x.scores
    if len(shape) == 3 or shape[:2] == scores.queries.shape[:2]:
        return _alias(x, shape=shape)
    if scores.queries.shape[1] > 1 or isinstance(scores.keys, Cached):
        return None
    q, k, bias = (_parted(y, shape[:2]) for y in (scores.queries, scores.keys, scores.bias))
    if isinstance(x, Scores):
        return _alias(x, shape=shape, queries=q, keys=k, bias=bias)
    return _alias(x, shape=shape, scores=replace(scores, queries=q, keys=k, bias=bias))


def _parted(x: Tensor | None, rows_and_heads: Size) -> Any:
    return x if x is None or len(x) == 1 else x[:, 0].unflatten(0, rows_and_heads)


def _alias(x: _D, **changes: Any) -> _D:
    alias = replace(x, **changes)
    alias.is_aliased = x.is_aliased = True
    return alias


_RULES: dict[str, Callable[..., Deferred | Attention | None]] = {
    name: rule
    for names, rule in (
        ("matmul __matmul__ bmm", _product),
        ("einsum", _einsum),
        ("baddbmm", _baddbmm),
        ("mul mul_ __mul__ __rmul__ __imul__", _times),
        ("div div_ __truediv__ __itruediv__", _over),
        ("add add_ __add__ __radd__ __iadd__", _plus),
        ("masked_fill masked_fill_", _masked_fill),
        ("where", _where),
        ("max maximum", _max),
        ("softmax", _softmax),
        ("dropout", _dropout),
        ("to type_as", _to),
        ("float", lambda x: _to(x, torch.float32)),
        ("contiguous", lambda x: _to(x, x.dtype)),
        ("transpose", _transpose),
        ("view reshape", _view),
    )
    for name in names.split()
}
PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "einsum", "baddbmm"})
"""The operations that may begin an attention."""
