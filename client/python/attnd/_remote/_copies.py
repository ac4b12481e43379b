"""Copies arrays into a buffer and out of it, through a mapping or else in stripes.

Callers first drain the CUDA streams that the arrays are used on, since the copies may be made by
another thread. They are complete on return, and none goes on after an exception.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from attnd._core import _arrays, _threads
from attnd._core._arrays import AnyArray
from attnd._remote._transport import Transport

Placed: TypeAlias = Sequence[tuple[int, AnyArray]]
"""Arrays, each with its offset in the buffer."""


async def put(
    transport: Transport, buffer_id: str, mapping: Any, arrays: Placed, call_id: int = 0
) -> None:
    """`mapping` is the buffer's bytes, or None. By `call_id`, stripes can be withdrawn."""
    if mapping is not None:
        pairs = [(_view(mapping, offset, x), x) for offset, x in arrays]
        await _copy(transport, pairs)
    else:
        pieces = await transport.link.block(_pieces, arrays)
        await transport.stripes.write(buffer_id, pieces, call_id)


async def get(transport: Transport, buffer_id: str, mapping: Any, arrays: Placed) -> None:
    if mapping is not None:
        pairs = [(x, _view(mapping, offset, x)) for offset, x in arrays]
    else:
        pairs, pieces = [], []
        for offset, x in arrays:
            landing = x if _arrays.is_plain(x) else _arrays.plain_like(x)
            pieces.append((offset, _arrays.memory_of(landing)))
            if landing is not x:
                pairs.append((x, landing))
        await transport.stripes.read(buffer_id, pieces)
    if pairs:
        await _copy(transport, pairs)


def _view(mapping: Any, offset: int, like: AnyArray) -> Any:
    return _arrays.view(mapping[offset : offset + like.nbytes], like, like.shape)


def _pieces(arrays: Placed) -> list[tuple[int, memoryview]]:
    return [(offset, memoryview(_arrays.to_bytes(x))) for offset, x in arrays]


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
