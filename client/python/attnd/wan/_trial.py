"""A made-up video, run through a copy of an attention module: by its own code, or by the server.

The copy has projections of its own, so that a comparison is as sharp whatever the model's weights.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnd._core._owner import Owner
from attnd.wan._attention import replacement_for
from attnd.wan._kv_cache import LayerCache, Shared, Videos
from attnd.wan._pattern import RENEWS_SINKS, Rule

_CHUNK_FRAMES = (3, 1, 2)
# Makes scores spread enough for a key's position to show, but not so far that rounding does.
_GAIN = 1.5


class Chunk(NamedTuple):
    first_frame: int
    frames: int
    is_loud: bool = False
    """Its values are huge, so that any trace shows which they leave once they have rolled out."""
    is_repeat: bool = False
    renews_sinks: bool = False


def rolling_video(window: int, sinks: int) -> list[Chunk]:
    """It fills the window and rolls it. Then a loud chunk passes all the way through."""
    chunks, loud_end = [Chunk(0, max(1, sinks))], None
    for frames in itertools.cycle(_CHUNK_FRAMES):
        first = chunks[-1].first_frame + chunks[-1].frames
        if loud_end is not None and first > loud_end + window - sinks + max(_CHUNK_FRAMES):
            break
        is_loud = loud_end is None and first > window + max(_CHUNK_FRAMES)
        chunks.append(Chunk(first, min(frames, window - sinks), is_loud))
        if frames == max(_CHUNK_FRAMES):
            chunks.append(chunks[-1]._replace(is_repeat=True))
        if is_loud:
            loud_end = first + chunks[-1].frames
    return chunks


def recaching_video(window: int, sinks: int, is_longlive: bool, fills_slowly: bool) -> list[Chunk]:
    """It rolls the window, and then passes over that again in each way that the module should know.

    If it `fills_slowly`, a chunk that is partly sinks comes twice.
    """
    room, end = window - sinks, max(1, sinks)
    chunks = [Chunk(0, end)]
    if fills_slowly:
        chunks, end = [Chunk(0, 1), Chunk(1, sinks), Chunk(1, sinks, is_repeat=True)], sinks + 1
    chunks += [Chunk(end, room), Chunk(end + room, 1)]
    end += room + 1
    for frames, renews_sinks in [(room, False), *[(window, False), (window, True)] * is_longlive]:
        chunks += [Chunk(end - frames, frames, renews_sinks=renews_sinks), Chunk(end, 1)]
        end += 1
    return chunks


class Trial:
    """`settings` replace the module's attributes, and `like` gives the type and device."""

    def __init__(
        self,
        module: Any,
        own_forward: Callable[..., Any],
        settings: Mapping[str, Any],
        frame_tokens: int,
        like: Tensor,
        chunks: list[Chunk],
    ) -> None:
        self.chunks, self._frame_tokens, self._like = chunks, frame_tokens, like
        self._rows = max(n for n in range(1, math.isqrt(frame_tokens) + 1) if frame_tokens % n == 0)
        self._dim = getattr(module.q, "in_features", module.num_heads * module.head_dim)
        self._frames = chunks[-1].first_frame + chunks[-1].frames
        self._freqs = _rotary_table(module.head_dim, max(1024, self._frames, frame_tokens)).to(
            like.device
        )

        self.module = twin = copy.copy(module)
        for name, x in vars(module).items():
            if isinstance(x, MethodType | functools.partial) and name != "forward":
                vars(twin)[name] = copy.deepcopy(x, {id(module): twin})
            elif isinstance(x, dict | list):
                vars(twin)[name] = copy.copy(x)
        vars(twin).update(settings)
        uncompiled = getattr(own_forward, "_torchdynamo_orig_callable", own_forward)
        self._own_forward = copy.deepcopy(uncompiled, {id(module): twin})
        generator = torch.Generator().manual_seed(0)
        for name in "qkv":
            shape = module.num_heads * module.head_dim, self._dim
            weight = torch.randn(shape, generator=generator, device="cpu") * 3 / self._dim**0.5
            twin._modules[name] = linear = nn.Linear(*shape[::-1], bias=False, device="meta")
            linear.weight = nn.Parameter(weight.to(like), requires_grad=False)
        for name, stand_in in {"norm_q": _Norm(), "norm_k": _Norm(), "o": _Negate()}.items():
            setattr(twin, name, stand_in)

    def run_locally(self, passes_cache_start: bool, write: Callable[..., Any] | None) -> list[Any]:
        """The module's own results, from a cache such as Self-Forcing's pipelines make.

        LongLive's module only says what to change in the cache. Its model then calls `write`.
        """
        twin = self.module
        frames = self._frames if twin.local_attn_size == -1 else twin.local_attn_size
        shape = 1, frames * self._frame_tokens, twin.num_heads, twin.head_dim
        cache: dict[str, Any] = defaultdict(list)  # For a module that keeps lists of its own.
        cache |= {name: self._like.new_zeros(shape) for name in "kv"}
        for name in ("global_end_index", "local_end_index"):
            cache[name] = self._like.new_zeros(1, dtype=torch.long)
        # Pipelines pass any `cache_start`, so it must make no difference.
        results = []
        for chunk, arguments in zip(self.chunks, self._passes(cache), strict=True):
            cache_start = [0] * (passes_cache_start and chunk.is_repeat)
            result = self._own_forward(*arguments, *cache_start, **_keywords(chunk))
            if write is not None:
                result, change = result
                write([cache], [(0, change)])
            results.append(result)
        return results

    def run_in_server(self, owner: Owner, rule: Rule) -> Iterator[Tensor]:
        videos = Videos(Shared(owner, [self.module], Counter(), lambda *_: rule))
        forward = functools.partial(replacement_for(self.module), self.module, self._own_forward)
        for chunk, arguments in zip(self.chunks, self._passes(LayerCache(videos, 0)), strict=True):
            result = forward(*arguments, **_keywords(chunk))
            yield result if isinstance(result, Tensor) else result[0]

    def _passes(self, cache: object) -> Iterator[tuple[Any, ...]]:
        """The arguments of each pass. They are the same in every run."""
        generator = torch.Generator().manual_seed(1)
        noise = functools.partial(torch.randn, generator=generator, device="cpu")
        for chunk in self.chunks:
            x = noise(chunk.frames, self._frame_tokens, self._dim)
            x += 0.5 * noise(chunk.frames, 1, self._dim)  # Else large frames would average alike.
            if chunk.is_loud:
                x *= 2**7 if self._like.dtype == torch.float16 else 2**14
            grid = [[chunk.frames, self._rows, self._frame_tokens // self._rows]]
            sizes = (torch.tensor(y, device="cpu") for y in ([x.shape[:2].numel()], grid))
            start = chunk.first_frame * self._frame_tokens
            yield x.flatten(0, 1)[None].to(self._like), *sizes, self._freqs, None, cache, start


def _keywords(chunk: Chunk) -> dict[str, bool]:
    return {RENEWS_SINKS: True} if chunk.renews_sinks else {}


class _Norm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (_GAIN * nn.functional.rms_norm(x.float(), x.shape[-1:])).to(x.dtype)


class _Negate(nn.Module):
    """An output projection that keeps the heads apart, and rounds nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return -x


def _rotary_table(head_dim: int, positions: int) -> Tensor:
    """Wan's, as complex [positions, head_dim / 2]."""
    side = head_dim // 6
    counts = head_dim // 2 - 2 * side, side, side
    exponents = torch.cat([torch.arange(n, dtype=torch.float64, device="cpu") / n for n in counts])
    turns = torch.arange(positions, device="cpu")[:, None] * 1e4**-exponents
    return torch.polar(torch.ones_like(turns), turns)
