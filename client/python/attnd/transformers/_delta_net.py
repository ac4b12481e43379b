"""The Gated DeltaNet layers of Qwen3-Next and Qwen3.5, with their scan in the server.

They call no registered function, so each gets this `forward` in place of its own. Padding is
zeroed and then scanned like any token, as it is in theirs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from attnd.transformers._binding import binding_of
from attnd.transformers._pass import DOCUMENTS, current_documents
from attnd.transformers._refusal import refuse
from attnd.transformers._softmax import check_options
from attnd.transformers._store import Scan, StoreCache, same_type

_Projections = tuple[Tensor, Tensor, Tensor, Tensor]
"""q, k and v side by side; the output's gate; and what beta and g are made of."""


def _interleaved(layer: Any, x: Tensor) -> _Projections:
    *qkv, gate, b, a = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    )
    return torch.cat([part.flatten(2) for part in qkv], 2), gate, b, a


def _separate(layer: Any, x: Tensor) -> _Projections:
    return layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)


def _forward(
    project: Callable[[Any, Tensor], _Projections],
    layer: Any,
    own_forward: object,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    cache = options.pop("cache_params", cache)  # Its earlier name.
    documents = options.pop(DOCUMENTS, None)
    if documents is None and current_documents() is not None:
        refuse("packed documents in a model that hands its layers no keywords")
    check_options(options)
    if attention_mask is not None:
        if documents is not None:  # Some collators number the documents in it.
            attention_mask = attention_mask != 0
        hidden_states = hidden_states * attention_mask[..., None].to(hidden_states)
    mixed, gate, b, a = project(layer, hidden_states)

    if isinstance(cache, StoreCache):
        cache.store.check_user(layer)
        past = cache.store.conv_state(layer.layer_idx, len(mixed))
        if past is None:
            past = mixed.new_zeros(len(mixed), layer.conv_kernel_size - 1, mixed.shape[2])
        conv = torch.cat([past.to(mixed), mixed], 1)
        out = cache.store.scan(layer.layer_idx, _prepare(layer, conv, b, a))
    elif documents is not None:
        out = _scan_documents(layer, documents, mixed, b, a)
    else:
        out = _scan_without_session(layer, cache, mixed, b, a)

    out = layer.norm(out.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(out.view(*mixed.shape[:2], -1))


def _prepare(layer: Any, conv: Tensor, b: Tensor, a: Tensor, places: Tensor | None = None) -> Scan:
    """`conv` is [rows, more tokens, channels]. Those of b and a are at `places`, or else last."""
    end, mixed = conv.shape[1], layer.conv1d(conv.mT).mT
    mixed = mixed[:, end - b.shape[1] : end] if places is None else mixed.gather(1, places)
    mixed = ACT2FN[layer.activation](mixed)
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    q, k = (x.unflatten(2, (-1, layer.head_k_dim)) for x in (q, k))
    v = v.unflatten(2, (-1, layer.head_v_dim))
    g = -layer.A_log.float().exp() * torch.nn.functional.softplus(a.float() + layer.dt_bias)
    return Scan(*same_type(q, k, v), g, b.sigmoid(), conv)


def _scan_documents(layer: Any, documents: Tensor, mixed: Tensor, b: Tensor, a: Tensor) -> Tensor:
    """Each document gets a state of its own, and zeros before it for the convolution to read."""
    rows, tokens, channels = mixed.shape
    places = torch.arange(tokens, device="cpu") + documents * (layer.conv_kernel_size - 1)
    spread = mixed.new_zeros(rows, int(places.max()) + 1, channels)
    places = places.to(mixed.device)[..., None].expand_as(mixed)
    inputs = _prepare(layer, spread.scatter(1, places, mixed), b, a, places)
    lengths = torch.cat([row.bincount() for row in documents])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    q, k, v, g, beta = (x.flatten(0, 1)[None] for x in inputs[:5])
    return binding_of(layer).remotes[-1].scan(q, k, v, g=g, beta=beta, cu_seqlens=offsets).out


def _scan_without_session(layer: Any, cache: Any, mixed: Tensor, b: Tensor, a: Tensor) -> Tensor:
    """A model that is given no cache makes one of its own, which must stay right."""
    index, state = layer.layer_idx, None
    if cache is not None:
        if cache.layers[index].record_past:
            refuse("taking tokens back from a hybrid model's own cache", "Use a ServerCache.")
        if cache.has_previous_state(index):
            state = cache.layers[index].recurrent_states[0].clone()  # It is updated in place.
        mixed = cache.update_conv_state(mixed.mT, index, conv_kernel_size=layer.conv_kernel_size).mT
    q, k, v, g, beta, _ = _prepare(layer, mixed, b, a)
    result = (
        binding_of(layer)
        .remotes[-1]
        .scan(q, k, v, g=g, beta=beta, initial_state=state, return_state=cache is not None)
    )
    if cache is not None:
        cache.update_recurrent_state(result.state, index)
    return result.out


FORWARDS: dict[str, Callable[..., Any]] = {
    "Qwen3NextGatedDeltaNet": partial(_forward, _interleaved),
    "Qwen3_5GatedDeltaNet": partial(_forward, _separate),
    "Qwen3_5MoeGatedDeltaNet": partial(_forward, _separate),
}
"""By the name of the layer's class."""
