"""What a model's layers find behind our caches, and how they find it.

A model gives a layer's new keys and values to its cache, and then passes what came back to its
attention function. Our cache stores nothing at that point: it returns them, and leaves a note
that names the layer. Our attention function takes the note, and sends q, k and v in one step.
"""

from __future__ import annotations

import copy
import inspect
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, EncoderDecoderCache

from attnd.errors import AttndError
from attnd.operators import Dense, Operator
from attnd.transformers import _local
from attnd.transformers._binding import binding_of
from attnd.transformers._masks import Mask
from attnd.transformers._pass import CACHES
from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Attended

Call = tuple[Module, float | None, float | None, Tensor, Tensor, Tensor]
"""The module, scale, softcap, q, k and v that the attention function got."""


class Scan(NamedTuple):
    """One pass's inputs to a recurrent layer. Each tensor is [rows, tokens, ...]."""

    tokens: int
    conv: Tensor
    """What the convolution read: its state, and then these tokens."""
    inputs: dict[str, Tensor]
    """The inputs of the layer's step, by name. A layer that only convolves has none."""

    def map(self, function: Callable[[Tensor], Tensor], tokens: int) -> Scan:
        return Scan(tokens, function(self.conv), {n: function(x) for n, x in self.inputs.items()})

    def conv_state(self) -> Tensor:
        return self.conv[:, self.tokens :].clone()

    def packed(self) -> dict[str, Any]:
        return {name: x.flatten(0, 1)[None] for name, x in self.inputs.items()}


class Store(ABC):
    """Tensors are [rows, tokens, heads, dim], and `index` is the model's number for a layer."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.shows_length = False
        """Whether layers get stand-ins for all their keys, by whose number they size a bias."""
        self.wants_record = False
        """Whether the pass under way should be followed by `record`."""
        self.lent: dict[int, Note] = {}
        """What the layers that lend their keys and values gave the cache in this pass."""
        self.wrappers: weakref.WeakSet[EncoderDecoderCache] = weakref.WeakSet()
        """The caches that hold an encoder's keys beside this store's."""

    @property
    def length(self) -> int:
        """The tokens of each row, with its padding, that every layer holds."""
        return 0

    @abstractmethod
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
        """If a later layer `borrows` this one's keys, it has had its own step in this pass."""

    @abstractmethod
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
        """Each query sees all the cached and new keys, as far as the bias lets it.

        `real` is as in `Mask`. Without it, the pass's `attention_mask` says what is padding.
        """

    @abstractmethod
    def local_cache(self, index: int | None) -> Cache:
        """Where the layer of that number keeps a past for which attnd has no layer."""

    def new_cross_cache(self) -> DynamicCache:
        return DynamicCache()

    @abstractmethod
    def keeps_latents(self, index: int, could: Callable[[], bool]) -> bool:
        """Whether the layer caches its latents. `could` says if its module allows that."""

    def decode(self, index: int, call: Call, mask: Mask) -> Tensor | None:
        """`attend`, if the layer's last step was like this one. If not, it gives None."""
        return None

    def prepare_to_decode(self, index: int, call: Call, mask: Mask, op: Dense) -> None:  # noqa: B027
        """After `attend` has taken this call's step, of one token."""

    @abstractmethod
    def conv_state(self, index: int, rows: int) -> Tensor | None:
        """The latest inputs of the layer's convolution, [rows, tokens, channels]."""

    @abstractmethod
    def scan(self, index: int, op: Operator | None, scan: Scan) -> Tensor | None:
        """Without an operator, it only keeps the convolution's state."""

    @abstractmethod
    def check_open(self) -> None: ...

    def check_finished(self) -> None:  # noqa: B027
        """After the model's pass has returned."""

    @abstractmethod
    def lends(self, index: int) -> bool:
        """Whether a later layer may use this one's keys and values."""

    def record(self) -> None:  # noqa: B027
        """Puts with each session what another process needs to go on from it."""

    def recover(self, problem: AttndError) -> bool:
        """If the problem is that the server has lost the past, this tries to make it again."""
        return False

    def forget_encoder(self) -> None:
        """Cross-attention's keys have no marks, so they are computed again."""
        for cache in self.wrappers:
            cache.cross_attention_cache = self.new_cross_cache()
            cache.is_updated = dict.fromkeys(cache.is_updated, False)

    def check_user(self, module: Module) -> None:
        self.check_open()
        if binding_of(module).model is not self.model:
            raise ValueError("This ServerCache was made for another model.")


class Note(NamedTuple):
    store: Store
    layer: int
    keys: Tensor
    values: Tensor
    new: tuple[Tensor, Tensor] | None = None
    """The keys and values that the layer gave, if it got stand-ins for all the cache's instead."""
    is_latent: bool = False

    def with_stand_ins(self) -> Note:
        """Its keys and values, which are the pass's own, become `new`."""
        new, tokens = (self.keys, self.values), self.store.length + self.keys.shape[2]
        k, v = (stand_in((*x.shape[:2], tokens, x.shape[3]), x.dtype, x.device) for x in new)
        return self._replace(keys=k, values=v, new=new)


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a tensor that isn't here. It takes no memory, and spoils whatever is computed from it."""
    return torch.full((), math.nan, dtype=dtype, device=device).expand(shape)


