"""Moves the self-attention cache of Self-Forcing and Light Forcing into the server.

    cache = WanCache(attnd.connect(), pipeline)

The pipeline is then used as before. Projections, norms and cross-attention run where they did.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch

from attnd import _pytorch
from attnd._owner import Owner
from attnd.client import Client
from attnd.paths import Path
from attnd.wan._frames import Grid
from attnd.wan._kv_cache import KVCache, LayerCache, Shared, Videos

__all__ = ["KVCache", "WanCache"]

_SELF_ATTENTION = ("q", "k", "v", "o", "norm_q", "norm_k", "local_attn_size", "sink_size")
# Where pipelines keep their caches: one, or two for classifier-free guidance.
_CACHE_NAMES = ("kv_cache1", "kv_cache_pos", "kv_cache_neg")


class WanCache:
    """Takes over a pipeline's self-attention, until `close`, the end of a `with` block, or exit.

    Args:
        pipeline: A `CausalInferencePipeline` or `CausalDiffusionInferencePipeline`. For a loop of
            your own it may be the model, whose `kv_cache` must then come from `new_kv_cache`.
        ttl: The idle seconds that a video's cache lasts, by default the server's.
    """

    def __init__(
        self, client: Client, pipeline: torch.nn.Module, *, ttl: float | None = None
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client is {client!r}, not what attnd.connect returns.")
        self.paths: Counter[Path] = Counter()
        """How many steps took each path."""
        self._pipeline = pipeline
        self._shared = Shared(Owner(client, ttl), _find_self_attention(pipeline), self.paths)
        self._videos: weakref.WeakSet[Videos] = weakref.WeakSet()

        self._patches = contextlib.ExitStack()
        for module in self._shared.modules:
            self._patch(module, "forward", functools.partial(_forward, module, module.forward))
        self._named = {
            name: self.new_kv_cache() for name in _CACHE_NAMES if hasattr(pipeline, name)
        }
        if self._named:
            self._patch(pipeline, "_initialize_kv_cache", self._initialize)
            # None must stay, as it tells the pipeline to make its cross-attention cache too.
            if any(getattr(pipeline, name) is not None for name in self._named):
                self._initialize()
        self._process = os.getpid()
        atexit.register(self._close_at_exit)

    def new_kv_cache(self) -> KVCache:
        """An empty cache, to pass to the model as `kv_cache`."""
        self._shared.check_open()
        self._videos.add(videos := Videos(self._shared))
        return KVCache(videos, len(self._shared.modules))

    def reset(self) -> None:
        """Frees the server's memory now, rather than when the next video starts."""
        self._free(None)

    def close(self) -> None:
        """Frees the server's memory, and gives the pipeline its own attention back."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        atexit.unregister(self._close_at_exit)
        self._patches.close()
        for name in self._named:
            setattr(self._pipeline, name, None)
        self._shared.modules, self._named = [], {}
        self._free(exception)

    def _free(self, cause: BaseException | None) -> None:
        try:
            self._shared.owner.close(cause)
        finally:
            for videos in list(self._videos):
                videos.reset()

    def _close_at_exit(self) -> None:
        """A video's cache is gigabytes, which shouldn't wait to expire."""
        if os.getpid() == self._process:
            with contextlib.suppress(ValueError):  # The client is closed.
                self.__exit__(None, SystemExit(), None)

    def _initialize(self, *_: object, **__: object) -> None:
        """Its batch size and type are those of the first chunk to come."""
        for name, cache in self._named.items():
            cache.reset()
            setattr(self._pipeline, name, cache)

    def _patch(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        if name in vars(owner):
            self._patches.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._patches.callback(delattr, owner, name)
        setattr(owner, name, function)


def _find_self_attention(pipeline: torch.nn.Module) -> list[Any]:
    candidates = pipeline.modules() if isinstance(pipeline, torch.nn.Module) else ()
    modules = [x for x in candidates if all(hasattr(x, name) for name in _SELF_ATTENTION)]
    if not modules:
        raise TypeError(
            f"The {type(pipeline).__name__} has no CausalWanSelfAttention. Pass the pipeline or "
            "the model of Self-Forcing or Light Forcing."
        )
    if any(getattr(x.forward, "func", None) is _forward for x in modules):
        raise ValueError("The pipeline already has a WanCache. Close that one first.")
    return modules


def _forward(
    module: Any,
    local_forward: Callable[..., torch.Tensor],
    x: torch.Tensor,
    seq_lens: torch.Tensor,
    grid_sizes: torch.Tensor,
    freqs: torch.Tensor,
    block_mask: object,
    kv_cache: object = None,
    current_start: int = 0,
    cache_start: int | None = None,  # The modules take this, and have no use for it either.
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
