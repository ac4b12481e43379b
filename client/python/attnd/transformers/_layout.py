"""Finds the layers of a model's session.

A session needs every layer's shape before its first step, and each family of configs spells those
its own way. So the model is run on one token, with a cache that only takes notes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from attnd.layer import CacheType, Layer
from attnd.operators import Dense, Operator
from attnd.transformers._binding import binding_of
from attnd.transformers._local import LocalPast
from attnd.transformers._masks import Mask
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Attended
from attnd.transformers._store import Scan, Store, StoreCache, decoder_layers, take_note

Layout = dict[int, Layer]
"""The layers by the model's numbers for them, in the order in which they run."""

_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
_KINDS |= {"linear_attention", "conv", "hybrid", "mlp", "moe", "indexed_attention"}


class Schedule(NamedTuple):
    """How a pass goes through the cache."""

    first: int = 0
    """The layer that comes first."""
    last: int = 0
    last_calls: int = 0
    """The layer whose cache is used last, and how many times it is in a pass."""
    lenders: frozenset[int] = frozenset()
    """The layers whose keys and values later ones use."""
    has_state: bool = False
    """Whether a layer scans or convolves, and so can't go back to any token."""
    has_bias: bool = False
    """Whether layers attend under a tensor, which they size by the keys that the cache gives."""
    has_local_past: bool = False


def find_layout(
    model: PreTrainedModel, rollback_tokens: int, cache_dtype: CacheType, *, latents: bool = True
) -> tuple[Layout, Schedule]:
    """The model must be bound. Without `latents`, latent attention caches what it expands."""
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)
    if others := set(getattr(config, "layer_types", None) or ()) - _KINDS:
        refuse(f"caching layers of the types {sorted(others)}")
    if config.model_type in ("xlm", "flaubert"):
        refuse(f"{name}, which generates from a mask token that its cache would keep")
    probe = _probed(
        _Probe(model, rollback_tokens, cache_dtype, latents), binding_of(model).has_own_code
    )
    if probe.has_bias and not probe.shows_length:
        probe = _probed(_Probe(model, rollback_tokens, cache_dtype, latents), shows_length=True)
    if any(x.latent and cast(Dense, x.op).window for x in probe.layout.values()):
        # `PaddedPass` moves a window on with keys and values, and a latent layer takes no values.
        return find_layout(model, rollback_tokens, cache_dtype, latents=False)
    if cache_dtype and any(x.latent for x in probe.layout.values()):
        refuse("cache_dtype for latent attention", "Leave it out: the latents are smaller already.")
    if probe.has_bias and probe.borrowed:
        refuse("layers that share a cache, beside a bias")
    idle = sum(x in ("mlp", "moe") for x in getattr(config, "layer_types", None) or ())
    served = len(probe.calls) + len(probe.local_layers.difference(probe.calls))
    if take_note() or served < decoder_layers(model) - idle or not probe.layout:
        refuse(f"{name}, some of whose layers keep a past of their own, or none")
    slides = any(isinstance(x.op, Dense) and x.op.window for x in probe.layout.values())
    if not slides and any(DynamicCache(config=config).is_sliding):
        refuse(
            f"{name}, whose own cache has a sliding window that its mask lacks",
            "To attend over every token, set its config's sliding_window to None.",
        )
    first, last = probe.calls[0], probe.calls[-1]
    return probe.layout, Schedule(
        first,
        last,
        probe.calls.count(last),
        frozenset(probe.borrowed),
        probe.has_state,
        probe.has_bias,
        bool(probe.local_layers),
    )


def expanded_layout(model: PreTrainedModel, layout: Layout, rollback_tokens: int) -> Layout:
    """The layout in which latent attention caches what it expands, if the model can do so."""
    if any(x.latent for x in layout.values()):
        with contextlib.suppress(NotImplementedError):
            return find_layout(model, rollback_tokens, None, latents=False)[0]
    return layout


