"""A batch's past: a session for each row, and the little that stays on this side.

Softmax layers store no padding, so their lengths differ from row to row.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch.nn import Module
from transformers import Cache, PreTrainedModel

from attnd._core._owner import Owner
from attnd._core._pytorch import untraced
from attnd.errors import AttndError, ResourceExhaustedError, UnavailableError
from attnd.operators import Dense
from attnd.session import Batch, Session
from attnd.transformers import _latent, _masked_values, _replay, _saving
from attnd.transformers._cross import CrossCache, Home
from attnd.transformers._layout import Layout, Schedule
from attnd.transformers._local import LocalPast
from attnd.transformers._pass import GENERATION
from attnd.transformers._past import Past
from attnd.transformers._positions import Positioning
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Remote
from attnd.transformers._store import Store

_LOG = logging.getLogger("attnd.transformers")
_T = TypeVar("_T")

OUTDATED = (
    "The model's weights, its adapter or autocast have changed since the cache was filled. Call "
    "the cache's reset()."
)


@dataclass(eq=False)
class Block:
    """What a cache and its copies share."""

    remote: Remote
    owner: Owner
    keeps_prefixes: bool
    layout: Layout = field(default_factory=dict)
    """Empty outside the `with` block."""
    expanded: Layout = field(default_factory=dict)
    """The layout with expanded keys and values in place of any latents."""
    latent_modules: list[Module] = field(default_factory=list)
    schedule: Schedule = field(default_factory=Schedule)
    positioning: Positioning = field(init=False)

    def layout_for_new_rows(self) -> Layout:
        """A hook on an expansion can't be absorbed. PEFT has one for a call's `adapter_names`."""
        is_hooked = any(
            _latent.has_hooks(x.get_submodule("kv_b_proj")) for x in self.latent_modules
        )
        return self.expanded if is_hooked else self.layout


class Rows(Store):
    """What can be done to the rows between passes. `SteppedRows` runs the passes."""

    def __init__(self, model: PreTrainedModel, block: Block) -> None:
        super().__init__(model)
        self.block = block
        self.sessions: list[Session] = []
        self.past = Past.empty()
        self.keeps_scans = False
        self.local: LocalPast | None = None
        self.lacks_record = False
        """Whether the sessions are as the server made them of its prefixes."""
        self._recorded = 0  # No session's record goes beyond this column.
        self._next_record = 0  # The length from which a pass is worth another.
        self._config = model.config.get_text_config(decoder=True)
        self.start()

    @property
    def length(self) -> int:
        return self.past.real.shape[1]

    @property
    def reach(self) -> int:
        """How many tokens the recurrent layers can take back, which without any is all."""
        if self.local:
            return 0
        if not self.past.conv:
            return self.length
        return min((scan.tokens for scan in self.past.scans.values()), default=0)

    def keeps_latents(self, index: int, could: Callable[[], bool]) -> bool:
        if not self.length:
            return self.block.layout_for_new_rows()[index].latent
        return self.sessions[0]._shapes[list(self.block.layout).index(index)].latent

    def latent_layers(self) -> list[bool]:
        """Which of the sessions' layers are latent. The cache must hold tokens."""
        return [x.latent for x in self.sessions[0]._shapes]

    def check_open(self) -> None:
        if not self.block.layout:
            raise ValueError("A ServerCache works only inside its `with` block.")

    def lends(self, index: int) -> bool:
        return index in self.block.schedule.lenders

    def start(self) -> None:
        """Makes ready for a first pass, once the block has found its schedule."""
        schedule = self.block.schedule
        self.shows_length = schedule.has_bias
        self.local = LocalPast(self.model.config) if schedule.has_local_past else None

    def local_cache(self, index: int | None) -> Cache:
        if self.local is None:
            refuse("this kind of recurrent layer", "Is it the cache's model?")
        self.local.enter(is_empty=not self.length)
        return self.local.cache

    def check_all_held(self, action: str) -> None:
        if self.local:
            refuse(f"{action} a cache of {type(self.model).__name__}, part of whose past is local")

    def new_cross_cache(self) -> CrossCache:
        return CrossCache(Home(self.block.remote, self.block.owner, len(self.block.layout)))

    def is_record_due(self, tokens: int) -> bool:
        """After a pass of so many. Records grow with the text, so each waits for an eighth more."""
        is_first = not self.length or self.lacks_record
        return is_first or (tokens > 1 and self.length + tokens >= self._next_record)

    @untraced
    def record(self) -> None:
        self.wants_record = self.lacks_record = False
        if self.local:  # Nothing can go on from its sessions alone.
            self.local.finish()
            return
        self._recorded, self._next_record = self.length, self.length + self.length // 8
        # The tokens are cached, and any earlier record still holds. The next call meets the fault.
        with contextlib.suppress(AttndError):
            # A recurrent layer that goes on decoding will soon be past its convolution's state.
            self._write_records(self.past, with_conv=GENERATION.get() is None)

    def _write_records(self, past: Past, with_conv: bool) -> None:
        records = _saving.encode_running(past, self.block.layout, self.model, with_conv)
        for session, record in zip(self.sessions, records, strict=True):
            session.set_client_state(record)

    @untraced
    def recover(self, problem: AttndError) -> bool:
        if not (self.length and _replay.is_loss(problem, self.sessions)):
            return False
        if not _replay.is_possible(self, self.past):
            return False
        _LOG.warning("Prefilling %d rows again, which were lost: %s", len(self.sessions), problem)
        last_pass = self.reach if self.past.scans else 0
        try:
            sessions, pasts = _replay.replay(self, self.past, last_pass)
        except ResourceExhaustedError:  # What is left of the old sessions takes the room.
            self.block.owner.delete_unused(self, [])
            sessions, pasts = _replay.replay(self, self.past, last_pass)
        past = self.past
        if sessions[0]._shapes != self.sessions[0]._shapes:  # Expanded values are now latents.
            again = zip(pasts, past.unscanned, strict=True)
            past = replace(past, masked=tuple(x.masked[0].shifted(added) for x, added in again))
        self.become(sessions, past)
        return True

    def recovering(self, call: Callable[[], _T]) -> _T:
        """Makes a call on the sessions, and again if they had been lost and could be recovered."""
        try:
            return call()
        except AttndError as problem:
            if not self.recover(problem):
                raise
        return call()

    def load(self, sessions: Sequence[Session], trust: bool) -> None:
        """Goes on from forks of these, at their records."""
        self.check_all_held("loading")
        block, infos = self.block, [session.info() for session in sessions]
        is_latent = any(x.spec.latent for info in infos for x in info.layers)
        layout = block.layout if is_latent else block.expanded
        past, is_held = _saving.decode(infos, layout, self.model, block.schedule.has_state, trust)
        if len(set(past.unscanned)) > 1:  # Some have been padded.
            block.positioning.check_independent(past.real.shape[1])
        if is_held:
            forks = block.owner.fork(self, sessions)
            self._truncate_to(past, forks)
        elif _replay.is_possible(self, past):
            forks, pasts = _replay.replay(self, past)
            again = zip(pasts, past.unscanned, strict=True)
            past = Past.joined([x.shifted(added) for x, added in again], keeps_padding=True)
        else:
            raise ValueError(
                "A session has gone on too far to return to its record, and its tokens can't be "
                "prefilled again from that. Run its prompt through the model."
            )
        self.forget_encoder()
        self.become(forks, past)
        self._write_records(
            past, with_conv=True
        )  # A saved one is for a session that stays as it is.

    def _truncate_to(self, past: Past, sessions: Sequence[Session]) -> None:
        layers = list(self.block.layout.values())
        for is_softmax, lengths in (True, past.real.sum(1).tolist()), (False, past.scanned()):
            some = [n for n, x in enumerate(layers) if isinstance(x.op, Dense) == is_softmax]
            pairs = zip(sessions, lengths, strict=True)
            if longer := {x: n for x, n in pairs if any(x.length(layer) > n for layer in some)}:
                self.block.remote.client.truncate_sessions(longer, some)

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
        self._recorded, self._next_record = sys.maxsize, 0
        self.sessions, self.past = sessions, past
        self.block.owner.delete_unused(self, sessions)

    def reset(self) -> None:
        self.forget_encoder()
        self.start()
        self.become([], Past.empty())

    def fork(self, user: Rows, rows: Sequence[int] | None = None) -> list[Session]:
        """Forks of these rows, or of all, for that user."""
        picks = range(len(self.sessions)) if rows is None else rows
        return self.recovering(
            lambda: self.block.owner.fork(user, [self.sessions[row] for row in picks])
        )

    def select(self, rows: Sequence[int]) -> None:
        """A row's session goes on where it is first named, and is forked wherever it is again."""
        self.forget_encoder()
        past = self.past.select(rows).cut_from(self.past, self._config)
        repeats = [at for at, row in enumerate(rows) if rows.index(row) < at]
        forks = self.fork(self, [rows[at] for at in repeats])
        sessions = [self.sessions[row] for row in rows]
        for at, fork in zip(repeats, forks, strict=True):
            sessions[at] = fork
        if self.local:
            self.local.select(rows)
        self.become(sessions, past)

    def join(self, other: Rows) -> None:
        """Takes its rows, and leaves it empty."""
        self.check_all_held("joining")
        if not other.length:
            return
        pasts, autocast = [x.past for x in (self, other) if x.length], other.past.autocast
        self.block.positioning.check_independent(max(self.length, other.length))
        ours, theirs = pasts[0].state, other.past.state
        if any(x.is_outdated(autocast) for x in pasts) or (
            ours and theirs and not ours.is_as(theirs)
        ):
            raise ValueError(OUTDATED)
        if self.length and self.latent_layers() != other.latent_layers():
            raise ValueError(
                "One of these caches holds latents, and the other expanded keys and values. Run "
                "the latter's text through a cache from new(), and join that."
            )
        kept = self.sessions if self.length else []
        after = kept + other.sessions, Past.joined(pasts), list[Session](), Past.empty()
        self.become(kept, self.past)  # The other's next pass begins anew in any case.
        self.lacks_record |= other.lacks_record
        hand_over = self.block.owner.handing_over(other.sessions, self)
        # No Ctrl-C can come between these two.
        self.sessions, self.past, other.sessions, other.past = after
        hand_over()

    def keep(self, rows: Sequence[int]) -> None:
        """Drops the other rows, and the padding that all of these begin with."""
        self.check_all_held("leaving")
        past = Past.empty()
        if rows:
            self.block.positioning.check_independent(self.length)
            past = Past.joined([self.past.select(rows)])
        # The rows are gone by then, so this mustn't seem to have failed. The next deletion retries.
        with contextlib.suppress(UnavailableError):
            self.become([self.sessions[row] for row in rows], past)

    def take_back(self, tokens: int) -> None:
        self.check_all_held("cropping")
        self.recovering(lambda: self._take_back(tokens))

    def _take_back(self, tokens: int) -> None:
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
        if self._recorded > self.length - tokens:  # Other tokens may take the place of those.
            self._write_records(past.cut_from(self.past, self._config), with_conv=False)
            self._recorded = self.length - tokens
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
