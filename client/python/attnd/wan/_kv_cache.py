"""What stands in for a pipeline's list of caches: a session for each video of the batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attnd._core._owner import Owner
from attnd.layer import Layer
from attnd.paths import Path
from attnd.session import Batch, Session
from attnd.wan._frames import Grid, check_table, rotate
from attnd.wan._pattern import Pattern, Rule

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
    chunk_start: int = 0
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

    def reset(self, cause: BaseException | None = None) -> None:
        """With a `cause`, a server that is away isn't waited for."""
        self.sessions, self._layers, self._format, self._phases = [], [], None, {}
        self._shared.owner.delete_unused(self, [], cause)

    def _length(self, index: int) -> int:
        return self.sessions[0].length(index) if self._format else 0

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
    ) -> torch.Tensor:
        q, k, v = qkv
        if start == index == 0:
            check_table(freqs)
        layer = self._layer_for(index, v, grid, start)
        first_frame = start // grid.frame_tokens
        op = layer.pattern.op_for(first_frame, grid.frames)
        empty = layer.pattern.empty_sink_tokens(op, first_frame + grid.frames)

        sink_keys = layer.sink_keys
        if (missing := layer.pattern.moving_sink_tokens - start) > 0:
            earlier = [] if sink_keys is None else [sink_keys[:, :start]]
            sink_keys = torch.cat([*earlier, k[:, :missing]], dim=1)
        sink_frame, sink_k = layer.pattern.sink_frame(first_frame + grid.frames), None
        if sink_keys is not None and sink_frame != layer.sink_frame:
            sinks = grid._replace(frames=sink_keys.shape[1] // grid.frame_tokens)
            sink_k = self._rotate(sink_keys, sinks, freqs, sink_frame, v.dtype)
            layer.sink_frame = None  # Unknown, should the step fail.

        q, k = (self._rotate(x, grid, freqs, first_frame, v.dtype) for x in (q, k))
        q, k, packed_v = (x.flatten(0, 1)[None] for x in (q, k, v))
        again = start < self._length(index)
        result = Batch(dict.fromkeys(self.sessions, v.shape[1])).step(
            index, q, k, packed_v, op=op, sink_k=sink_k, replace=again, return_lse=empty > 0
        )
        layer.chunk_start, layer.sink_keys, layer.sink_frame = start, sink_keys, sink_frame
        self._shared.paths[result.path] += 1
        out = result.out
        if result.lse is not None:  # A key of zeros adds 1 to the softmax's denominator.
            out = (out * (result.lse - math.log(empty)).sigmoid()[..., None]).to(out.dtype)
        return out.view(v.shape)

    def _layer_for(self, index: int, v: torch.Tensor, grid: Grid, start: int) -> _Layer:
        """Starts a new video at 0. Another pass over a first chunk looks the same, and is one."""
        self._shared.check_open()
        given = _Format(v.shape[0], grid.rows, grid.columns, v.dtype)
        if start == 0 and (given != self._format or self._length(index)):
            self._open(given, grid.frame_tokens, v)
        if self._format is None:
            raise ValueError(f"current_start is {start}, but the cache is empty. Start at 0.")
        if given != self._format:
            raise ValueError(
                f"This chunk's batch, rows, columns and type are {tuple(given)}, but the video's "
                f"are {tuple(self._format)}. A new video starts at current_start 0."
            )
        layer, length = self._layers[index], self._length(index)
        if start not in (length, layer.chunk_start):
            raise ValueError(
                f"current_start is {start}, but must be {length} for the next chunk, "
                f"{layer.chunk_start} for the last one again, or 0 for a new video. Is the "
                f"pipeline's frame_seq_length this video's, {grid.frame_tokens}?"
            )
        return layer

    def _open(self, given: _Format, frame_tokens: int, v: torch.Tensor) -> None:
        modules = self._shared.modules
        patterns = [
            Pattern(x, frame_tokens, v.device, self._shared.find_rule(x, frame_tokens, v))
            for x in modules
        ]
        specs = [
            Layer(x.op, dtype=given.dtype, query_heads=module.num_heads, key_dim=module.head_dim)
            for x, module in zip(patterns, modules, strict=True)
        ]
        self.reset()
        try:
            self.sessions = self._shared.owner.create(self, specs, given.batch)
        except BaseException as problem:
            self.reset(problem)
            raise
        self._layers, self._format = [_Layer(pattern) for pattern in patterns], given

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
    ) -> torch.Tensor:
        """Stores a chunk at token `start`, and attends it. q and k come unrotated."""
        return self._videos.attend(self._index, (q, k, v), grid, freqs, start)

    def __getitem__(self, name: str) -> torch.Tensor:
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
