"""Where FlashAttention's sequences lie in a tensor: in its rows, packed, or in pages."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Size, Tensor

from attnd._core._arrays import as_int32
from attnd.compat._call import Tokens
from attnd.compat._common import offsets

Numbers: TypeAlias = npt.NDArray[np.int64]


class Sequences(NamedTuple):
    """Each is a span of a row of [rows, tokens, ...], or with a `table`, of its pages in turn."""

    rows: Numbers
    starts: Numbers
    lengths: Numbers
    shape: Size
    table: Numbers | None = None

    @staticmethod
    def find(
        name: str,
        shape: Size,
        cu_seqlens: Tensor | None = None,
        used: Tensor | None = None,
        *,
        rows: Tensor | None = None,
        leftpad: Tensor | None = None,
        table: Tensor | None = None,
        table_name: str = "page_table",
    ) -> Sequences:
        """Checks that they lie in a tensor of that shape. `used` counts the `leftpad` too."""
        pages = None if table is None else as_int32(table_name, table).astype(np.int64)
        if cu_seqlens is not None:
            cuts = offsets(f"cu_seqlens_{name}", cu_seqlens, shape[1] if pages is None else None)
            room = np.diff(cuts)
            own, starts = (
                (room * 0, cuts[:-1]) if pages is None else (np.arange(len(room)), room * 0)
            )
        else:
            count = shape[0] if pages is None else len(pages)
            own = np.arange(count) if rows is None else numbers("cache_batch_idx", rows, count - 1)
            starts = own * 0
            room = starts + shape[1] * (1 if pages is None else pages.shape[-1])
        ends = room if used is None else numbers(f"The lengths of {name}", used, room)
        skipped = ends * 0 if leftpad is None else numbers("cache_leftpad", leftpad, ends)
        if pages is not None:
            _check_table(table_name, pages, own, ends, shape, rows is not None)
        return Sequences(own, starts + skipped, ends - skipped, shape, pages)

    @property
    def offsets(self) -> Numbers:
        """The sequences' offsets once they are packed."""
        return np.concatenate([[0], self.lengths.cumsum()])

    def places(self) -> tuple[Numbers, Numbers]:
        """Each token's sequence, and its place in that."""
        sequence = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return sequence, np.arange(len(sequence)) - self.offsets[sequence]

    def tokens(self) -> Tokens:
        """The tokens that pack the sequences into a batch of 1."""
        cuts = self.offsets + self.starts[:1].sum()
        if self.table is None and self.shape[0] == 1 and np.array_equal(cuts[:-1], self.starts):
            return slice(int(cuts[0]), int(cuts[-1]))
        return self.indices()

    def indices(self) -> tuple[Tensor, Tensor]:
        sequence, place = self.places()
        row, column = self.rows[sequence], self.starts[sequence] + place
        if self.table is not None:
            row, column = self.table[row, column // self.shape[1]], column % self.shape[1]
        return torch.from_numpy(row[None]), torch.from_numpy(column[None])


def numbers(name: str, given: Tensor, most: Numbers | int) -> Numbers:
    """One for each sequence, from 0 to `most`. If that is an array, it says how many there are."""
    found = as_int32(name, given).astype(np.int64)
    if found.ndim != 1 or (isinstance(most, np.ndarray) and len(found) != len(most)):
        raise ValueError(f"{name}: {list(found.shape)} is not one number for each sequence.")
    if (outside := (found < 0) | (found > most)).any():
        at = outside.argmax()
        limit = np.broadcast_to(most, found.shape)[at]
        raise ValueError(f"{name}: sequence {at} has {found[at]}, but may have 0 to {limit}.")
    return found


def _check_table(
    name: str, table: Numbers, rows: Numbers, ends: Numbers, shape: Size, has_spare_rows: bool
) -> None:
    """An entry that no token needs may hold anything."""
    counts = -(-ends // max(1, shape[1]))
    needed = [len(table) if has_spare_rows else len(rows), int(counts.max(initial=0))]
    if table.ndim != 2 or len(table) != needed[0] or table.shape[1] < needed[1]:
        raise ValueError(f"{name} is {list(table.shape)}, but the keys need {needed}.")
    pages = table[rows][np.arange(table.shape[1]) < counts[:, None]]
    if (outside := (pages < 0) | (pages >= shape[0])).any():
        raise ValueError(f"{name} names the page {pages[outside][0]}, but there are {shape[0]}.")
