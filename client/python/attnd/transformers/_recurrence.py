"""What every recurrent layer does: a short causal convolution, and then mostly a scan.

Their past is in a ServerCache, in the model's own cache, or nowhere. Padding is zeroed and then
scanned like any token, as it is in transformers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnd.operators import Operator
from attnd.transformers._binding import binding_of
from attnd.transformers._pass import DOCUMENTS, current_documents
from attnd.transformers._refusal import refuse
from attnd.transformers._softmax import check_options
from attnd.transformers._store import Scan, StoreCache, same_type


class Recurrence:
    """One call of one layer. Tensors are [rows, tokens, ...].

    Args:
        index: What a ServerCache knows the layer by.
        is_transposed: Whether the model's own cache has a state's values before its keys.
    """

    def __init__(
        self,
        layer: Any,
        cache: Any,
        mask: Tensor | None,
        options: dict[str, Any],
        *,
        index: int,
        is_transposed: bool,
    ) -> None:
        self._layer, self._index, self._is_transposed = layer, index, is_transposed
        self._documents: Tensor | None = options.pop(DOCUMENTS, None)
        if self._documents is None and current_documents() is not None:
            refuse("packed documents in a model that hands its layers no keywords")
        options.pop("position_embeddings", None)  # Some blocks hand them to either kind of layer.
        check_options(options)
        # Some collators number the documents in it.
        self._mask = mask if mask is None or self._documents is None else mask != 0
        self._store = cache.store if isinstance(cache, StoreCache) else None
        self._own_cache = None if self._store else cache
        self._conv = torch.empty(0)
        if self._store:
            self._store.check_user(layer)
            self.has_past = self._store.length > 0
        else:
            self.has_past = cache is not None and cache.has_previous_state(layer.layer_idx)

    def without_padding(self, x: Tensor) -> Tensor:
        return x if self._mask is None else x * self._mask[..., None].to(x)

    def convolve(self, conv1d: Any, x: Tensor) -> Tensor:
        """`conv1d` pads each end by all but one of its taps."""
        (rows, tokens, channels), taps = x.shape, conv1d.kernel_size[0]
        if self._documents is not None:  # Each gets zeros before it.
            places = torch.arange(tokens, device="cpu") + self._documents * (taps - 1)
            spread = x.new_zeros(rows, int(places.max()) + 1, channels)
            places = places.to(x.device)[..., None].expand_as(x)
            gathered: Tensor = conv1d(spread.scatter(1, places, x).mT).mT.gather(1, places)
            return gathered
        if self._store:
            past = self._store.conv_state(self._index, rows)
            past = x.new_zeros(rows, taps - 1, channels) if past is None else past.to(x)
            x = self._conv = torch.cat([past, x], 1)
        elif self._own_cache is not None:
            number = self._layer.layer_idx
            x = self._own_cache.update_conv_state(x.mT, number, conv_kernel_size=taps).mT
        convolved: Tensor = conv1d(x.mT).mT[:, x.shape[1] - tokens : x.shape[1]]
        return convolved

    def end_without_scan(self, tokens: int) -> None:
        if self._store:
            self._store.scan(self._index, None, Scan(tokens, self._conv, {}))

    def scan(self, op: Operator, q: Tensor, k: Tensor, v: Tensor, **gates: Tensor) -> Tensor:
        """It must come after `convolve`."""
        tensors = dict(zip("qkv", same_type(q, k, v), strict=True)) | gates
        (binding := binding_of(self._layer)).was_reached = True
        if self._store:
            out = self._store.scan(self._index, op, Scan(v.shape[1], self._conv, tensors))
            assert out is not None
            return out
        remote = binding.remotes[-1]
        if self._documents is not None:  # Each gets a state of its own.
            lengths = torch.cat([row.bincount() for row in self._documents])
            offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
            packed = {name: x.flatten(0, 1)[None] for name, x in tensors.items()}
            return remote.scan(op, **packed, cu_seqlens=offsets).out.view(v.shape)
        if (cache := self._own_cache) is None:
            return remote.scan(op, **tensors).out
        number, state = self._layer.layer_idx, None
        if self.has_past:  # A copy, since the cache updates it in place.
            state = self._as_cached(cache.layers[number].recurrent_states[0]).to(
                torch.float32, copy=True
            )
        result = remote.scan(op, **tensors, initial_state=state, return_state=True)
        assert result.state is not None
        cache.update_recurrent_state(self._as_cached(result.state), number)
        return result.out

    def _as_cached(self, state: Tensor) -> Tensor:
        """From either layout to the other."""
        return state.mT if self._is_transposed else state
