"""Copies arrays into a buffer and out of it, through a mapping or else in stripes.

`put` and `get` first wait for the CUDA streams that the arrays are used on, since the copies may be
made by another thread. Those are complete on return, and none goes on after an exception.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from attnd._core import _arrays, _threads
from attnd._core._arrays import AnyArray
from attnd._remote._stripes import Placed
from attnd._remote._transport import Transport

# PyTorch keeps the pinned memory that it has once made, so a larger tensor gets none of its own.
_MOST_PINNED_BYTES = 4 << 20


async def put(
    transport: Transport, buffer_id: str, mapping: Any, arrays: Placed, call_id: int = 0
) -> None:
    """`mapping` is the buffer's bytes, or None. By `call_id`, stripes can be withdrawn."""
    link, stripes = transport.link, transport.stripes
    if mapping is None and stripes.are_striped(arrays):
        arrays = [(offset, _dense_if_on_gpu(x)) for offset, x in arrays]
    await link.drain(_arrays.streams(x for _, x in arrays))
    if mapping is not None:
        await _copy(transport, [(_view(mapping, offset, x), x) for offset, x in arrays])
        return
    on_gpu = stripes.are_striped(arrays)
    if not all(_is_sendable(x, on_gpu) for _, x in arrays):
        arrays = await link.block(_made_sendable, arrays, on_gpu)
    await stripes.write(buffer_id, arrays, call_id)


async def get(transport: Transport, buffer_id: str, mapping: Any, arrays: Placed) -> None:
    landings: Placed = []
    if mapping is not None:
        pairs = [(x, _view(mapping, offset, x)) for offset, x in arrays]
    else:
        on_gpu = transport.stripes.are_striped(arrays)
        landings = [(offset, _landing_for(x, on_gpu)) for offset, x in arrays]
        pairs = [(x, y) for (_, x), (_, y) in zip(arrays, landings, strict=True) if y is not x]
    await transport.link.drain(_arrays.streams(x for _, x in arrays))
    if landings:
        await transport.stripes.read(buffer_id, landings)
    if pairs:
        await _copy(transport, pairs)


def queue(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Queues copies between CUDA tensors on the current stream. Each pair has its target first."""
    with sys.modules["torch"].inference_mode():
        for target, source in pairs:
            target.copy_(source)


def queue_to_host(x: Any) -> Any:
    """A copy of a CUDA tensor, which is complete once its current stream has been drained."""
    layout, pinned = sys.modules["torch"].contiguous_format, x.nbytes <= _MOST_PINNED_BYTES
    return x.detach().resolve_neg().to("cpu", non_blocking=pinned, memory_format=layout)


def _view(mapping: Any, offset: int, like: AnyArray) -> Any:
    return _arrays.view(mapping[offset : offset + like.nbytes], like, like.shape)


def _dense_if_on_gpu(x: Any) -> Any:
    return x if _arrays.gpu_of(x) < 0 else x.detach().resolve_neg().contiguous()


def _is_sendable(x: AnyArray, on_gpu: bool) -> bool:
    """Whether stripes can use its memory, if they take that of GPUs as `on_gpu` says."""
    address, gpu = _arrays.locate(x)
    return address != 0 and (on_gpu or gpu < 0)


def _made_sendable(arrays: Placed, on_gpu: bool) -> Placed:
    return [(at, x if _is_sendable(x, on_gpu) else _bytes_of(x)) for at, x in arrays]


def _bytes_of(x: AnyArray) -> AnyArray:
    return np.frombuffer(_arrays.to_bytes(x), np.uint8)


def _landing_for(x: Any, on_gpu: bool) -> Any:
    """`x`, or else a new array that stripes can fill in its place."""
    if _is_sendable(x, on_gpu):
        return x
    if on_gpu and _arrays.gpu_of(x) >= 0:
        return sys.modules["torch"].empty(x.shape, dtype=x.dtype, device=x.device)
    return _arrays.plain_like(x)


async def _copy(transport: Transport, pairs: Sequence[tuple[AnyArray, AnyArray]]) -> None:
    def copy() -> None:
        try:
            for target, source in pairs:
                _arrays.copy(target, source)
        finally:
            for stream in _arrays.streams(x for pair in pairs for x in pair):
                stream.synchronize()

    gate = _threads.Gate()
    try:
        await transport.link.block(gate.run, copy)
    finally:
        gate.close()
