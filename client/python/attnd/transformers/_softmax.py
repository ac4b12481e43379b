"""The attention and mask functions that transformers finds in its registries."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from attnd._core._pytorch import untraced
from attnd.operators import Dense
from attnd.transformers._binding import binding_of
from attnd.transformers._masks import LastQueries, Mask, make_mask
from attnd.transformers._pass import DOCUMENTS, PASS, cache_of, current_documents
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Attended
from attnd.transformers._store import Call, Note, borrowed_note, same_type, take_note

# What models pass to an attention function, though the mask says it or it changes no result.
_IRRELEVANT = frozenset(
    {"cache_position", "is_causal", "position_ids", "sliding_window"}
    | {"labels", "logits_to_keep", "num_items_in_batch", "return_dict", "shift_labels", "use_cache"}
    | {"output_hidden_states", "output_router_logits", "token_type_ids", "mm_token_type_ids"}
    | {DOCUMENTS}
)
_WAYS_OUT = {
    "dropout": "Set the config's attention dropout to 0, or call the model's eval().",
    "cu_seq_lens_q": "Pass it to the model, and not to one of its layers.",
}


@untraced
def mask(**arguments: Any) -> Mask:
    take_note()  # A pass begins, so any note is from one that failed.
    return make_mask(**arguments)


def attention(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, tokens, dim], and returns [rows, tokens, heads, dim]."""
    if type(attention_mask) is LastQueries:
        whole, queries = attention_mask
        query = torch.nn.functional.pad(query, (0, 0, whole.queries - queries, 0))
        out, _ = attention(module, query, key, value, whole, scaling, softcap, s_aux, **options)
        return out[:, -queries:], None
    note, call = take_note(), (module, scaling, softcap, query, key, value)
    if options.get("indices") is not None and isinstance(attention_mask, Tensor):
        del options["indices"]  # The keys that an indexer has picked, of which the mask is made.
    check_options(options)
    if not isinstance(attention_mask, Mask):
        out, lse = _attend_without_spans(call, note, attention_mask, s_aux is not None, options)
    elif note is None:
        out, lse = _attend_without_note(call, attention_mask, s_aux is not None)
    else:
        is_as_cached = key is note.keys and value is note.values
        decodes = is_as_cached and attention_mask.queries == 1 and s_aux is None
        if decodes and (got := note.store.decode(note.layer, call, attention_mask)) is not None:
            return got, None
        note.store.check_user(module)
        # Latent attention expands each cached token by itself, so the server can keep the result.
        if not is_as_cached and not hasattr(module, "kv_b_proj"):
            refuse(f"{type(module).__name__}, which changes its keys or values after caching them")
        _check_tokens(call, attention_mask, attention_mask.past)
        op, q, k, v = _arguments(call)
        out, lse = note.store.attend(note.layer, op, q, k, v, attention_mask, s_aux is not None)
        if decodes:
            note.store.prepare_to_decode(note.layer, call, attention_mask, op)

    if s_aux is not None and lse is not None:
        # A learned sink adds exp(s) to the softmax's denominator, exp(lse), and has no value.
        out = (out * (lse - s_aux.float()).sigmoid()[..., None]).to(out.dtype)
    return out, None


def _attend_without_note(call: Call, mask: Mask, lse: bool) -> Attended:
    """With no cache, with the model's own, or over the keys that an earlier layer gave to ours."""
    if (current := PASS.get()) and (note := borrowed_note(cache_of(current.inner), *call[4:])):
        _check_tokens(call, mask, mask.past)
        return note.store.attend(note.layer, *_arguments(call), mask, lse, borrows=True)
    _check_tokens(call, mask, 0)
    return binding_of(call[0]).remotes[-1].attend(*_arguments(call), mask, lse)


def _attend_without_spans(
    call: Call, note: Note | None, mask: object, lse: bool, options: dict[str, object]
) -> Attended:
    """The caller or the model has made a mask of its own, or there is none."""
    if note is not None:
        refuse("a custom attention mask with a cache", "Pass one of [batch, tokens], or none.")
    if current_documents() is not None:
        refuse("packed documents under a custom attention mask, or under none")
    if not isinstance(mask, Tensor | None):
        refuse(f"a mask that is a {type(mask).__name__}")
    is_causal = options.get("is_causal")
    if mask is None and (getattr(call[0], "is_causal", True) if is_causal is None else is_causal):
        refuse(f"{type(call[0]).__name__}, which is causal but has no mask")
    return binding_of(call[0]).remotes[-1].attend_under(*_arguments(call), mask, lse)


def _check_tokens(call: Call, mask: Mask, cached: int) -> None:
    module, _, _, query, key, _ = call
    if (query.shape[2], cached + key.shape[2]) != (mask.queries, mask.real.shape[1]):
        refuse(f"{type(module).__name__}, which attends over other tokens than its mask's")


def _arguments(call: Call) -> tuple[Dense, Tensor, Tensor, Tensor]:
    module, scale, softcap, q, k, v = call
    binding_of(module).was_reached = True
    qkv = same_type(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return _operator(softcap or 0.0, scale), *qkv


@functools.lru_cache(maxsize=256)
def _operator(softcap: float, scale: float | None) -> Dense:
    return Dense(softcap=softcap, scale=scale)


def check_options(options: dict[str, object]) -> None:
    for name, option in options.items():
        if name not in _IRRELEVANT and (isinstance(option, Tensor) or option):
            refuse(f"the attention option `{name}`", _WAYS_OUT.get(name, ""))
