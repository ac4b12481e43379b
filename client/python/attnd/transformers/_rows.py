"""A batch's past: a session for each row, and the little that stays on this side.

Softmax layers store no padding, so their lengths differ from row to row. A pass counts only once
its last layer has run. Until then, running it again replaces the steps that it took.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnd._owner import Owner
from attnd.operators import Dense
from attnd.session import Batch, Session
from attnd.transformers._layout import Layout
from attnd.transformers._masks import Mask
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Attended, Remote
from attnd.transformers._store import Scan, Store


@dataclass(eq=False)
class Block:
    """What a cache and its copies share."""

    remote: Remote
    owner: Owner
    layout: Layout = field(default_factory=dict)
    """Empty outside the `with` block."""


@dataclass
class Past:
    """Each tensor is [rows, tokens, ...], and is never written to, so copies can share it."""

    real: Tensor = field(default_factory=lambda: _no_tokens(0))
    """Which tokens are not padding."""
    conv: dict[int, Tensor] = field(default_factory=dict)
    """Each recurrent layer's convolution state."""
    scans: dict[int, Scan] = field(default_factory=dict)
    """Each recurrent layer's last pass, if tokens of it may be taken back."""

    def select(self, rows: Sequence[int]) -> Past:
        picks = list(rows)
        conv = {index: x[picks] for index, x in self.conv.items()}
        scans = {index: Scan(*(x[picks] for x in scan)) for index, scan in self.scans.items()}
        return Past(self.real[picks], conv, scans)


