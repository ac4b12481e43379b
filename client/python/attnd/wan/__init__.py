"""Moves the self-attention cache of Self-Forcing, Light Forcing and LongLive into the server.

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
from typing import Any

import torch
from typing_extensions import Self

from attnd._core._owner import Owner
from attnd.client import Client
from attnd.layer import CacheType, cache_type
from attnd.paths import Path
from attnd.wan._attention import replacement_for
from attnd.wan._check import Rules, check_pipeline
from attnd.wan._kv_cache import KVCache, Shared, Videos

__all__ = ["KVCache", "WanCache"]

_SELF_ATTENTION = ("q", "k", "v", "o", "norm_q", "norm_k", "local_attn_size", "sink_size")
# Where pipelines keep their caches: one, or two for classifier-free guidance.
_CACHE_NAMES = ("kv_cache1", "kv_cache_pos", "kv_cache_neg")


class WanCache:
    """Takes over a pipeline's self-attention, until `close`, the end of a `with` block, or exit.

    It first compares the server's attention with the modules' own on a made-up video, and raises
    NotImplementedError if it can't reproduce them.

    Args:
        pipeline: A `CausalInferencePipeline` or `CausalDiffusionInferencePipeline`. For a loop of
            your own it may be the model, whose `kv_cache` must then come from `new_kv_cache`.
        ttl: The idle seconds that a video's cache lasts. By default it lasts while it is held.
        cache_dtype: "int8" keeps the keys and values in 8 bits, at little over half the memory.
    """

    def __init__(
        self,
        client: Client,
        pipeline: torch.nn.Module,
        *,
        ttl: float | None = None,
        cache_dtype: CacheType = None,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client is {client!r}, not what attnd.connect returns.")
        cache_type(cache_dtype)
        self.paths: Counter[Path] = Counter()
        """How many steps took each path."""
        self._pipeline = pipeline
        owner, modules = Owner(client, ttl), _find_self_attention(pipeline)
        names = [name for name in _CACHE_NAMES if hasattr(pipeline, name)]
        rules = Rules(client, pipeline, modules)
        check_pipeline(pipeline, names, modules[0])
        self._shared = Shared(owner, modules, self.paths, rules.find, cache_dtype)
        self._videos: weakref.WeakSet[Videos] = weakref.WeakSet()

        self._patches = contextlib.ExitStack()
        for module in self._shared.modules:
            forward = functools.partial(replacement_for(module), module, module.forward)
            self._patch(module, "forward", forward)
        self._named = {name: self.new_kv_cache() for name in names}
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
        self._free()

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
        self._free(after_failure=exception is not None)

    def _free(self, *, after_failure: bool = False) -> None:
        try:
            self._shared.owner.close(after_failure=after_failure)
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
            "the model of Self-Forcing, Light Forcing or LongLive."
        )
    if any(getattr(x.forward, "func", None) is replacement_for(x) for x in modules):
        raise ValueError("The pipeline already has a WanCache. Close that one first.")
    return modules