_NOTE: ContextVar[Note | None] = ContextVar("attnd.transformers", default=None)


def leave_note(note: Note) -> None:
    _NOTE.set(note)


def take_note() -> Note | None:
    if (note := _NOTE.get()) is not None:
        _NOTE.set(None)
    return note


def borrowed_note(cache: object, keys: Tensor, values: Tensor) -> Note | None:
    """The note of the earlier layer of this pass whose keys and values these are, if any."""
    notes = cache.store.lent.values() if isinstance(cache, StoreCache) else ()
    return next((x for x in notes if x.keys is keys and x.values is values), None)


def decoder_layers(model: PreTrainedModel) -> int:
    """In the configs of T5, and of BART's decoder alone, `num_hidden_layers` is the encoder's."""
    config = model.config.get_text_config(decoder=True)
    # The decoder's copy of a flat config has its class's default in place of `decoder_layers`.
    given = model.config if type(config) is type(model.config) else config
    own = getattr(given, "num_decoder_layers", None) or getattr(given, "decoder_layers", None)
    return int(own or config.num_hidden_layers)


class StoreCache(Cache):
    """A store, as transformers wants a cache."""

    def __init__(self, store: Store) -> None:
        self.store = store
        super().__init__(layers=[_Layer(store) for _ in range(decoder_layers(store.model))])

    def as_kwargs(self) -> dict[str, Any]:
        """The cache as an argument of the model or its `generate`, whose name varies by version."""
        model = self.store.model
        parameters = inspect.signature(model.forward).parameters
        name = next((x for x in CACHES if x in parameters), "past_key_values")
        if model.config.is_encoder_decoder:
            return {name: _WithEncoder(self, self.store.new_cross_cache())}
        return {name: self}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.store.check_open()
        if _NOTE.get() and take_note():  # Only the new keys came back, so its attention was wrong.
            refuse("a layer that uses the cache but attends by itself", "Is it the cache's model?")
        note = Note(self.store, layer_idx, key_states, value_states)
        if self.store.shows_length:
            note = note.with_stand_ins()
        _NOTE.set(note)
        if self.store.lends(layer_idx):
            self.store.lent[layer_idx] = note
        return note.keys, note.values


def _forwarded(name: str) -> Callable[..., Any]:
    signature = inspect.signature(getattr(Cache, name))

    def method(cache: StoreCache, *args: Any, **kwargs: Any) -> Any:
        cache.store.check_open()
        index = signature.bind(cache, *args, **kwargs).arguments.get("layer_idx")
        return getattr(cache.store.local_cache(index), name)(*args, **kwargs)

    return method


for _name in _local.METHODS.intersection(dir(Cache)):  # They vary with transformers' version.
    setattr(StoreCache, _name, _forwarded(_name))


class _WithEncoder(EncoderDecoderCache):
    def __deepcopy__(self, memo: dict[int, Any]) -> _WithEncoder:
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        store_of(twin)  # So that it forgets its encoder with its rows, even before its first pass.
        return twin

    def batch_select_indices(self, indices: Tensor) -> None:
        self.self_attention_cache.batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.self_attention_cache.batch_repeat_interleave(repeats)

    def reorder_cache(self, beam_idx: Any) -> None:
        """Any other change to the rows drops the encoder's keys, but beams change every token."""
        cross, is_updated = self.cross_attention_cache, self.is_updated
        self.self_attention_cache.reorder_cache(beam_idx)
        cross.reorder_cache(beam_idx)
        self.cross_attention_cache, self.is_updated = cross, is_updated


def store_of(cache: Any) -> Store | None:
    """The store of one of our caches, which may be the first half of an encoder-decoder's."""
    inner = getattr(cache, "self_attention_cache", cache)
    if not isinstance(inner, StoreCache):
        return None
    store: Store = inner.store
    if inner is not cache:
        store.wrappers.add(cache)
    return store


class _Layer(CacheLayerMixin):
    """Answers questions about lengths."""

    supports_early_init = False
    is_croppable = True

    def __init__(self, store: Store) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._store = store

    def update(self, *args: Any, **kwargs: Any) -> Any:
        refuse("writing to a layer of the cache directly")

    lazy_initialization = update

    def get_seq_length(self) -> int:
        return self._store.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._store.length + query_length, 0

    def get_max_length(self) -> int:
        return -1


def same_type(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast, rotary embeddings and norms leave some of them in float32."""
    device = v.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else v.dtype
    if q.dtype == k.dtype == v.dtype == dtype:
        return q, k, v
    return q.to(dtype), k.to(dtype), v.to(dtype)
