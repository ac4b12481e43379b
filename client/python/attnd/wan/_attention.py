"""What takes the place of a self-attention module's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from attnd._core import _pytorch
from attnd.wan._frames import Grid
from attnd.wan._kv_cache import LayerCache
from attnd.wan._pattern import is_longlive


def replacement_for(module: Any) -> Callable[..., Any]:
    """It takes the module and its own `forward`, and then that one's arguments."""
    return longlive_forward if is_longlive(module) else forward


def forward(
    module: Any,
    local_forward: Callable[..., torch.Tensor],
    x: torch.Tensor,
    seq_lens: torch.Tensor,
    grid_sizes: torch.Tensor,
    freqs: torch.Tensor,
    block_mask: object,
    kv_cache: object = None,
    current_start: int = 0,
    cache_start: int | None = None,  # The modules take this, and are checked not to use it.
) -> torch.Tensor:
    if kv_cache is None:  # A whole video at once, as in training.
        return local_forward(x, seq_lens, grid_sizes, freqs, block_mask)
    return _cached(module, x, grid_sizes, freqs, kv_cache, current_start, False)


def longlive_forward(
    module: Any,
    local_forward: Callable[..., torch.Tensor],
    x: torch.Tensor,
    seq_lens: torch.Tensor,
    grid_sizes: torch.Tensor,
    freqs: torch.Tensor,
    block_mask: object,
    kv_cache: Any = None,
    current_start: int = 0,
    cache_start: int | None = None,
    sink_recache_after_switch: bool = False,
) -> Any:
    """With a cache it also returns the two end indices, and None for what is left to write."""
    if kv_cache is None:
        return local_forward(x, seq_lens, grid_sizes, freqs, block_mask)
    out = _cached(module, x, grid_sizes, freqs, kv_cache, current_start, sink_recache_after_switch)
    return out, _end_indices(kv_cache)


@_pytorch.untraced
def _end_indices(kv_cache: LayerCache) -> tuple[int, int, None]:
    return int(kv_cache["global_end_index"]), int(kv_cache["local_end_index"]), None


def _cached(
    module: Any,
    x: torch.Tensor,
    grid_sizes: torch.Tensor,
    freqs: torch.Tensor,
    kv_cache: object,
    current_start: int,
    renews_sinks: bool,
) -> torch.Tensor:
    q, k, v = module.norm_q(module.q(x)), module.norm_k(module.k(x)), module.v(x)
    q, k, v = (y.unflatten(2, (module.num_heads, module.head_dim)) for y in (q, k, v))
    out = _attend(kv_cache, q, k, v, grid_sizes, freqs, current_start, renews_sinks)
    projected: torch.Tensor = module.o(out.flatten(2))
    return projected


@_pytorch.untraced
def _attend(
    kv_cache: object,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    grid_sizes: torch.Tensor,
    freqs: torch.Tensor,
    current_start: int,
    renews_sinks: bool,
) -> torch.Tensor:
    if not isinstance(kv_cache, LayerCache):
        raise TypeError(
            f"The model's kv_cache holds a {type(kv_cache).__name__}, but its attention is in the "
            "server. Get one from WanCache.new_kv_cache, or give WanCache the whole pipeline."
        )
    if _pytorch.needs_autograd((q, k, v)):
        raise NotImplementedError(
            "Gradients don't pass through the server's cache. Generate under torch.no_grad(), and "
            "close the WanCache to train."
        )
    grid = Grid.of(grid_sizes, q.shape[1])
    return kv_cache.attend(q, k, v, grid, freqs, int(current_start), bool(renews_sinks))
