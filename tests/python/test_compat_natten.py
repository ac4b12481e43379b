"""NATTEN's functions."""

import functools

import pytest
import torch

from agreement import assert_agree, served  # noqa: F401
from attnd import compat
from oracle import attention

pytestmark = [pytest.mark.also_embedded, pytest.mark.usefixtures("served")]


def seen_on_an_axis(length, size, stride, dilation, causal):
    visible = torch.zeros(length, length, dtype=torch.bool)
    for token in range(length):
        group, place = list(range(token % dilation, length, dilation)), token // dilation
        fellows = range(place - place % stride, place - place % stride + stride)
        leader = min(fellows[-1 if causal else stride // 2], len(group) - 1)
        if causal:
            visible[token, group[max(0, leader - size + 1) : place + 1]] = True
        else:
            first = max(0, min(leader - size // 2, len(group) - size))
            visible[token, group[first : first + size]] = True
    return visible


@pytest.mark.parametrize("additional", [0, 3])
@pytest.mark.parametrize(
    ("grid", "window"),
    [
        ((17,), (4, 1, 3, False)),
        ((17,), (5, 1, 1, True)),
        ((17,), (5, 2, 3, False)),
        ((17,), (4, 3, 2, True)),
        ((7, 9), ((3, 4), 1, (2, 1), False)),
        ((3, 5, 4), ((3, 2, 3), (1, 1, 1), (1, 2, 1), None)),
    ],
    ids=str,
)
def test_results_gradients_and_lse(grid, window, additional):
    axes = zip(grid, *(x if isinstance(x, tuple) else [x] * len(grid) for x in window), strict=True)
    visible = functools.reduce(torch.kron, [seen_on_an_axis(*axis) for axis in axes])
    visible = torch.nn.functional.pad(visible, (0, additional), value=True)
    shapes = {"query": (*grid, 4, 8), "key": (*grid, 2, 8), "value": (*grid, 2, 6)}
    if additional:
        shapes |= {"additional_keys": (3, 2, 8), "additional_values": (3, 2, 6)}

    def ours(query, key, value, **more):
        function = getattr(compat, f"na{len(grid)}d")
        return function(query, key, value, *window, 0.3, **more, backend="any", return_lse=True)

    def plain(**inputs):
        q, *rest = (x.flatten(1, -3) for x in inputs.values())
        results = attention(
            q, torch.cat(rest[::2], 1), torch.cat(rest[1::2], 1), visible, scale=0.3
        )
        return tuple(x.unflatten(1, grid) for x in results)

    assert_agree(ours, plain, {name: torch.randn(2, *shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"stride": 2}, NotImplementedError, "Only na1d"),
        ({"is_causal": (True, False)}, NotImplementedError, "Only na1d"),
        ({"stride": 4}, ValueError, "at most kernel_size"),
        ({"dilation": 2}, ValueError, r"must fit in the grid, \[4, 6\]"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "or 2 of them"),
        ({"key": torch.ones(1, 6, 4, 2, 8)}, ValueError, "query's grid"),
        ({"additional_keys": torch.ones(1, 3, 2, 8)}, TypeError, "additional_values is a NoneType"),
    ],
)
def test_refusals(change, kind, words):
    inputs = dict.fromkeys(["query", "key", "value"], torch.ones(1, 4, 6, 2, 8))
    with pytest.raises(kind, match=words):
        compat.na2d(**inputs | {"kernel_size": 3} | change)
