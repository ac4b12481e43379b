"""The values of a row's masked tokens, which its session doesn't store.

A query that sees no key gets the mean of the values, masked ones too, as in eager attention. They
are kept on the CPU, and a run of equal ones, as padding on the left has, is kept once.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class _Piece(NamedTuple):
    """Some masked tokens of one layer. That in `columns[n]` has the value `values[which[n]]`."""

    columns: Tensor
    which: Tensor
    values: Tensor
    is_mean: bool = False
    """Only their mean is known, so they can be summed only all together."""

    def between(self, start: int, end: int) -> _Piece | None:
        inside = (self.columns >= start) & (self.columns < end)
        if not (inside.all() if self.is_mean else inside.any()):
            return None
        return self._replace(columns=self.columns[inside], which=self.which[inside])

    def total(self) -> Tensor:
        counts = self.which.bincount(minlength=len(self.values))
        return (self.values.float() * counts[:, None, None]).sum(0)


@dataclass(frozen=True)
class MaskedValues:
    """The values of one row's masked tokens, by the model's number for a layer."""

    layers: Mapping[int, tuple[_Piece, ...]] = field(default_factory=dict)

    def adding(self, index: int, columns: Tensor, values: Tensor) -> MaskedValues:
        """`values` is [columns, kv heads, dim]."""
        differs = (values[1:] != values[:-1]).flatten(1).any(1).cpu()
        begins = torch.nn.functional.pad(differs, (1, 0), value=True)
        return self._with(index, _Piece(columns, begins.cumsum(0) - 1, values[begins].cpu()))

    def adding_mean(self, index: int, columns: Tensor, mean: Tensor) -> MaskedValues:
        return self._with(index, _Piece(columns, torch.zeros_like(columns), mean[None], True))

    def before(self, end: int) -> MaskedValues:
        return MaskedValues({index: self._between(index, 0, end) for index in self.layers})

    def shifted(self, columns: int) -> MaskedValues:
        """With so many more columns before them. If that is negative, the first ones go."""
        return MaskedValues(
            {
                index: tuple(
                    x._replace(columns=x.columns + columns)
                    for x in self._between(index, -columns, sys.maxsize)
                )
                for index in self.layers
            }
        )

    def total(self, index: int, columns: Tensor) -> Tensor | None:
        """The sum for these masked tokens, with none left out between them. None if unknown."""
        pieces = self._between(index, int(columns[0]), int(columns[-1]) + 1)
        if sum(len(x.columns) for x in pieces) < len(columns):
            return None
        return torch.stack([x.total() for x in pieces]).sum(0)

    def _with(self, index: int, piece: _Piece) -> MaskedValues:
        return MaskedValues({**self.layers, index: (*self.layers.get(index, ()), piece)})

    def _between(self, index: int, start: int, end: int) -> tuple[_Piece, ...]:
        return tuple(filter(None, (x.between(start, end) for x in self.layers.get(index, ()))))


def first_held(tokens: int, window: int) -> int:
    """The first of so many tokens that a layer of transformers' own cache would still hold."""
    return max(0, tokens - window + 1) if window else 0


def held_columns(real: Tensor, window: int) -> Tensor:
    """The masked tokens that it would hold, of a row whose mask is `real`."""
    first = first_held(len(real), window)
    return (~real[first:]).nonzero()[:, 0] + first


def with_pass(
    rows: Sequence[MaskedValues], index: int, v: Tensor, real: Tensor, window: int
) -> tuple[MaskedValues, ...]:
    """Adds what a later query may need of `v`, the values of the last columns of `real`."""
    past, added = real.shape[1] - v.shape[1], list(rows)
    # Without a window, every query after a real token sees that one.
    needed = (~real if window else real.cumsum(1) == 0)[:, past:]
    for row in needed.any(1).nonzero()[:, 0].tolist():
        columns = needed[row].nonzero()[:, 0]
        added[row] = rows[row].adding(index, columns + past, v[row, columns].detach())
    return tuple(added)
