"""Prefills rows again from their marks, when their sessions are lost or can't go back to them."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnd.errors import AttndError
from attnd.session import Session
from attnd.transformers import _rotary
from attnd.transformers._binding import binding_of
from attnd.transformers._identity import autocast_type, has_dropout, picks_adapters_by_row
from attnd.transformers._marks import CONTENT, CONTEXT, PADDING, POSITION, TOKEN
from attnd.transformers._pass import PASS
from attnd.transformers._past import Past
from attnd.transformers._store import StoreCache

if TYPE_CHECKING:
    from attnd.transformers._rows import Rows

_TOKENS_AT_ONCE = 2048  # A text may have grown far beyond what one pass has room for.
_MOST_TOKEN_TYPES = 16  # A greater CONTEXT is a checksum.
_LOSSES = ("SESSION_NOT_FOUND", "SESSION_DAMAGED", "CLIENT_STATE_LOST")


def is_loss(problem: AttndError, sessions: Sequence[Session]) -> bool:
    """Whether the server has lost some of these, and no other writer has just taken them over."""
    if problem.reason != "WRONG_VERSION":
        return problem.reason in _LOSSES
    try:
        return any(layer.recovered for x in sessions for layer in x.info().layers)
    except AttndError as further:
        if further.reason not in _LOSSES:
            raise
        return True


def is_possible(rows: Rows, past: Past) -> bool:
    """Whether ids, types and positions are all that the tokens were made from, by this model."""
    model, marks = rows.model, past.marks.cpu()
    config, ran = model.config.get_text_config(decoder=True), marks[marks[..., TOKEN] != PADDING]
    if has_dropout(model) or binding_of(model).has_hooks() or picks_adapters_by_row(model):
        return False
    if (ran[:, TOKEN] < 0).any() or ran[:, CONTENT].any() or not rows.block.positioning.is_marked:
        return False
    types = ran[:, CONTEXT]
    if types.any() and not ((types > 0) & (types <= _MOST_TOKEN_TYPES)).all():
        return False
    if (ran[:, POSITION].abs() >> 31).any():  # They were no whole numbers.
        return False
    if _rotary.stage(config, marks.shape[1]) != _rotary.stage(config, 1):
        return False  # The frequencies followed the length of each pass.
    # Where a pass was given no positions its marks count the padding, which a model such as OPT
    # then skips by itself.
    counts_padding = (marks[..., POSITION] == torch.arange(marks.shape[1], device="cpu")).all(1)
    is_unsure = bool((counts_padding & ~past.real.all(1)).any()) and _takes(rows, "position_ids")
    if is_unsure and not getattr(config, "rope_parameters", None):
        return False
    return not past.is_outdated(autocast_type(model), thorough=True)


def replay(rows: Rows, past: Past, last_pass: int = 0) -> tuple[list[Session], list[Past]]:
    """New sessions for `rows` to become, and the past of each without any padding of `joined`'s.

    The `last_pass` tokens get a step of their own, which a recurrent layer can then take back.
    """
    made: dict[int, tuple[Session, Past]] = {}
    for added in set(past.unscanned):
        picks = [row for row, x in enumerate(past.unscanned) if x == added]
        group, filled = past.select(picks).shifted(-added), type(rows)(rows.model, rows.block)
        try:
            contextvars.copy_context().run(_fill, filled, group, last_pass)
        finally:
            rows.block.owner.handing_over(filled.sessions, rows)()
        made |= {row: (filled.sessions[n], filled.past.select([n])) for n, row in enumerate(picks)}
    sessions, pasts = zip(*(made[row] for row in range(len(made))), strict=True)
    return list(sessions), list(pasts)


@torch.no_grad()
def _fill(rows: Rows, past: Past, last_pass: int) -> None:
    PASS.set(None)  # The pass that met the loss may be under way.
    model, columns = rows.model, past.real.shape[1]
    device = "cpu" if model.device.type == "meta" else model.device
    marks, mask = past.marks.to(device), past.real.long().to(device)
    by_token: dict[str, Tensor] = {"input_ids": marks[..., TOKEN].clamp(min=0)}
    if _takes(rows, "position_ids"):
        by_token["position_ids"] = marks[..., POSITION]
    if marks[..., CONTEXT].any():
        by_token["token_type_ids"] = (marks[..., CONTEXT] - 1).clamp(min=0)
    options: dict[str, Any] = StoreCache(rows).as_kwargs() | {"use_cache": True}
    if _takes(rows, "logits_to_keep"):
        options["logits_to_keep"] = 1
    ends = {*range(0, columns - last_pass, _TOKENS_AT_ONCE), columns - last_pass, columns}
    for end in sorted(x for x in ends if x > 0):
        inputs = {name: x[:, rows.length : end] for name, x in by_token.items()}
        model(**inputs, attention_mask=mask[:, :end], **options)


def _takes(rows: Rows, name: str) -> bool:
    return name in inspect.signature(rows.model.forward).parameters
