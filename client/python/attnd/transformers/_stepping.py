"""Takes a model's pass through the sessions of its rows, layer by layer.

A pass counts only once its last layer has run. Until then, running it again replaces the steps that
it took.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedModel

from attnd._core._pytorch import stream_ordered, untraced
from attnd._core._repeats import appender_for
from attnd.operators import Dense, Operator
from attnd.session import Batch, Session
from attnd.transformers import _marks, _masked_values
from attnd.transformers._biased_step import BiasedStep
from attnd.transformers._decoding import Decoder, form_of
from attnd.transformers._identity import ModelState, autocast_type
from attnd.transformers._masks import REPEATS, Mask, begins_with, real_keys
from attnd.transformers._padding import PaddedPass
from attnd.transformers._pass import GENERATION, PASS, Arguments, tokens_of
from attnd.transformers._past import Past
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Attended
from attnd.transformers._rows import OUTDATED, Block, Rows
from attnd.transformers._store import Call, Scan, same_type

_SKIPPED = (
    "The pass has left out the model's first or last layer. Change a model's layers before "
    "entering the ServerCache's block."
)


class _SharedStep(NamedTuple):
    """What the layers of a pass that have the same mask and operator work out only once."""

    op: Dense
    lengths: list[int]
    """The real tokens that each row has cached."""
    new: Tensor | None
    """`Mask.new`, or None if the pass has no padding."""
    irregular: Tensor | None
    """`Mask.irregular`, or None if no query is."""
    batch: Batch


class SteppedRows(Rows):
    def __init__(self, model: PreTrainedModel, block: Block) -> None:
        super().__init__(model, block)
        self._next = self.past  # What the pass under way will leave.
        self._calls_left = 0  # To the last layer, in that pass. It is 0 between passes.
        self._shared: dict[tuple[Mask, Dense, int], _SharedStep] = {}
        self._only_appends: dict[tuple[Mask, int], bool] = {}  # By mask and window, in this pass.
        self._decoders: dict[int, Decoder] = {}
        self._is_steady = False  # Whether the pass has the sessions of the one before.
        self._generation: object = None  # That of the last pass.

    def become(self, sessions: list[Session], past: Past) -> None:
        self._decoders, self._is_steady = {}, False
        super().become(sessions, past)

    @untraced
    @stream_ordered
    def attend(
        self,
        index: int,
        op: Dense,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask,
        lse: bool,
        *,
        borrows: bool = False,
    ) -> Attended:
        if not borrows:  # A layer that does takes its lender's step again, with its own queries.
            self._begin(index, len(q), q.shape[1], q.dtype)
        layer, remote = self._layer_of(index), self.block.remote
        key = mask, op, self._window_of(index)
        if (shared := self._shared.get(key)) is None:
            shared = self._shared[key] = self._prepare(*key)
        op, lengths, new, irregular, batch = shared
        ahead = self._ahead(layer, lengths)
        # Only learned sinks need `lse`, and they take all of a blind query's weight.
        has_blind, apart, mean = mask.has_blind and not lse, None, None
        if has_blind or irregular is not None:
            if ahead:
                remote.client.truncate_sessions(
                    dict(zip(self.sessions, lengths, strict=True)), [layer]
                )
            padded_pass = PaddedPass(remote, self.sessions, layer, op, q, k, v, lengths)
            apart = None if irregular is None else padded_pass.attend(mask)
            mean = padded_pass.mean_value(self.past, index, mask) if has_blind else None
            ahead = self._ahead(layer, lengths)

        packed = _pack(q, new), _pack(k, new), None if self._is_latent(layer) else _pack(v, new)
        result = remote.count(batch.step(layer, *packed, op=op, replace=ahead, return_lse=lse))
        out = _unpack(result.out, q, new, 0)
        sums = None if result.lse is None else _unpack(result.lse, q, new, -math.inf)
        if apart:
            out[irregular] = apart[0]
            if sums is not None:
                sums[irregular] = apart[1]
        if mean is not None:
            out = mask.fill_blind(out, mean)
        if new is not None and not lse and not borrows:
            masked = self._next.masked
            self._next.masked = _masked_values.with_pass(masked, index, v, mask.real, op.window)
        self._end(index)
        return out, sums

    @untraced
    @stream_ordered
    def attend_under(
        self,
        index: int,
        op: Dense,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        real: Tensor | None,
        lse: bool,
    ) -> Attended:
        if op.dropout:
            refuse("attention dropout with a cache", "Call the model's eval().")
        if self._window_of(index):
            refuse("a custom attention mask with a sliding window's cache", "Pass a 2-D one.")
        self._begin(index, len(q), q.shape[1], q.dtype)
        if real is None:
            real = self._real_of_all()
        self._follow(mask := Mask(real, q.shape[1], self.length, 0))
        layer = self._layer_of(index)
        ahead = self._ahead(layer, self.past.real.sum(1).tolist())
        step = BiasedStep(self.block.remote, self.sessions, layer, ahead, mask)
        attended = step.attend(op, q, k, v, bias, lse)
        given = self._given_mask()
        if not (given is None or _is_padding(given)) or step.looks_ahead(bias):
            self._next.marks[:, self.length :, _marks.TOKEN] = _marks.UNKNOWN
        self._end(index)
        return attended

    def decode(self, index: int, call: Call, mask: Mask) -> Tensor | None:
        if is_dynamo_compiling():  # As `untraced`, which would take a tenth of this call's time.
            return self._decode_untraced(index, call, mask)
        decoder, qkv = self._decoders.get(index), call[3:]
        if not decoder or decoder.columns != mask.past or decoder.form != (call[:3], form_of(*qkv)):
            return None
        if index == self.block.schedule.first:
            self._begin_pass(qkv[0].shape[0], 1, qkv[0].dtype)
        elif not self._calls_left:
            return None
        if (only_appends := self._only_appends.get(key := (mask, decoder.window))) is None:
            self._follow(mask)
            only_appends = self._only_appends[key] = mask.only_appends(decoder.window)
        if not only_appends or (out := decoder.step(*qkv)) is None:
            return None
        self.block.remote.paths[decoder.appender.path] += 1
        if index == self.block.schedule.last:
            self._end(index)
        return out

    _decode_untraced = untraced(decode)

    @untraced
    def prepare_to_decode(self, index: int, call: Call, mask: Mask, op: Dense) -> None:
        self._decoders.pop(index, None)
        if not self._is_steady or self.block.remote.on_step or self.lends(index) or self.local:
            return
        layer, window = self._layer_of(index), self._window_of(index)
        op, shares = replace(op, causal=True, window=window), dict.fromkeys(self.sessions, 1)
        q, k, v = same_type(*call[3:])
        views = {"q": q.movedim(2, 0), "k": k.movedim(2, 0), "v": v.movedim(2, 0)}
        if self._is_latent(layer):
            del views["v"]
        is_cast, copies_to = any(x.dtype != q.dtype for x in call[3:]), None
        if is_cast or not (appender := appender_for(shares, layer, op, views)):
            copies, copies_to = {name: x.contiguous() for name, x in views.items()}, q.dtype
            appender = appender_for(shares, layer, op, copies)
        if appender:
            form, out_shape = (call[:3], form_of(*call[3:])), (len(q), 1, q.shape[1], v.shape[3])
            decoder = Decoder(
                appender, form, window, copies_to, out_shape, mask.past + 1, len(views)
            )
            self._decoders[index] = decoder

    def check_finished(self) -> None:
        if self._calls_left:
            raise ValueError(_SKIPPED)

    def _layer_of(self, index: int) -> int:
        """The sessions' number for a layer of the model."""
        return list(self.block.layout).index(index)

    def _is_latent(self, layer: int) -> bool:
        return self.sessions[0]._shapes[layer].latent

    def _window_of(self, index: int) -> int:
        return cast(Dense, self.block.layout[index].op).window

    def _follow(self, mask: Mask) -> None:
        """Takes the pass's padding from its mask."""
        if not begins_with(mask, self.past.real):
            raise ValueError(
                f"attention_mask must begin with the one that the {self.length} cached tokens "
                "had. Pass that with the new columns appended, or call the cache's reset()."
            )
        self._next.real = mask.real

    def _prepare(self, mask: Mask, op: Dense, window: int) -> _SharedStep:
        self._follow(mask)
        new, irregular = mask.new, mask.irregular(window)
        if irregular.any() and (looks_ahead := mask.looks_ahead()).any():
            # Another prompt that has such a token may go on otherwise, and so give it other keys.
            tokens = self._next.marks[:, mask.past :, _marks.TOKEN]
            tokens.masked_fill_(looks_ahead.to(tokens.device), _marks.UNKNOWN)
        return _SharedStep(
            replace(op, causal=True, window=window),
            self.past.real.sum(1).tolist(),
            None if new.all() else new,
            irregular if irregular.any() else None,
            Batch(dict(zip(self.sessions, new.sum(1).tolist(), strict=True))),
        )

    def conv_state(self, index: int, rows: int) -> Tensor | None:
        self.check_rows(rows)
        return self.past.conv.get(index)

    @untraced
    @stream_ordered
    def scan(self, index: int, op: Operator | None, scan: Scan) -> Tensor | None:
        out, v = None, scan.inputs.get("v", scan.conv)
        self._begin(index, len(v), scan.tokens, v.dtype)
        if op is not None:
            layer, batch = self._layer_of(index), Batch(dict.fromkeys(self.sessions, scan.tokens))
            ahead = self._ahead(layer, self.past.scanned())
            result = self.block.remote.count(batch.step(layer, **scan.packed(), replace=ahead))
            out = result.out.view(v.shape)
        self._next.conv[index] = scan.conv_state()
        if self.keeps_scans:
            self._next.scans[index] = scan
        self._end(index)
        return out

    def _begin(self, index: int, rows: int, tokens: int, dtype: torch.dtype) -> None:
        """Readies the sessions for a layer of the model."""
        self.check_rows(rows)
        if index == self.block.schedule.first:
            self._begin_pass(rows, tokens, dtype)
            self.wants_record = self.is_record_due(tokens) or bool(self.local)
            if self.local:
                self.local.enter(is_empty=not self.length)
                self._next.marks[..., _marks.TOKEN] = _marks.UNKNOWN
        elif not self._calls_left:
            raise ValueError(_SKIPPED)

    def _begin_pass(self, rows: int, tokens: int, dtype: torch.dtype) -> None:
        self._shared, self._only_appends, self._calls_left = {}, {}, self.block.schedule.last_calls
        current, generation, autocast = PASS.get(), GENERATION.get(), autocast_type(self.model)
        if self.length == 0:
            layers = [replace(x, dtype=dtype) for x in self.block.layout_for_new_rows().values()]
            empty = replace(Past.empty(rows), autocast=autocast)
            self.become(self.block.owner.create(self, layers, rows), empty)
        elif self.past.is_outdated(autocast):
            raise ValueError(OUTDATED)
        elif current and not (tokens == 1 and generation and generation is self._generation):
            self._check_positions(current.outer)  # Which waits for the GPU.
        self._generation = generation
        if self.model.training and self.past.state:
            self.past.state.had_dropout = True
        if self.past.scans:  # They are no longer the last steps.
            self.past = replace(self.past, scans={})
        marks = _marks.of_pass(current, self.length, rows, tokens)
        if current and current.has_hooks:
            marks[..., _marks.TOKEN] = _marks.UNKNOWN
        marks = torch.cat([self.past.marks.to(marks.device), marks], 1)
        self._next = self.past.resized(self.past.real, marks)

    def _end(self, index: int) -> None:
        """After each layer's call. The last makes the pass count."""
        self._calls_left -= index == self.block.schedule.last
        if self._calls_left:
            return
        if self._next.real is self.past.real:  # No layer has had a mask.
            self._next.real = torch.cat([self.past.real, self._real_by_arguments()], 1)
        if self.length == 0:  # Only now, while a GPU is still busy with the prompt.
            self._next.state = ModelState(self.model)
        self.past, self._shared, self._only_appends = self._next, {}, {}
        self.lent, self._is_steady = {}, True

    def _real_by_arguments(self) -> Tensor:
        """Which of the pass's tokens are not padding."""
        rows, tokens = len(self.sessions), self._next.marks.shape[1] - self.length
        if _is_padding(mask := self._given_mask()):
            return mask[:, -tokens:].cpu().bool()
        return torch.ones(rows, tokens, dtype=torch.bool, device="cpu")

    def _real_of_all(self) -> Tensor:
        """Which of the cached tokens and the pass's are not padding, for a layer with no `Mask`."""
        if self._next.real is not self.past.real:
            return self._next.real
        (rows, columns, _), mask = self._next.marks.shape, self._given_mask()
        given = tokens_of(current.outer) if (current := PASS.get()) else None
        # A model may attend over tokens of its own, as CPM-Ant does. Then none counts as padding.
        adds_tokens = given is not None and self.length + given.shape[1] != columns
        if _is_padding(mask) and (self.model.config.is_encoder_decoder or not adds_tokens):
            return real_keys(mask, rows, columns, columns)
        return torch.nn.functional.pad(self.past.real, (0, columns - self.length), value=True)

    def _given_mask(self) -> object:
        name = "decoder_" * self.model.config.is_encoder_decoder + "attention_mask"
        return current.outer.get(name) if (current := PASS.get()) else None

    def _ahead(self, layer: int, lengths: Sequence[int]) -> list[Session]:
        """The sessions in which this layer holds a step to replace, as of a pass that failed."""
        excess = {x: x.length(layer) - n for x, n in zip(self.sessions, lengths, strict=True)}
        if min(excess.values()) < 0:
            raise ValueError(
                "The cache's sessions have lost tokens, as after a crop() that failed. "
                "Repeat that, or call the cache's reset()."
            )
        return [session for session, tokens in excess.items() if tokens]

    def _check_positions(self, arguments: Arguments) -> None:
        """`generate` drops a mask that hides nothing, and then only these show a repeated token."""
        positions = arguments.get("position_ids")
        if positions is None or arguments.get("attention_mask") is not None:
            return
        if positions.ndim == 3 and len(positions) != 4:  # Only a fourth axis counts the tokens.
            return
        if (least := int((positions[0] if positions.ndim == 3 else positions).min())) < self.length:
            raise ValueError(
                f"position_ids go back to {least}, but the cache holds {self.length} tokens. "
                f"{REPEATS} If those positions are meant, pass an attention_mask too."
            )


def _is_padding(mask: object) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _pack(x: Tensor, real: Tensor | None) -> Tensor:
    """[rows, tokens, heads, dim] as [1, real tokens, heads, dim]."""
    if real is not None:
        return x[real][None]
    rows, tokens, heads, dim = x.shape
    return x if rows == 1 else x.reshape(1, rows * tokens, heads, dim)


def _unpack(x: Tensor, q: Tensor, real: Tensor | None, padding: float) -> Tensor:
    """[1, real tokens, ...] with the rows and tokens of `q`."""
    rows, tokens, _, _ = q.shape
    if real is None:
        return x if rows == 1 else x.view(rows, tokens, *x.shape[2:])
    padded = x.new_full((rows, tokens, *x.shape[2:]), padding)
    padded[real] = x[0]
    return padded
