"""Which server has which heads of each layer.

The unit is a group: the fewest heads of q, k and v that read only each other. In a softmax layer
that is a KV head with its queries. No operator lets one group's result depend on another's.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from attnd import operators
from attnd._core import _arrays
from attnd.layer import Layer

_HEAD_AXES = {"initial_state": 1, "state": 1, "bias": 1}


def is_recurrent(layer: Layer) -> bool:
    return isinstance(layer.op, operators.Linear | operators.GatedLinear | operators.DeltaRule)


def groups_of(layer: Layer) -> int:
    return math.gcd(layer.query_heads, layer.kv_heads or layer.query_heads)


def deal(layers: Sequence[Layer], weights: Sequence[float]) -> list[list[int]]:
    """How many of each layer's groups each server gets.

    Every layer is spread as the weights ask, so that the servers work at once. What doesn't divide
    goes to those that are furthest behind, so that it evens out over the layers.
    """
    if not all(0 < weight < math.inf for weight in weights):
        raise ValueError(f"weights is {list(weights)}, but each must be a finite number above 0.")
    exact = [Fraction(float(weight)) for weight in weights]
    servers, owed = range(len(weights)), [Fraction(0)] * len(weights)
    table = []
    for layer in layers:
        groups = groups_of(layer)
        shares = [groups * weight / sum(exact) for weight in exact]
        counts = [math.floor(share) for share in shares]
        owed = [before + share % 1 for before, share in zip(owed, shares, strict=True)]
        for server in sorted(servers, key=lambda x: -owed[x])[: groups - sum(counts)]:
            counts[server] += 1
            owed[server] -= 1
        table.append(counts)
    if idle := [server for server in servers if not any(row[server] for row in table)]:
        raise ValueError(
            f"clients[{idle[0]}] would get no head, since the layers have only "
            f"{sum(map(sum, table))} groups of heads in all. Use fewer servers, or other weights."
        )
    return table


def check_layer(index: int, layer: Layer) -> None:
    """A server sees only its part, which could be valid though the whole is not."""
    operators.encode(layer.op)
    q, k, v = (heads_of(layer, name) for name in "qkv")
    if is_recurrent(layer):
        valid, rule = min(q, k, v) > 0 and v % q == v % k == 0, "q's and k's must divide v's"
    else:
        valid, rule = min(q, k) > 0 and q % k == 0 and v == k, "k's must be v's, and divide q's"
    if not valid:
        raise ValueError(f"Layer {index} has {q}, {k} and {v} heads of q, k and v, but {rule}.")


def resize(layer: Layer, groups: int) -> Layer:
    """The layer with that many groups of heads."""
    counts = {name: getattr(layer, name) for name in ("query_heads", "kv_heads", "value_heads")}
    return dataclasses.replace(
        layer, **{name: n // groups_of(layer) * groups for name, n in counts.items() if n}
    )


def heads_of(layer: Layer, name: str) -> int:
    """The number of heads in the input or result of that name."""
    q, k = layer.query_heads, layer.kv_heads or layer.query_heads
    if name in ("q", "lse", "bias", "alibi_slopes"):
        return q
    if name in ("k", "sink_k"):
        return k
    if is_recurrent(layer):
        return layer.value_heads or max(q, k)
    return q if name == "out" else layer.value_heads or k


def cut(layer: Layer, counts: Sequence[int], name: str, x: Any) -> list[Any]:
    """A view of each server's heads of `x`."""
    if not _arrays.is_array(x):
        raise TypeError(
            f"{name} is a {type(x).__name__}, but a split session takes only NumPy arrays and "
            "PyTorch tensors."
        )
    axis, heads = _HEAD_AXES.get(name, 2), heads_of(layer, name)
    if name == "alibi_slopes":
        axis = max(0, x.ndim - 1)
    # Other threads may use the views, without this one's no_grad.
    whole: Any = x.detach() if _arrays.is_torch(x) else x
    if name == "bias" and x.shape[1:2] == (1,):
        return [whole] * len(counts)
    if x.ndim <= axis or x.shape[axis] != heads:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but must have the layer's {heads} heads on axis "
            f"{axis}."
        )
    edges = [heads // sum(counts) * n for n in itertools.accumulate(counts, initial=0)]
    return [whole[(slice(None),) * axis + (slice(*span),)] for span in itertools.pairwise(edges)]
