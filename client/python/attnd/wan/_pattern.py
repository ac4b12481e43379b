"""Reads from an attention module's settings which keys its queries see."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from attnd.operators import Dense, Hierarchical

# Light Forcing's default block is 128 tokens on these GPUs, and 64 on others.
_LARGE_BLOCK_GPUS = ((9, 0), (10, 0))
RENEWS_SINKS = "sink_recache_after_switch"


class Rule(NamedTuple):
    """What a module's settings don't say, and only running it shows."""

    moves_sinks: bool
    """Whether the sinks' positions follow the window, as in Light Forcing's long mode."""
    empty_sinks: Literal["hidden", "zeros", "unknown"] = "hidden"
    """What queries see of the sinks that the video has yet to fill."""
    selects: bool = True
    """Whether it heeds a `sparsity_list`."""
    recaches: bool = False
    """Whether a pass over all the window's frames takes their place."""


def is_longlive(module: Any) -> bool:
    """LongLive's module keeps its sinks when their frames come again, unless it is told not to."""
    return RENEWS_SINKS in inspect.signature(type(module).forward).parameters


class Pattern:
    def __init__(self, module: Any, frame_tokens: int, device: torch.device, rule: Rule) -> None:
        self.frame_tokens, self._rule = frame_tokens, rule
        self._frames = _cached_frames(module, frame_tokens)
        rolls = module.local_attn_size != -1
        self._sink_frames: int = module.sink_size if rolls or rule.moves_sinks else 0
        if not 0 <= self._sink_frames < self._frames:
            raise ValueError(
                f"sink_size is {self._sink_frames}, but must be less than the window's "
                f"{self._frames} frames, which include the sinks."
            )
        self.sink_tokens = self._sink_frames * frame_tokens
        self.moving_sink_tokens = self.sink_tokens if rule.moves_sinks else 0
        self.keeps_sinks = is_longlive(module)

        config = getattr(module, "sparse_config", None) or {}
        self._sparsities: Sequence[float] = (rule.selects and config.get("sparsity_list")) or ()
        dense = Dense(
            scale=config.get("softmax_scale"),
            window=(self._frames - self._sink_frames) * frame_tokens,
            sink_tokens=self.sink_tokens,
        )
        self.op = _sparse(dense, config, frame_tokens, device) if self._sparsities else dense

    @property
    def capacity(self) -> int:
        """The most tokens that a query sees."""
        return self._frames * self.frame_tokens

    def sink_frame(self, end_frame: int) -> int:
        """The rotary position of the first sink, when the video has this many frames.

        Long mode counts the cached frames from 0. Only differences of positions matter, so it is
        the same to leave every other frame where it is, and put the sinks just before the window.
        """
        return max(0, end_frame - self._frames) if self.moving_sink_tokens else 0

    def empty_sink_tokens(self, op: Dense | Hierarchical, end_frame: int) -> int:
        """How many keys and values of zeros the module also attends, in a video of this length."""
        if end_frame >= self._sink_frames or self._rule.empty_sinks == "hidden":
            return 0
        sees_all = isinstance(op, Dense) or (
            op.keep_ratio == 1 and op.keep_frames >= self._sink_frames
        )
        if self._rule.empty_sinks == "unknown" or not sees_all:
            raise NotImplementedError(
                f"WanCache can't reproduce this model while its {self._sink_frames} sink frames "
                "are partly empty. Make the first chunk at least that long."
            )
        return (self._sink_frames - end_frame) * self.frame_tokens

    def is_recache(self, tokens: int, renews_sinks: bool) -> bool:
        """Whether a pass over so many of a full cache's latest tokens can take their place.

        It must cover the window. LongLive's also covers as many frames again as there are sinks.
        """
        window = self.capacity - self.sink_tokens
        most = self.capacity if self.keeps_sinks and not renews_sinks else window
        return self._rule.recaches and window <= tokens <= most

    def op_for(self, first_frame: int, frames: int) -> Dense | Hierarchical:
        room = self._frames - self._sink_frames
        if frames > room and first_frame + frames > self._frames:
            raise ValueError(
                f"A chunk has {frames} frames, but the window has room for {room} beside its "
                "sinks. Raise local_attn_size."
            )
        if isinstance(self.op, Dense):
            return self.op
        if (chunk := first_frame // frames) >= len(self._sparsities):
            raise ValueError(
                f"sparsity_list has {len(self._sparsities)} chunks, and this is chunk {chunk + 1}. "
                "Calculate it for as many frames as the video has."
            )
        # A schedule may run past 1, which means every block.
        return dataclasses.replace(self.op, keep_ratio=min(1 - float(self._sparsities[chunk]), 1))


def _cached_frames(module: Any, frame_tokens: int) -> int:
    most: int = module.max_attention_size // frame_tokens
    if module.local_attn_size > most:
        raise ValueError(
            f"max_attention_size is {module.max_attention_size}, which is less than "
            f"local_attn_size, {module.local_attn_size} frames, of {frame_tokens} tokens each. "
            "Set it for this size of video."
        )
    return most if module.local_attn_size == -1 else int(module.local_attn_size)


def block_size(config: Any, device: torch.device) -> int:
    large = device.type == "cuda" and torch.cuda.get_device_capability(device) in _LARGE_BLOCK_GPUS
    query_block, key_block = (config.get(x, 128 if large else 64) for x in ("BLKQ", "BLKK"))
    if query_block != key_block:
        raise NotImplementedError(
            f"BLKQ is {query_block} and BLKK is {key_block}, but attnd's blocks are square. Set "
            "both to one size in sparse_config."
        )
    return int(key_block)


def _sparse(dense: Dense, config: Any, frame_tokens: int, device: torch.device) -> Hierarchical:
    if (expected := config.get("frame_seq", 1536)) != frame_tokens:
        raise ValueError(
            f"A frame has {frame_tokens} tokens, but sparse_config's frame_seq is {expected}. "
            "Set it for this size of video."
        )
    return Hierarchical(
        scale=dense.scale,
        window=dense.window,
        sink_tokens=dense.sink_tokens,
        keep_ratio=1.0,
        block_size=block_size(config, device),
        frame_tokens=frame_tokens,
        keep_frames=config.get("keep_frames", 6),
        sink_frames=config.get("keep_sink", 0),
        near_frames=config.get("keep_near", 0),
    )
