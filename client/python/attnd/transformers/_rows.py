"""A batch's past: a session for each row, and the little that stays on this side.

Softmax layers store no padding, so their lengths differ from row to row.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedModel

from attnd._core._owner import Owner
from attnd.errors import UnavailableError
from attnd.operators import Dense
from attnd.session import Batch, Session
from attnd.transformers import _masked_values
from attnd.transformers._layout import Layout, Schedule
from attnd.transformers._past import Past
from attnd.transformers._positions import Positioning
from attnd.transformers._remote import Remote
from attnd.transformers._store import Store

OUTDATED = (
    "The model's weights, its adapter or autocast have changed since the cache was filled. Call "
    "the cache's reset()."
)


@dataclass(eq=False)
class Block:
    """What a cache and its copies share."""

    remote: Remote
    owner: Owner
    layout: Layout = field(default_factory=dict)
    """Empty outside the `with` block."""
    schedule: Schedule = field(default_factory=Schedule)
    positioning: Positioning = field(init=False)


class Rows(Store):
    """What can be done to the rows between passes. `SteppedRows` runs the passes."""

    def __init__(self, model: PreTrainedModel, block: Block) -> None:
        super().__init__(model)
        self.block, self.lenders = block, block.schedule.lenders
        self.sessions: list[Session] = []
        self.past = Past.empty()
        self.keeps_scans = False
        self._config = model.config.get_text_config(decoder=True)

    @property
    def length(self) -> int:
        return self.past.real.shape[1]

    @property
    def reach(self) -> int:
        """How many tokens the recurrent layers can take back, which without any is all."""
        if not self.past.conv:
            return self.length
        return min((scan.tokens for scan in self.past.scans.values()), default=0)

    def check_open(self) -> None:
        if not self.block.layout:
            raise ValueError("A ServerCache works only inside its `with` block.")

    def knows_padding(self, row: int, tokens: int) -> bool:
        """False if the row's first tokens are all padding, and `load` left out their values."""
        real, masked = self.past.real[row, :tokens], self.past.masked[row]
        return bool(real.any()) or all(
            masked.total(index, _masked_values.held_columns(real, layer.op.window)) is not None
            for index, layer in self.block.layout.items()
            if isinstance(layer.op, Dense) and layer.op.window != 1
        )

    def become(self, sessions: list[Session], past: Past) -> None:
        """Takes these, which the owner must have made for it, and deletes its others."""
        self.sessions, self.past = sessions, past
        self.block.owner.delete_unused(self, sessions)

    def reset(self) -> None:
        self.forget_encoder()
        self.become([], Past.empty())

    def select(self, rows: Sequence[int]) -> None:
        """A row's session goes on where it is first named, and is forked wherever it is again."""
        self.forget_encoder()
        past = self.past.select(rows).cut_from(self.past, self._config)
        sessions = [self.sessions[row] for row in rows]
        repeats = [at for at, session in enumerate(sessions) if sessions.index(session) < at]
        forks = self.block.owner.fork(self, [sessions[at] for at in repeats])
        for at, fork in zip(repeats, forks, strict=True):
            sessions[at] = fork
        self.become(sessions, past)

    def join(self, other: Rows) -> None:
        """Takes its rows, and leaves it empty."""
        if not other.length:
            return
        pasts, autocast = [x.past for x in (self, other) if x.length], other.past.autocast
        self.block.positioning.check_independent(max(self.length, other.length))
        ours, theirs = pasts[0].state, other.past.state
        if any(x.is_outdated(autocast) for x in pasts) or (
            ours and theirs and not ours.is_as(theirs)
        ):
            raise ValueError(OUTDATED)
        self.become(self.sessions if self.length else [], self.past)
        other.become(other.sessions, other.past)
        after = self.sessions + other.sessions, Past.joined(pasts), list[Session](), Past.empty()
        hand_over = self.block.owner.handing_over(other.sessions, self)
        # No Ctrl-C can come between these two.
        self.sessions, self.past, other.sessions, other.past = after
        hand_over()

    def keep(self, rows: Sequence[int]) -> None:
        """Drops the other rows, and the padding that all of these begin with."""
        past = Past.empty()
        if rows:
            self.block.positioning.check_independent(self.length)
            past = Past.joined([self.past.select(rows)])
        # The rows are gone by then, so this mustn't seem to have failed. The next deletion retries.
        with contextlib.suppress(UnavailableError):
            self.become([self.sessions[row] for row in rows], past)

    def take_back(self, tokens: int) -> None:
        """A recurrent state can't forget, so its last step is replaced by the part that stays."""
        slots = {index: layer for layer, index in enumerate(self.block.layout)}
        scans = self.past.scans
        if tokens > self.reach:
            raise ValueError(
                f"Can't take back {tokens} tokens, only {self.reach}. A hybrid model can take back "
                "those of its last pass, if the cache's activate_past_recording() came before it."
            )
        past = self.past.resized(self.past.real[:, :-tokens], self.past.marks[:, :-tokens])
        if not self.past.real[:, -tokens:].all():
            past.masked = tuple(x.before(self.length - tokens) for x in past.masked)
        lengths = dict(zip(self.sessions, past.real.sum(1).tolist(), strict=True))
        if softmax := [layer for index, layer in slots.items() if index not in scans]:
            self.block.remote.client.truncate_sessions(lengths, softmax)
        for index, scan in scans.items():
            kept = past.scans[index] = scan.map(lambda x: x[:, :-tokens], scan.tokens - tokens)
            past.conv[index] = kept.conv_state()
            if inputs := {name: x for name, x in kept.packed().items() if name != "q"}:
                batch = Batch(dict.fromkeys(self.sessions, kept.tokens))
                batch.store(slots[index], **inputs, replace=True)
        self.past = past.cut_from(self.past, self._config)

    def check_rows(self, rows: int) -> None:
        if self.length and rows != len(self.sessions):
            raise ValueError(
                f"The batch has {rows} rows, but the cache holds {len(self.sessions)}. Call its "
                "batch_repeat_interleave() for more of the same, or reset() for other prompts."
            )
