"""The attention and mask functions that transformers finds in its registries."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.masking_utils import eager_mask

from attnd._core._pytorch import untraced
from attnd.operators import Dense
from attnd.transformers import _biases
from attnd.transformers._binding import binding_of
from attnd.transformers._cross import CrossCache
from attnd.transformers._latent import Expansion
from attnd.transformers._masks import LastQueries, Mask, make_mask
from attnd.transformers._pass import DOCUMENTS, PASS, cache_of, current_documents
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Attended
from attnd.transformers._store import Call, Note, borrowed_note, leave_note, same_type, take_note

# What models pass to an attention function, though the mask says it or it changes no result.
_IRRELEVANT = frozenset(
    {"cache_position", "is_causal", "position_ids", "sliding_window"}
    | {"labels", "logits_to_keep", "num_items_in_batch", "return_dict", "shift_labels", "use_cache"}
    | {"output_hidden_states", "output_router_logits", "token_type_ids", "mm_token_type_ids"}
    | {DOCUMENTS}
)
_COMPUTE_WITH_MASKS = frozenset({"deepseek_v4", "doge", "nllb-moe", "t5gemma2_decoder"})
# These do only if their config has that entry set.
_COMPUTE_WITH_MASKS_IF = {"bigbird_pegasus": "is_encoder_decoder", "falcon": "alibi"}
_WAYS_OUT = {
    "cu_seq_lens_q": "Pass it to the model, and not to one of its layers.",
}


@untraced
def mask(**arguments: Any) -> Mask | Tensor:
    take_note()  # A pass begins, so any note is from one that failed.
    kind = getattr(config := arguments.get("config"), "model_type", "")
    if kind in _COMPUTE_WITH_MASKS or getattr(config, _COMPUTE_WITH_MASKS_IF.get(kind, ""), False):
        return eager_mask(**arguments)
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
    dropout: float = 0.0,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, tokens, dim], and returns [rows, tokens, heads, dim]."""
    if sinks is not None:  # One for each query and head, [rows, heads, tokens, 1].
        s_aux = sinks[..., 0].mT
    if type(attention_mask) is LastQueries:
        whole, queries = attention_mask
        query = torch.nn.functional.pad(query, (0, 0, whole.queries - queries, 0))
        rest = scaling, softcap, s_aux, dropout, position_bias, None
        out, _ = attention(module, query, key, value, whole, *rest, **options)
        return out[:, -queries:], None
    note, call = take_note(), (module, scaling, softcap, query, key, value)
    if note is not None and note.is_latent:
        if key is not note.keys or value is not note.values:
            refuse(
                f"{type(module).__name__}, which changes its keys or values after expanding them"
            )
        leave_note(note._replace(is_latent=False))
        expansion = Expansion.of(module, value)
        scale = query.shape[3] ** -0.5 if scaling is None else scaling
        query = expansion.absorb(query)
        rest = scale, softcap, s_aux, dropout, position_bias, None
        out, _ = attention(module, query, key, value, attention_mask, *rest, **options)
        return expansion.expand(out), None
    if options.get("indices") is not None and isinstance(attention_mask, Tensor):
        del options["indices"]  # The keys that an indexer has picked, of which the mask is made.
    check_options(options)
    if dropout and not module.training:
        dropout = 0.0
    if (
        note is None
        or dropout
        or note.new
        or position_bias is not None
        or type(attention_mask) is not Mask
    ):
        if attention_mask is None and _is_causal(module, options):
            refuse(f"{type(module).__name__}, which is causal but has no mask")
        terms = _Terms(_checked(attention_mask), position_bias, dropout, s_aux is not None)
        out, lse = _step_under(call, note, terms) if note else _attend_without_note(call, terms)
    else:
        is_as_cached = key is note.keys and value is note.values
        decodes = is_as_cached and attention_mask.queries == 1 and s_aux is None
        if decodes and (got := note.store.decode(note.layer, call, attention_mask)) is not None:
            return got, None
        note.store.check_user(module)
        # These expand each cached token by itself, so the server can keep the result.
        expands = hasattr(module, "kv_b_proj") or type(module).__name__ == "JetMoeAttention"
        if not (is_as_cached or expands):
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


