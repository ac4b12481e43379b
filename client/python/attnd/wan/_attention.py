"""What takes the place of a self-attention module's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from attnd._core import _pytorch
from attnd.wan._frames import Grid
from attnd.wan._kv_cache import LayerCache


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
    q, k, v = module.norm_q(module.q(x)), module.norm_k(module.k(x)), module.v(x)
    q, k, v = (y.unflatten(2, (module.num_heads, module.head_dim)) for y in (q, k, v))
    out = _attend(kv_cache, q, k, v, grid_sizes, freqs, current_start)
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
    return kv_cache.attend(q, k, v, Grid.of(grid_sizes, q.shape[1]), freqs, int(current_start))
