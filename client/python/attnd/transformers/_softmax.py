"""The attention and mask functions that transformers finds in its registries."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.nn import Module

from attnd._core._pytorch import untraced
from attnd.operators import Dense
from attnd.transformers._binding import binding_of
from attnd.transformers._masks import Mask, make_mask
from attnd.transformers._pass import DOCUMENTS
from attnd.transformers._refusal import refuse
from attnd.transformers._store import same_type, take_note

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
    note = take_note()
    if not isinstance(attention_mask, Mask):
        refuse("a custom attention mask", "Pass one of [batch, tokens], or none.")
    check_options(options)
    call = module, scaling, softcap, query, key, value
    decodes = attention_mask.queries == 1 and s_aux is None
    decodes = decodes and note is not None and key is note.keys and value is note.values
    if (
        note
        and decodes
        and (out := note.store.decode(note.layer, call, attention_mask)) is not None
    ):
        return out, None
    keys = key.shape[2] + (attention_mask.past if note else 0)
    if (query.shape[2], keys) != (attention_mask.queries, attention_mask.real.shape[1]):
        refuse(f"{type(module).__name__}, which attends over other tokens than its mask's")
    op = _operator(softcap or 0.0, scaling)
    q, k, v = same_type(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    has_sinks = s_aux is not None

    if note is None:
        out, lse = binding_of(module).remotes[-1].attend(op, q, k, v, attention_mask, has_sinks)
    else:
        note.store.check_user(module)
        # Latent attention expands each cached token by itself, so the server can keep the result.
        if (key is not note.keys or value is not note.values) and not hasattr(module, "kv_b_proj"):
            refuse(f"{type(module).__name__}, which changes its keys or values after caching them")
        out, lse = note.store.attend(note.layer, op, q, k, v, attention_mask, has_sinks)
        if decodes:
            note.store.prepare_to_decode(note.layer, call, attention_mask, op)

    if s_aux is not None and lse is not None:
        # A learned sink adds exp(s) to the softmax's denominator, exp(lse), and has no value.
        out = (out * (lse - s_aux.float()).sigmoid()[..., None]).to(out.dtype)
    return out, None


@functools.lru_cache(maxsize=256)
def _operator(softcap: float, scale: float | None) -> Dense:
    return Dense(softcap=softcap, scale=scale)


def check_options(options: dict[str, object]) -> None:
    for name, option in options.items():
        if name not in _IRRELEVANT and (isinstance(option, Tensor) or option):
            refuse(f"the attention option `{name}`", _WAYS_OUT.get(name, ""))
