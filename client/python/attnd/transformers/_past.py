"""The part of a batch's past that stays in this process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from attnd.transformers import _marks, _rotary
from attnd.transformers._identity import ModelState
from attnd.transformers._masked_values import MaskedValues
from attnd.transformers._store import Scan


@dataclass
class Past:
    """Each tensor is [rows, ...], and is never written to, so copies can share it."""

    real: Tensor
    """bool [rows, tokens], on the CPU: which tokens are not padding."""
    marks: Tensor
    """What each token was made from."""
    masked: tuple[MaskedValues, ...]
    """The values of each row's masked tokens."""
    unscanned: tuple[int, ...]
    """By how many tokens each row's recurrent layers fall short of its columns, since padding has
    been added on its left. It is negative where padding has been taken away."""
    state: ModelState | None = None
    autocast: str = "off"
    """The model that computed the tokens, and the type to which autocast narrowed them."""
    conv: dict[int, Tensor] = field(default_factory=dict)
    """Each recurrent layer's convolution state."""
    scans: dict[int, Scan] = field(default_factory=dict)
    """Each recurrent layer's last pass, if tokens of it may be taken back."""

    @staticmethod
    def empty(rows: int = 0) -> Past:
        real = torch.ones(rows, 0, dtype=torch.bool, device="cpu")
        return Past(real, _marks.filled(rows, 0, 0), (MaskedValues(),) * rows, (0,) * rows)

    @staticmethod
    def joined(pasts: Sequence[Past], *, keeps_padding: bool = False) -> Past:
        """Their rows, padded on the left to one length. They must be of one model.

        Unless it `keeps_padding`, that length is the least that will do.
        """
        needed = ((x.real.cumsum(1) > 0) | keeps_padding for x in pasts)
        columns = max(1, *(int(x.sum(1).max()) for x in needed))
        pasts = [x.shifted(columns - x.real.shape[1]) for x in pasts]
        first = pasts[0]
        return Past(
            torch.cat([x.real for x in pasts]),
            torch.cat([x.marks.to(first.marks.device) for x in pasts]),
            tuple(row for x in pasts for row in x.masked),
            tuple(row for x in pasts for row in x.unscanned),
            first.state,
            first.autocast,
            {
                n: torch.cat([x.conv[n].to(ours.device) for x in pasts])
                for n, ours in first.conv.items()
            },
        )

    def shifted(self, columns: int) -> Past:
        """With so much more padding on the left, or less."""
        padding = _marks.filled(len(self.real), max(columns, 0), 0).to(self.marks.device)
        padding[..., _marks.TOKEN] = _marks.PADDING
        return replace(
            self,
            real=torch.nn.functional.pad(self.real, (columns, 0)),
            marks=torch.cat([padding, self.marks[:, max(-columns, 0) :]], 1),
            masked=tuple(x.shifted(columns) for x in self.masked),
            unscanned=tuple(x + columns for x in self.unscanned),
        )

    def cut_from(self, whole: Past, config: Any) -> Past:
        """This part of `whole`, never to be reused if its own length would rotate it otherwise."""
        if not _rotary.follows_length(config):
            return self
        ours, theirs = (_rotary.stage(config, int(x.real.sum(1).max())) for x in (self, whole))
        if ours == theirs:
            return self
        marks = self.marks.clone()
        marks[..., _marks.TOKEN] = _marks.UNKNOWN
        return replace(self, marks=marks)

    def scanned(self) -> list[int]:
        """The length of each row's recurrent layers."""
        return [self.real.shape[1] - x for x in self.unscanned]

    def resized(self, real: Tensor, marks: Tensor) -> Past:
        """The past of other tokens from the same model, with nothing yet for recurrent layers."""
        return Past(real, marks, self.masked, self.unscanned, self.state, self.autocast)

    def is_outdated(self, autocast: str, thorough: bool = False) -> bool:
        """Whether the model would now compute other keys and values for the same tokens."""
        return autocast != self.autocast or bool(self.state and self.state.has_changed(thorough))

    def select(self, rows: Sequence[int]) -> Past:
        picks = list(rows)
        return replace(
            self,
            real=self.real[picks],
            marks=self.marks[picks],
            masked=tuple(self.masked[row] for row in picks),
            unscanned=tuple(self.unscanned[row] for row in picks),
            conv={index: x[picks] for index, x in self.conv.items()},
            scans={
                index: scan.map(lambda x: x[picks], scan.tokens)
                for index, scan in self.scans.items()
            },
        )
