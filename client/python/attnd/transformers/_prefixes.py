"""Keeps a cache's rows in the server as prefixes, and starts rows from the longest that it has.

The server compares a hash for each token. It is made of the model, and of the marks of that token
and all before it, with the padding left out. Whatever such a hash can't vouch for is neither kept
nor looked for.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from attnd._core._prefixes import HASH_BYTES
from attnd.errors import ResourceExhaustedError
from attnd.session import Session
from attnd.transformers import _rotary
from attnd.transformers._binding import binding_of
from attnd.transformers._identity import (
    ModelState,
    autocast_type,
    has_dropout,
    picks_adapters_by_row,
)
from attnd.transformers._marks import EMBEDDING, POSITION, TOKEN
from attnd.transformers._past import Past
from attnd.transformers._rows import Rows
from attnd.transformers._saving import MOST_STATE_BYTES


def keep(rows: Rows) -> bool:
    """Whether the server now has every row."""
    past = rows.past
    if not (past.state and _can_share(rows)) or past.state.had_dropout:
        return False
    if past.is_outdated(past.autocast, thorough=True):
        return False
    if rows.latent_layers() != [x.latent for x in rows.block.layout.values()]:
        return False  # They couldn't share a batch with other prefixes of the same scope.
    scope, marks = _scope(rows, past.state, past.autocast), past.marks.cpu()
    kept: dict[bytes, bool] = {}
    for row, session in enumerate(rows.sessions):
        real, own = past.real[row], marks[row, past.real[row]]
        scans_padding = bool(past.conv) and past.scanned()[row] != len(own)
        is_whole = len(own) and _usable_tokens(rows, marks[row], real) == len(own)
        lengths = {session.length(layer) for layer in range(len(rows.block.layout))}
        if scans_padding or not is_whole or lengths != {len(own)}:  # A pass may have failed.
            kept[b""] = False
        elif (hashes := _hashes(scope, own)) not in kept:
            conv = {str(index): x[row].contiguous() for index, x in past.conv.items()}
            state = safetensors.torch.save(conv) if conv else b""
            kept[hashes] = len(state) <= MOST_STATE_BYTES and session.keep_prefix(
                hashes, client_state=state, only_whole=bool(conv)
            )
    return all(kept.values())


def find(rows: Rows, marks: Tensor, real: Tensor) -> bool:
    """Puts the longest kept beginning of a prompt in the cache, if that is more than it holds.

    The prompt's tensors are on the CPU. Its last token is left to run, to give its logits.
    """
    model, has_state = rows.model, rows.block.schedule.has_state
    if not _can_share(rows) or binding_of(model).has_hooks() or (has_state and not real.all()):
        return False
    paddings = (~real).sum(1).tolist()
    ends = (n + _usable_tokens(rows, *row) for n, *row in zip(paddings, marks, real, strict=True))
    columns, least = min(real.shape[1] - 1, *ends), max(rows.length, *paddings)
    if columns <= least:
        return False
    state, autocast = ModelState(model), autocast_type(model)
    scope = _scope(rows, state, autocast)
    texts = [_hashes(scope, x[n:columns]) for x, n in zip(marks, paddings, strict=True)]
    try:
        found, columns = _search(rows, texts, paddings, least)
        if not found:
            return False
        past = replace(Past.empty(len(real)), state=state, autocast=autocast)
        past = past.resized(real[:, :columns], marks[:, :columns])
        if has_state:
            states = [safetensors.torch.load(x.info().client_state) for x in found]
            past.conv = {int(name): torch.stack([x[name] for x in states]) for name in states[0]}
        rows.forget_encoder()
        rows.become(found, past)
        rows.lacks_record = True
        return True
    except ResourceExhaustedError:  # The cache may have room to go on with the sessions it has.
        return False
    finally:
        rows.block.owner.delete_unused(rows, rows.sessions)


def _search(
    rows: Rows, texts: list[bytes], paddings: list[int], least: int
) -> tuple[list[Session], int]:
    """A session for each row, all ending at one column beyond the `least`, or else none.

    A row that reaches further than another is looked for again, since not all can be cut.
    """
    found: dict[int, Session] = {}
    columns = paddings[0] + len(texts[0]) // HASH_BYTES
    while longer := [
        row
        for row, padding in enumerate(paddings)
        if row not in found or padding + found[row].length(0) > columns
    ]:
        for row in longer:
            hashes = texts[row][: (columns - paddings[row]) * HASH_BYTES]
            session = rows.block.owner.find(rows, hashes, beside=found.get(0))
            if session is None or (columns := paddings[row] + session.length(0)) <= least:
                return [], 0
            found[row] = session
    return list(found.values()), columns


def _can_share(rows: Rows) -> bool:
    model = rows.model
    is_plain = not (has_dropout(model) or model.config.is_encoder_decoder or rows.local)
    return is_plain and rows.block.positioning.is_marked and not picks_adapters_by_row(model)


def _usable_tokens(rows: Rows, marks: Tensor, real: Tensor) -> int:
    """How many of a row's first real tokens have the keys that they would have in any batch."""
    config, padding = rows.model.config.get_text_config(decoder=True), int((~real).sum())
    own = marks[padding:]
    if not len(own) or not real[padding:].all():
        return 0
    furthest = max(len(real), int(own[:, POSITION].max()) + 1)
    if _rotary.stage(config, furthest) != _rotary.stage(config, 1):
        return 0
    if padding and (own[0, POSITION] or not rows.block.positioning.is_independent(len(real))):
        return 0
    return int((own[:, TOKEN] >= EMBEDDING).cumprod(0).sum())


def _scope(rows: Rows, state: ModelState, autocast: str) -> bytes:
    """All that a token's keys follow from, besides the marks."""
    model = rows.model
    parts: list[Any] = [
        sorted(state.fingerprint().items()),
        [type(model).__name__, autocast],
        [repr(layer) for layer in rows.block.layout.values()],
        # A model's `to` rounds its rotary frequencies, which are not among its weights.
        [state.rotary_checksum(), sorted({str(x.dtype) for x in model.buffers()})],
    ]
    return json.dumps(parts).encode()


def _hashes(scope: bytes, marks: Tensor) -> bytes:
    """The prefix hashes of a row's [tokens, 4] marks."""
    digest, hashes = hashlib.blake2b(scope, digest_size=HASH_BYTES), []
    for token in marks.contiguous().numpy().astype("<i8"):
        digest.update(token.data)
        hashes.append(digest.digest())
    return b"".join(hashes)