def _probed(probe: _Probe, shows_length: bool) -> _Probe:
    name, model = type(probe.model).__name__, probe.model
    probe.shows_length = shows_length
    training = [module for module in model.modules() if module.training]
    token = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    if model.device.type != "meta":  # Else its weights are offloaded, and hooks move its inputs.
        token = token.to(model.device)
    inputs: dict[str, Any] = {"input_ids": token}
    if model.config.is_encoder_decoder:
        own = getattr(model.config, "encoder", None)
        encoder = own.get_text_config() if own else model.config.get_text_config(encoder=True)
        width = encoder.hidden_size
        encoded = BaseModelOutput(torch.zeros(1, 1, width, dtype=model.dtype, device=token.device))
        # Switch Transformers and NLLB-MoE read the first from their encoder, Moonshine the second.
        encoded.router_logits = encoded.attention_mask = None
        inputs = {"decoder_input_ids": token, "encoder_outputs": encoded}
    try:
        model.eval()
        with torch.no_grad():
            output = model(**inputs, use_cache=True, **StoreCache(probe).as_kwargs())
    except (AttributeError, TypeError, ValueError) as problem:
        refuse(f"{name}, which uses its cache or its mask in ways of its own ({problem})")
    finally:
        for module in training:
            module.training = True
    if shows_length and output[0].isnan().any():
        refuse(f"{name}, which computes with its cached keys or values in a way of its own")
    return probe


class _Probe(Store):
    def __init__(
        self, model: PreTrainedModel, rollback_tokens: int, cache_dtype: CacheType, latents: bool
    ) -> None:
        super().__init__(model)
        self.layout: Layout = {}
        self.calls: list[int] = []
        self.borrowed: set[int] = set()
        self.has_state = self.has_bias = False
        self.local_layers: set[int] = set()
        self._local = LocalPast(model.config)
        self._rollback_tokens = rollback_tokens
        self._cache_dtype, self._latents = cache_dtype, latents
        self._latent_layers: set[int] = set()

    def keeps_latents(self, index: int, could: Callable[[], bool]) -> bool:
        if self._latents and could():
            self._latent_layers.add(index)
        return index in self._latent_layers

    def check_open(self) -> None:
        pass

    def lends(self, index: int) -> bool:
        return True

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
        self.calls.append(index)
        if not borrows:
            rollback_tokens = self._rollback_tokens if mask.window else 0
            self._add(index, Dense(causal=True, window=mask.window), q, k, v, None, rollback_tokens)
        elif (lender := self.layout[index]).query_heads == q.shape[2] and lender.op == Dense(
            causal=True, window=mask.window
        ):
            self.borrowed.add(index)
        else:
            refuse("layers that share a cache, but differ in their heads or their window")
        return q.new_zeros(*q.shape[:3], v.shape[3]), None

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
        self.calls.append(index)
        self.has_bias = True
        self._add(index, Dense(causal=True), q, k, v, None, 0)
        is_spoilt = bias is not None and bias.isnan().any()  # It was made of a stand-in.
        return q.new_full((*q.shape[:3], v.shape[3]), math.nan if is_spoilt else 0), None

    def local_cache(self, index: int | None) -> Cache:
        self.local_layers |= set() if index is None else {index}
        return self._local.cache

    def conv_state(self, index: int, rows: int) -> None:
        return None

    def scan(self, index: int, op: Operator | None, scan: Scan) -> Tensor | None:
        self.calls.append(index)
        self.has_state = True
        if op is None:
            return None
        q, k, v = (scan.inputs[name] for name in "qkv")
        self._add(index, op, q, k, v, v.shape[2], 0)
        return torch.zeros_like(v)

    def _add(
        self,
        index: int,
        op: Operator,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        value_heads: int | None,
        rollback_tokens: int,
    ) -> None:
        if index in self.layout:
            refuse(f"{type(self.model).__name__}, whose layer {index} attends twice in a pass")
        self.layout[index] = Layer(
            op,
            dtype=q.dtype,
            query_heads=q.shape[2],
            kv_heads=k.shape[2],
            key_dim=k.shape[3],
            value_dim=v.shape[3],
            value_heads=value_heads,
            rollback_tokens=rollback_tokens,
            cache_dtype=self._cache_dtype if isinstance(op, Dense) else None,
            latent=index in self._latent_layers,
        )
