"""The arguments of the forward pass under way, which its layers don't get."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

Arguments = Mapping[str, Any]

CACHES = ("cache", "past_key_values", "cache_params")
"""The cache's name varies with the model, and with the version of transformers."""
DOCUMENTS = "attnd_documents"
"""The keyword that carries `Pass.documents` to recurrent layers."""


class Pass(NamedTuple):
    """Models nest: one with a head or a vision tower calls the one that has the text's layers."""

    model: PreTrainedModel
    """The bound model."""
    outer: Arguments
    """What the caller passed, by name."""
    inner: Arguments
    """What reached the innermost model so far, where images have become embeddings."""
    documents: Tensor | None
    """If rows are packed: [rows, tokens] on the CPU, each token's document, from 0 in each row."""
    has_hooks: bool = False
    """Whether a forward hook may steer it. Only a pass with a cache is asked."""


PASS: ContextVar[Pass | None] = ContextVar("attnd.transformers.pass", default=None)
GENERATION: ContextVar[object] = ContextVar("attnd.transformers.generation", default=None)
"""Stands for the call of `generate` that is under way, if one is."""


def current_documents() -> Tensor | None:
    current = PASS.get()
    return None if current is None else current.documents


def tokens_of(arguments: Arguments) -> Tensor | None:
    """The embeddings or the ids, whose shapes both begin [rows, tokens]."""
    for name in ("inputs_embeds", "input_ids"):
        if isinstance(x := arguments.get(name), Tensor) and x.ndim > 1:
            return x
    return None


def cache_of(arguments: Arguments) -> Any:
    return next((x for x in map(arguments.get, CACHES) if x is not None), None)
