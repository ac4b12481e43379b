"""What stands in for a pipeline's list of caches: a session for each video of the batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch

from attnd._core._owner import Owner
from attnd.layer import CacheType, Layer
from attnd.paths import Path
from attnd.session import Batch, Session
from attnd.wan._frames import Grid, check_table, rotate
from attnd.wan._pattern import Pattern, Rule, is_longlive

_END_INDICES = ("global_end_index", "local_end_index")


class _Format(NamedTuple):
    """What every chunk of a video shares."""

    batch: int
    rows: int
    columns: int
    dtype: torch.dtype


@dataclass
class _Layer:
    pattern: Pattern
    # The video's tokens less the session's. A recache appends its frames, so the old ones roll out.
    skew: int = 0
    # The video's tokens that the last pass covered, if another may replace it.
    chunk: range | None = None
    # What LongLive keeps in later passes: the k and v of the last chunk's tokens that are sinks.
    kept: tuple[torch.Tensor, torch.Tensor] | None = None
    # Whether the pipeline has cleared the cache, so that the next pass must write all of it.
    is_zeroed: bool = False
    # In long mode, the sinks' keys before rotation, and the frame at which the server has them.
    sink_keys: torch.Tensor | None = None
    sink_frame: int | None = 0


@dataclass
class Shared:
    """What the caches of a `WanCache` share. Once that is closed, there are no modules."""

    owner: Owner
    modules: Sequence[Any]
    paths: Counter[Path]
    find_rule: Callable[[Any, int, torch.Tensor], Rule]
    """Takes a module, a frame's tokens, and a tensor of the video's type and device."""
    cache_dtype: CacheType = None

    def check_open(self) -> None:
        if not self.modules:
            raise ValueError("This WanCache is closed. Make another, and get a kv_cache from that.")


class KVCache(list["LayerCache"]):
    """A `kv_cache`, with an entry for each block of the model. One thread at a time may use it.

    Once it and its entries are collected, its sessions are deleted.
    """

    def __init__(self, videos: Videos, blocks: int) -> None:
        super().__init__(LayerCache(videos, index) for index in range(blocks))
        self._videos = videos

    @property
    def sessions(self) -> list[Session]:
        """One for each video of the batch, from its first chunk on."""
        return list(self._videos.sessions)

    def reset(self) -> None:
        """Forgets the videos."""
        self._videos.reset()


class Videos:
    """A `KVCache`'s contents. They don't refer back to it, so they are collected as it is."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.sessions: list[Session] = []
        self._layers: list[_Layer] = []
        self._format: _Format | None = None
        self._phases: dict[tuple[Grid, int, torch.device], torch.Tensor] = {}

    def reset(self, *, after_failure: bool = False) -> None:
        """After a failure, a server that is away isn't waited for."""
        self.sessions, self._layers, self._format, self._phases = [], [], None, {}
        self._shared.owner.delete_unused(self, [], after_failure=after_failure)

    def _length(self, index: int) -> int:
        """The video's tokens so far."""
        return self.sessions[0].length(index) + self._layers[index].skew if self._format else 0

    def zeroable(self, index: int) -> Callable[[], None] | None:
        """What `zero_` does to a layer's keys or values, if its pipeline is one that calls that."""

        def note() -> None:
            if self._format and self.sessions[0].length(index):
                self._layers[index].is_zeroed = True

        self._shared.check_open()
        return note if is_longlive(self._shared.modules[index]) else None

    def end_index(self, index: int, local: bool) -> int:
        length = self._length(index)
        return min(length, self._layers[index].pattern.capacity) if local and length else length

    def attend(
        self,
        index: int,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        grid: Grid,
        freqs: torch.Tensor,
        start: int,
        renews_sinks: bool,
    ) -> torch.Tensor:
        q, k, v = qkv
        if start == index == 0:
            check_table(freqs)
        chunk, first_frame = range(start, start + v.shape[1]), start // grid.frame_tokens
        layer = self._layer_for(index, v, grid, chunk, renews_sinks)
        kind = self._kind_of_pass(index, chunk, renews_sinks)
        # Where the chunk goes in the session.
        position = (chunk.stop if kind == "recache" else start) - layer.skew
        op = layer.pattern.op
        if kind != "recache":
            op = layer.pattern.op_for(position // grid.frame_tokens, grid.frames)
        empty = layer.pattern.empty_sink_tokens(op, first_frame + grid.frames)

        kept = None
        if layer.pattern.keeps_sinks and 0 < position < layer.pattern.sink_tokens:
            sunk = layer.pattern.sink_tokens - position
            if kind == "again" and layer.kept and not renews_sinks:
                k, v = (
                    torch.cat([x, y[:, sunk:]], 1) for x, y in zip(layer.kept, (k, v), strict=True)
                )
            kept = k[:, :sunk].clone(), v[:, :sunk].clone()
        sink_keys = layer.sink_keys
        if (missing := layer.pattern.moving_sink_tokens - position) > 0:
            earlier = [] if sink_keys is None else [sink_keys[:, :position]]
            sink_keys = torch.cat([*earlier, k[:, :missing]], dim=1)
        sink_frame, sink_k = layer.pattern.sink_frame(first_frame + grid.frames), None
        if sink_keys is not None and sink_frame != layer.sink_frame:
            sinks = grid._replace(frames=sink_keys.shape[1] // grid.frame_tokens)
            sink_k = self._rotate(sink_keys, sinks, freqs, sink_frame, v.dtype)
            layer.sink_frame = None  # Unknown, should the step fail.

        q, k = (self._rotate(x, grid, freqs, first_frame, v.dtype) for x in (q, k))
        q, k, packed_v = (x.flatten(0, 1)[None] for x in (q, k, v))
        again = kind == "again"
        result = Batch(dict.fromkeys(self.sessions, v.shape[1])).step(
            index, q, k, packed_v, op=op, sink_k=sink_k, replace=again, return_lse=empty > 0
        )
        has_recached = kind == "recache" or position == 0 < start
        layer.skew, layer.chunk = start - position, None if has_recached else chunk
        layer.sink_keys, layer.sink_frame, layer.kept = sink_keys, sink_frame, kept
        self._shared.paths[result.path] += 1
        out = result.out
        if result.lse is not None:  # A key of zeros adds 1 to the softmax's denominator.
            out = (out * (result.lse - math.log(empty)).sigmoid()[..., None]).to(out.dtype)
        return out.view(v.shape)

    def _layer_for(
        self, index: int, v: torch.Tensor, grid: Grid, chunk: range, renews_sinks: bool
    ) -> _Layer:
        """Starts a new video at 0. Another pass over a first chunk looks the same, and is one.

        So is a recache that writes the sinks too, except that its frames keep their positions.
        """
        self._shared.check_open()
        given, start = _Format(v.shape[0], grid.rows, grid.columns, v.dtype), chunk.start
        length = self._length(index)
        is_whole = renews_sinks and grid.frames == self._shared.modules[index].local_attn_size
        starts_again = start == 0 and (given != self._format or length)
        if starts_again or (is_whole and (self._format is None or length == chunk.stop)):
            self._open(given, grid.frame_tokens, v, start)
        if self._format is None:
            raise ValueError(f"current_start is {start}, but the cache is empty. Start at 0.")
        if given != self._format:
            raise ValueError(
                f"This chunk's batch, rows, columns and type are {tuple(given)}, but the video's "
                f"are {tuple(self._format)}. A new video starts at current_start 0."
            )
        return self._layers[index]

    def _kind_of_pass(
        self, index: int, chunk: range, renews_sinks: bool
    ) -> Literal["next", "again", "recache"]:
        layer, length = self._layers[index], self._length(index)
        pattern, last = layer.pattern, layer.chunk
        if layer.is_zeroed:
            raise NotImplementedError(
                "The cache has been zeroed, which WanCache follows only if the next pass starts at "
                "0, or recaches all local_attn_size frames with sink_recache_after_switch."
            )
        if chunk.start == length:
            return "next"
        # Given another number of frames, LongLive doesn't simply replace the last ones.
        if last and chunk.start == last.start and (chunk == last or not pattern.keeps_sinks):
            return "again"
        is_at_full_end = chunk.stop == length >= pattern.capacity
        if is_at_full_end and pattern.is_recache(len(chunk), renews_sinks):
            return "recache"
        again = f"{last.start} for the last one again, " if last else ""
        raise ValueError(
            f"current_start is {chunk.start}, but must be {length} for the next chunk, {again}or 0 "
            "for a new video. A recache must cover the whole window of a model that can do one. Is "
            f"the pipeline's frame_seq_length this video's, {pattern.frame_tokens}?"
        )

    def _open(self, given: _Format, frame_tokens: int, v: torch.Tensor, start: int = 0) -> None:
        modules = self._shared.modules
        patterns = [
            Pattern(x, frame_tokens, v.device, self._shared.find_rule(x, frame_tokens, v))
            for x in modules
        ]
        specs = [
            Layer(
                x.op,
                dtype=given.dtype,
                query_heads=module.num_heads,
                key_dim=module.head_dim,
                cache_dtype=self._shared.cache_dtype,
            )
            for x, module in zip(patterns, modules, strict=True)
        ]
        self.reset()
        try:
            self.sessions = self._shared.owner.create(self, specs, given.batch)
        except BaseException:
            self.reset(after_failure=True)
            raise
        self._layers, self._format = [_Layer(pattern, skew=start) for pattern in patterns], given

    def _rotate(
        self, x: torch.Tensor, grid: Grid, freqs: torch.Tensor, first_frame: int, dtype: torch.dtype
    ) -> torch.Tensor:
        key = (grid, first_frame, x.device)
        if key not in self._phases:
            if len(self._phases) == 2:  # A chunk's and its sinks' serve every layer and pass.
                del self._phases[next(iter(self._phases))]
            self._phases[key] = grid.phases(freqs, first_frame).to(x.device)
        return rotate(x, self._phases[key], dtype)


class LayerCache:
    """One block's entry. Pipelines read its end indices, and set them to 0 between videos."""

    def __init__(self, videos: Videos, index: int) -> None:
        self._videos, self._index = videos, index

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        grid: Grid,
        freqs: torch.Tensor,
        start: int,
        renews_sinks: bool,
    ) -> torch.Tensor:
        """Stores a chunk at token `start`, and attends it. q and k come unrotated."""
        return self._videos.attend(self._index, (q, k, v), grid, freqs, start, renews_sinks)

    def __getitem__(self, name: str) -> Any:
        if name in ("k", "v") and (zero := self._videos.zeroable(self._index)):
            return SimpleNamespace(zero_=zero)
        if name not in _END_INDICES:
            raise KeyError(
                f"The cache is in the server, and has only {_END_INDICES}, not {name!r}."
            )
        return torch.tensor([self._videos.end_index(self._index, name == "local_end_index")])

    def __setitem__(self, name: str, value: torch.Tensor | int) -> None:
        if name not in _END_INDICES or int(value) != 0:
            raise NotImplementedError(
                f"The cache is in the server, so {name!r} can't be set so. Setting an end index "
                "to 0 starts a new video."
            )
        self._videos.reset()