class _Terms(NamedTuple):
    """What a call has besides its `Call`."""

    mask: Mask | Tensor | None
    """A tensor is one that the caller or the model has made."""
    bias: Tensor | None
    dropout: float
    lse: bool

    def summed(self, q: Tensor, keys: int) -> Tensor | None:
        """The mask and the bias as one."""
        mask = self.mask.additive(q.device) if isinstance(self.mask, Mask) else self.mask
        if mask is None or self.bias is None:
            return self.bias if mask is None else mask
        _biases.check_shape(mask, q, keys)
        return _biases.additive(mask) + self.bias


def _is_causal(module: Module, options: dict[str, object]) -> bool:
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _checked(mask: object) -> Mask | Tensor | None:
    if not isinstance(mask, Mask | Tensor | None):
        refuse(f"a mask that is a {type(mask).__name__}")
    if not isinstance(mask, Mask) and current_documents() is not None:
        refuse("packed documents under a custom attention mask, or under none")
    return mask


def _attend_without_note(call: Call, terms: _Terms) -> Attended:
    """With no cache, with the model's own, or over keys that ours was given before."""
    (mask, bias, dropout, lse), (op, q, k, v) = terms, _arguments(call, terms.dropout)
    cache = cache_of(current.inner) if (current := PASS.get()) else None
    if note := borrowed_note(cache, *call[4:]):
        if not isinstance(mask, Mask) or bias is not None or dropout:
            refuse("a custom attention mask, a bias or dropout in layers that share a cache")
        _check_tokens(call, mask, mask.past)
        return note.store.attend(note.layer, op, q, k, v, mask, lse, borrows=True)
    cross = getattr(cache, "cross_attention_cache", None)
    out = None
    if isinstance(cross, CrossCache) and not lse:
        out = cross.attend(op, q, call[4:], mask, bias)
    if out is not None:
        return out, None
    remote = binding_of(call[0]).remotes[-1]
    if isinstance(mask, Mask):
        _check_tokens(call, mask, 0)
        return remote.attend(op, q, k, v, mask, bias, lse)
    return remote.attend_under(op, q, k, v, terms.summed(q, k.shape[1]), lse)


def _step_under(call: Call, note: Note, terms: _Terms) -> Attended:
    """With our cache, where spans of keys don't say all."""
    module, store, mask = call[0], note.store, terms.mask
    store.check_user(module)
    if call[4] is not note.keys or call[5] is not note.values:
        refuse(f"{type(module).__name__} under a mask or bias of its own, with a cache")
    if note.new:
        call = (*call[:4], *note.new)
    if isinstance(mask, Mask):
        _check_tokens(call, mask, mask.past)
    op, q, k, v = _arguments(call, terms.dropout)
    bias = terms.summed(q, store.length + k.shape[1])
    real = mask.real if isinstance(mask, Mask) else None
    return store.attend_under(note.layer, op, q, k, v, bias, real, terms.lse)


def _check_tokens(call: Call, mask: Mask, cached: int) -> None:
    module, _, _, query, key, _ = call
    if (query.shape[2], cached + key.shape[2]) != (mask.queries, mask.real.shape[1]):
        refuse(f"{type(module).__name__}, which attends over other tokens than its mask's")


def _arguments(call: Call, dropout: float = 0.0) -> tuple[Dense, Tensor, Tensor, Tensor]:
    module, scale, softcap, q, k, v = call
    binding_of(module).was_reached = True
    qkv = same_type(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return _operator(softcap or 0.0, scale, dropout), *qkv


@functools.lru_cache(maxsize=256)
def _operator(softcap: float, scale: float | None, dropout: float) -> Dense:
    return Dense(softcap=softcap, scale=scale, dropout=dropout)


def check_options(options: dict[str, object]) -> None:
    for name, option in options.items():
        if name not in _IRRELEVANT and (isinstance(option, Tensor) or option):
            refuse(f"the attention option `{name}`", _WAYS_OUT.get(name, ""))
