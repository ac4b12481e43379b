"""Finds the layers of a model's session.

A session needs every layer's shape before its first step, and each family of configs spells those
its own way. So the model is run on one token, with a cache that only takes notes.
"""

from __future__ import annotations

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from attnd.layer import Layer
from attnd.operators import Dense, Operator
from attnd.transformers._masks import Mask
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import DELTA_RULE, Attended
from attnd.transformers._store import Scan, Store, StoreCache, take_note

Layout = dict[int, Layer]
"""The layers by the model's numbers for them, in the order in which they run."""

_KINDS = {"full_attention", "sliding_attention", "linear_attention"}


def find_layout(model: PreTrainedModel, rollback_tokens: int) -> Layout:
    """The model must be bound."""
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)
    if others := set(getattr(config, "layer_types", None) or ()) - _KINDS:
        refuse(f"caching layers of the types {sorted(others)}")
    probe = _Probe(model, rollback_tokens)
    training = [module for module in model.modules() if module.training]
    token = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    if model.device.type != "meta":  # Else its weights are offloaded, and hooks move its inputs.
        token = token.to(model.device)
    try:
        model.eval()
        with torch.no_grad():
            model(input_ids=token, use_cache=True, **StoreCache(probe).as_kwargs())
    except (AttributeError, TypeError, ValueError) as problem:
        refuse(f"{name}, which uses its cache or its mask in ways of its own ({problem})")
    finally:
        for module in training:
            module.training = True
    if take_note() or len(probe.layout) < config.num_hidden_layers:
        refuse(f"{name}, some of whose layers share a cache or use none")
    slides = any(isinstance(x.op, Dense) and x.op.window for x in probe.layout.values())
    if not slides and any(DynamicCache(config=config).is_sliding):
        refuse(
            f"{name}, whose own cache has a sliding window that its mask lacks",
            "To attend over every token, set its config's sliding_window to None.",
        )
    return probe.layout


class _Probe(Store):
    def __init__(self, model: PreTrainedModel, rollback_tokens: int) -> None:
        super().__init__(model)
        self.layout: Layout = {}
        self._rollback_tokens = rollback_tokens

    def check_open(self) -> None:
        pass

    def attend(
        self, index: int, op: Dense, q: Tensor, k: Tensor, v: Tensor, mask: Mask, lse: bool
    ) -> Attended:
        rollback_tokens = self._rollback_tokens if mask.window else 0
        self._add(index, Dense(causal=True, window=mask.window), q, k, v, None, rollback_tokens)
        return q.new_zeros(*q.shape[:3], v.shape[3]), None

    def conv_state(self, index: int, rows: int) -> None:
        return None

    def scan(self, index: int, inputs: Scan) -> Tensor:
        self._add(index, DELTA_RULE, inputs.q, inputs.k, inputs.v, inputs.v.shape[2], 0)
        return torch.zeros_like(inputs.v)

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
        )