class Rows(Store):
    def __init__(self, model: PreTrainedModel, block: Block) -> None:
        super().__init__(model)
        self.block = block
        self.sessions: list[Session] = []
        self.past = Past()
        self.keeps_scans = False
        self._next = Past()  # What the pass under way will leave.

    @property
    def length(self) -> int:
        return self.past.real.shape[1]

    def check_open(self) -> None:
        if not self.block.layout:
            raise ValueError("A ServerCache works only inside its `with` block.")

    def attend(
        self, index: int, op: Dense, q: Tensor, k: Tensor, v: Tensor, mask: Mask, lse: bool
    ) -> Attended:
        layer = self._begin(index, q)
        op = replace(op, causal=True, window=cast(Dense, self.block.layout[index].op).window)
        self._check(mask, op.window)
        self._next.real, new = mask.real, mask.new
        counts, padded = new.sum(1).tolist(), not new.all()
        packed = ((x[new] if padded else x.flatten(0, 1))[None] for x in (q, k, v))
        batch = Batch(dict(zip(self.sessions, counts, strict=True)))
        ahead = self._ahead(layer, self.past.real.sum(1).tolist())
        result = batch.step(layer, *packed, op=op, replace=ahead, return_lse=lse)
        self.block.remote.count(result)
        out = _unpack(result.out, new)
        sums = None if result.lse is None else _unpack(result.lse, new)

        # A row that ends in padding still predicts its next token from there.
        if ending := (~new[:, -1] & mask.real.any(1)).nonzero()[:, 0].tolist():
            batch = Batch({self.sessions[row]: 1 for row in ending})
            result = batch.attend(layer, q[ending, -1][None], op=op, return_lse=lse)
            out[ending, -1] = self.block.remote.count(result).out[0]
            if sums is not None and result.lse is not None:
                sums[ending, -1] = result.lse[0]
        self._end(layer)
        return out, sums

    def conv_state(self, index: int, rows: int) -> Tensor | None:
        self._check_rows(rows)
        return self.past.conv.get(index)

    def scan(self, index: int, inputs: Scan) -> Tensor:
        layer, (rows, tokens) = self._begin(index, inputs.q), inputs.q.shape[:2]
        q, k, v, g, beta = (x.flatten(0, 1)[None] for x in inputs[:5])
        batch = Batch(dict.fromkeys(self.sessions, tokens))
        ahead = self._ahead(layer, [self.length] * rows)
        result = batch.step(layer, q, k, v, g=g, beta=beta, replace=ahead)
        self.block.remote.count(result)
        self._next.conv[index] = inputs.conv[:, tokens:].clone()
        if self.keeps_scans:
            self._next.scans[index] = inputs
        self._end(layer)
        return result.out.view_as(inputs.v)

    def become(self, sessions: list[Session], past: Past) -> None:
        """Takes these, which the owner must have made for it, and deletes its others."""
        self.sessions, self.past = sessions, past
        self.block.owner.delete_unused(self, sessions)

    def select(self, rows: Sequence[int]) -> None:
        """A row's session goes on where it is first named, and is forked wherever it is again."""
        past, sessions = self.past.select(rows), [self.sessions[row] for row in rows]
        repeats = [at for at, session in enumerate(sessions) if sessions.index(session) < at]
        forks = self.block.owner.fork(self, [sessions[at] for at in repeats])
        for at, fork in zip(repeats, forks, strict=True):
            sessions[at] = fork
        self.become(sessions, past)

    def take_back(self, tokens: int) -> None:
        """A recurrent state can't forget, so its last step is replaced by the part that stays."""
        slots = {index: layer for layer, index in enumerate(self.block.layout)}
        scans = self.past.scans
        reach = min((scan.q.shape[1] for scan in scans.values()), default=0)
        if self.past.conv and tokens > reach:
            raise ValueError(
                f"Can't take back {tokens} tokens, only {reach}. A hybrid model can take back "
                "those of its last pass, if the cache's activate_past_recording() came before it."
            )
        past = Past(self.past.real[:, :-tokens])
        lengths = dict(zip(self.sessions, past.real.sum(1).tolist(), strict=True))
        if softmax := [layer for index, layer in slots.items() if index not in scans]:
            self.block.remote.client.truncate_sessions(lengths, softmax)
        for index, scan in scans.items():
            kept = past.scans[index] = Scan(*(x[:, :-tokens] for x in scan))
            past.conv[index] = kept.conv[:, kept.q.shape[1] :].clone()
            k, v, g, beta = (x.flatten(0, 1)[None] for x in kept[1:5])
            batch = Batch(dict.fromkeys(self.sessions, kept.q.shape[1]))
            batch.store(slots[index], k, v, g=g, beta=beta, replace=True)
        self.past = past

    def _begin(self, index: int, q: Tensor) -> int:
        """Readies the sessions for a layer of the model, and gives their number for it."""
        layer, (rows, tokens) = list(self.block.layout).index(index), q.shape[:2]
        self._check_rows(rows)
        if layer == 0:
            if self.length == 0:
                layers = [replace(x, dtype=q.dtype) for x in self.block.layout.values()]
                empty = Past(_no_tokens(rows))
                self.become(self.block.owner.create(self, layers, rows), empty)
            self.past = replace(self.past, scans={})  # They are no longer the last steps.
            self._next = Past(torch.nn.functional.pad(self.past.real, (0, tokens), value=True))
        return layer

    def _end(self, layer: int) -> None:
        if layer == len(self.block.layout) - 1:
            self.past, self._next = self._next, Past()

    def _ahead(self, layer: int, lengths: Sequence[int]) -> list[Session]:
        """The sessions in which this layer holds a step of a pass that failed."""
        excess = {x: x.length(layer) - n for x, n in zip(self.sessions, lengths, strict=True)}
        if min(excess.values()) < 0:
            raise ValueError(
                "The cache's sessions have lost tokens, as after a crop() that failed. "
                "Repeat that, or call the cache's reset()."
            )
        return [session for session, tokens in excess.items() if tokens]

    def _check_rows(self, rows: int) -> None:
        if self.length and rows != len(self.sessions):
            raise ValueError(
                f"The batch has {rows} rows, but the cache holds {len(self.sessions)}. Call its "
                "batch_repeat_interleave() for more of the same, or reset() for other prompts."
            )

    def _check(self, mask: Mask, window: int) -> None:
        if not mask.real[:, : mask.past].equal(self.past.real):
            raise ValueError(
                f"attention_mask must begin with the one that the {self.length} cached tokens "
                "had. Pass that with the new columns appended, or call the cache's reset()."
            )
        if mask.is_causal(window):
            return
        if window and (mask.real[:, :-1] & ~mask.real[:, 1:]).any():
            refuse(
                "padding between tokens within a sliding window",
                "Call the cache's reset(), and pad the whole conversations on the left.",
            )
        refuse("caching under a mask that is not simply causal")


def _no_tokens(rows: int) -> Tensor:
    return torch.ones(rows, 0, dtype=torch.bool, device="cpu")


def _unpack(x: Tensor, real: Tensor) -> Tensor:
    """[1, real tokens, ...] as [rows, tokens, ...], with zeros for the padding."""
    if x.shape[1] == real.numel():
        return x.reshape(*real.shape, *x.shape[2:])
    padded = x.new_zeros(*real.shape, *x.shape[2:])
    padded[real] = x[0]
    return padded
