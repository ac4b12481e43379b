"""Keeps a Hugging Face model's KV cache in the server, and computes its attention there.

    with ServerCache(client, model) as cache:
        model.generate(**inputs, **cache.as_kwargs())

A model first gives a layer's new keys and values to its cache, and then passes what came back to
its attention function. Our cache stores nothing at that point: it hands the keys back with a tag
that names the layer. Our attention function follows the tag, and sends q, k and v in one step.
"""

from __future__ import annotations

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

try:
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.cache_utils import Cache, CacheLayerMixin
except ModuleNotFoundError as missing:
    missing.add_note("attnd.transformers needs the package's extra `transformers`.")
    raise

from attnd.client import Client
from attnd.layer import Layer
from attnd.operators import Dense
from attnd.paths import Path
from attnd.session import Batch, Session
from attnd.times import StageTimes

_IMPLEMENTATION = "attnd"
_TAG = "_attnd_layer"
# What models pass to every attention function, though it has no bearing on the result.
_IRRELEVANT = frozenset(
    {"cache_position", "position_ids", "use_cache", "return_dict", "logits_to_keep"}
    | {"output_hidden_states", "output_router_logits"}
)


class ServerCache(Cache):
    """The cache of a decoder-only model: one session for each row of the batch.

    Inside its `with` block the model attends through the server. Leaving the block restores the
    model and deletes the sessions. A forward pass that failed before its last layer had attended
    can be run again. After that its tokens are cached, as `get_seq_length` shows.

    `paths` counts the steps that took each path.

    Args:
        ttl: How many idle seconds the sessions last. Defaults to the server's setting.
        on_step: Is called with the times of every step.
    """

    def __init__(
        self,
        client: Client,
        model: PreTrainedModel,
        *,
        ttl: float | None = None,
        on_step: Callable[[StageTimes], object] | None = None,
    ) -> None:
        self.sessions: list[Session] = []
        self.paths: Counter[Path] = Counter()
        self._client, self._model, self._ttl, self._on_step = client, model, ttl, on_step
        self._config = model.config.get_text_config(decoder=True)
        self._windows = _windows(model)
        self._length = 0  # The tokens that every layer holds.
        self._keys_out = False  # Whether keys are on their way from `update` to `_attention`.
        self._exit = contextlib.ExitStack()
        super().__init__(layers=[_ServerLayer(self, i) for i in range(len(self._windows))])

    def __enter__(self) -> Self:
        self._implementation_before = self._model.config._attn_implementation or "eager"
        self._model.set_attn_implementation(_IMPLEMENTATION)
        if self._config._attn_implementation != _IMPLEMENTATION:
            _refuse(f"{type(self._model).__name__}, which has attention code of its own")
        return self

    def __exit__(self, *exception: Any) -> None:
        self._model.set_attn_implementation(self._implementation_before)
        self.sessions, self._length = [], 0
        self._exit.__exit__(*exception)

    def as_kwargs(self) -> dict[str, Any]:
        """The cache as an argument of the model or its `generate`, whose name varies by version."""
        parameters = inspect.signature(self._model.forward).parameters
        return {"cache" if "cache" in parameters else "past_key_values": self}

    def reset(self) -> None:
        """Deletes the sessions, so that the cache can start on another prompt."""
        self.sessions, self._length = [], 0
        self._exit.close()

    def reorder_cache(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("beam search", "Use num_beams=1, after the cache's reset().")

    def crop(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("assisted decoding, or other ways to take tokens back")

    activate_past_recording = crop

    def batch_select_indices(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("copying or dropping rows of the batch")

    batch_repeat_interleave = batch_select_indices

    def _hand_out_keys(self) -> None:
        """Only new keys come back from this cache: any attention but ours would be wrong."""
        if self._config._attn_implementation != _IMPLEMENTATION:
            raise ValueError("A ServerCache works only inside its `with` block.")
        self._keys_out = not self._keys_out
        if not self._keys_out:
            _refuse("a layer that uses the cache but attends by itself", "Is it the cache's model?")

    def _attend(
        self, index: int, op: Dense, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
        rows, heads, tokens, _ = q.shape
        if op.window != self._windows[index]:
            _refuse(f"layer {index}, whose window of {op.window} is not the one in its config")
        if self._length == 0 and index == 0:
            self._open_sessions(q, k, v)
        if rows != len(self.sessions):
            raise ValueError(
                f"The batch has {rows} rows, but the cache holds {len(self.sessions)}. "
                "Call its reset() before starting on other prompts."
            )
        q, k, v = (x.transpose(1, 2).flatten(0, 1)[None] for x in (q, k, v))
        ahead = self.sessions[0].length(index) > self._length  # The last pass failed further on.
        batch = Batch(dict.fromkeys(self.sessions, tokens))
        result = batch.step(index, q, k, v, op=op, replace=ahead)
        if index == len(self._windows) - 1:
            self._length += tokens
        self.paths[result.path] += 1
        if self._on_step:
            self._on_step(result.times)
        return result.out.view(rows, tokens, heads, -1)

    def _open_sessions(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
        self.reset()
        layers = [
            Layer(
                Dense(causal=True, window=window),
                dtype=q.dtype,
                query_heads=q.shape[1],
                kv_heads=k.shape[1],
                key_dim=k.shape[3],
                value_dim=v.shape[3],
            )
            for window in self._windows
        ]
        self.sessions = [
            self._exit.enter_context(self._client.create_session(layers, ttl=self._ttl)) for _ in q
        ]


class _ServerLayer(CacheLayerMixin):
    supports_early_init = False

    def __init__(self, cache: ServerCache, index: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.cache, self.index = cache, index

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """There is nothing to allocate on this side."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.cache._hand_out_keys()
        tagged = key_states.view_as(key_states)
        setattr(tagged, _TAG, self)
        return tagged, value_states

    def get_seq_length(self) -> int:
        return self.cache._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.cache._length + query_length, 0

    def get_max_length(self) -> int:
        return -1


@dataclass(frozen=True)
class _CausalMask:
    """Stands in for the mask tensor, which the server doesn't need."""

    window: int


def _mask(
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **kwargs: object,
) -> _CausalMask:
    if attention_mask is not None and not attention_mask.all():
        _refuse("padding", "Batch only prompts of the same length.")
    if not allow_is_causal_skip:
        _refuse("a mask that is not simply causal")
    return _CausalMask(local_size or 0)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    layer: _ServerLayer | None = getattr(key, _TAG, None)
    if layer is None:
        raise ValueError(
            f"The keys of {type(module).__name__} didn't come straight from a ServerCache. "
            "Pass the cache to the model, and leave use_cache on. A model that changes its keys "
            "after caching them is not supported."
        )
    layer.cache._keys_out = False
    if not isinstance(attention_mask, _CausalMask):
        _refuse("a custom attention mask")
    if sliding_window and sliding_window != attention_mask.window:
        _refuse(f"a sliding_window of {sliding_window} under a mask of {attention_mask.window}")
    for name, option in options.items():
        if name not in _IRRELEVANT and (isinstance(option, torch.Tensor) or option):
            _refuse(f"the attention option `{name}`")
    op = Dense(causal=True, window=attention_mask.window, softcap=softcap or 0.0, scale=scaling)
    return layer.cache._attend(layer.index, op, query, key, value), None


def _windows(model: PreTrainedModel) -> list[int]:
    """Each layer's sliding window, or 0."""
    if model.config.is_encoder_decoder:
        _refuse("encoder-decoder models")
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "num_kv_shared_layers", 0):
        _refuse("layers that share a cache")
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * int(config.num_hidden_layers)
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        _refuse(f"layers of the types {sorted(others)}")
    return [window if kind == "sliding_attention" else 0 for kind in kinds]


def _refuse(what: str, way_out: str = "") -> NoReturn:
    raise NotImplementedError(f"attnd.transformers doesn't support {what}. {way_out}".strip())


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
