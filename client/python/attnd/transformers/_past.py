"""The part of a batch's past that stays in this process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from attnd.transformers import _marks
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
        return Past(real, _marks.filled(rows, 0, 0), (MaskedValues(),) * rows)

    def resized(self, real: Tensor, marks: Tensor) -> Past:
        """That of other tokens from the same model, with nothing yet for recurrent layers."""
        return Past(real, marks, self.masked, self.state, self.autocast)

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
            conv={index: x[picks] for index, x in self.conv.items()},
            scans={index: Scan(*(x[picks] for x in scan)) for index, scan in self.scans.items()},
        )
