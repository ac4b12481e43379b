"""Finds an arena for the tensors of a call that lie in no buffer, and copies them in and out."""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Iterator
from typing import Any

from attnd import errors
from attnd._core import _arrays
from attnd._core._executor import encode_ttl
from attnd._core._pytorch import STREAM_ORDERED
from attnd._core._work import Operand, Work
from attnd._remote import _arenas, _copies
from attnd._remote._arenas import Arena, Route
from attnd._remote._mapping import HostMemory
from attnd._remote._peer import Peer
from attnd._remote._transport import Transport, is_full
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1.buffer_pb2 import LOCATION_DEVICE, LOCATION_HOST

# What the tensors must come to, for an arena in shared host memory and for a striped one.
MIN_MAPPED_BYTES = 256 << 10
MIN_STRIPED_BYTES = 4 << 20
_FULL_SECONDS = 1.0


def gpu_of(work: Work, x: Operand) -> int:
    """The index of the GPU that holds the tensor, or will, or else -1."""
    return _arrays.gpu_in(work.kind) if x.value is None else _arrays.gpu_of(x.value)


class Staging:
    """For one attempt at a call."""

    __slots__ = (
        "_peer",
        "_size",
        "_transport",
        "_work",
        "arena_id",
        "offsets",
        "refusal",
        "results",
    )

    def __init__(
        self, transport: Transport, peer: Peer, work: Work, tensors: list[Operand]
    ) -> None:
        self._transport, self._peer, self._work = transport, peer, work
        self.arena_id = ""
        self.refusal: errors.AttndError | None = None
        """The server's, if it had no room for an arena. Raise a copy, or it would hold `self`."""
        self.results: dict[Operand, Any] = {}
        """The arrays that results come out to, from `put` on."""
        self.offsets: dict[Operand, int] = {}
        self._size = 0
        for x in tensors:
            self.offsets[x] = self._size
            self._size += x.size + -x.size % _arenas.ALIGNMENT

    async def find_arena(self, oversize: bool) -> Arena | None:
        """None if the tensors should go inline. An `oversize` call is near the server's limit."""
        arenas = self._peer.arenas
        for route in self._routes(oversize):
            try:
                if arena := arenas.take(route, self._size) or await self._make(route):
                    self.arena_id = arena.id
                    return arena
            except errors.ResourceExhaustedError as problem:
                if not is_full(problem):
                    raise
                self.refusal = self.refusal or copy.copy(problem)
                arenas.full_until = time.monotonic() + _FULL_SECONDS
        return None

    async def put(self, arena: Arena) -> None:
        """Copies the inputs in. On a GPU it only queues the copies, on `arena.stream`."""
        work, offsets = self._work, self.offsets
        sent = [(offsets[x], x.value) for x in work.inputs.values() if x in offsets]
        self.results = {
            x: _arrays.empty(x.dtype, x.shape, work.kind) if x.value is None else x.value
            for x in work.results
            if x in offsets
        }
        if arena.route.gpu >= 0:
            stream = sys.modules["torch"].cuda.current_stream(arena.route.gpu)
            if arena.stream is not None and arena.stream != stream:
                stream.wait_stream(arena.stream)
            arena.stream = stream
            _copies.queue([(arena.view(offset, x), x) for offset, x in sent])
            return
        memory, mapping = arena.mapped or (None, None)
        is_kept = arena.size <= _arenas.MAX_KEPT_BYTES  # Or pinning wouldn't repay its time.
        gpu = _arrays.gpu_of(sent[0][1]) if sent else -1
        if gpu >= 0 and type(memory) is HostMemory and not memory.pinned and is_kept:
            await self._transport.link.block(memory.pin, gpu)
        await _copies.put(self._transport, arena.id, mapping, sent)

    async def get(self, arena: Arena) -> None:
        """Copies the results out."""
        received = [(self.offsets[x], array) for x, array in self.results.items()]
        if arena.route.gpu < 0:
            mapping = arena.mapped.array if arena.mapped else None
            await _copies.get(self._transport, arena.id, mapping, received)
        elif received:
            _copies.queue([(x, arena.view(offset, x)) for offset, x in received])
            # The copies wait until the server has handed the GPU back. A model can spend that time
            # on queueing its next kernels.
            if not STREAM_ORDERED.get():
                await self._transport.link.drain(_arrays.streams([received[0][1]]))
                arena.stream = None

    def _routes(self, oversize: bool) -> Iterator[Route]:
        """The routes that the tensors could take, best first."""
        peer, size = self._peer, self._size
        is_large, gpus = (
            oversize or size >= MIN_MAPPED_BYTES,
            {gpu_of(self._work, x) for x in self.offsets},
        )
        is_shared = peer.shares_gpu(gpu := gpus.pop()) and not gpus
        if is_shared and (is_large or time.monotonic() >= peer.arenas.full_until):
            yield Route("cuda_ipc", LOCATION_DEVICE, gpu)
        if not is_large:
            return
        # In a device buffer each chunk reaches the GPU as it comes, and the server stages nothing.
        striped = [Route("striped", LOCATION_DEVICE)] if peer.gpu_uuid else []
        if "striped" in peer.paths and oversize and striped:
            yield striped.pop()
        if "shared_memory" in peer.paths:
            yield Route("shared_memory", LOCATION_HOST)
        if "striped" in peer.paths and (oversize or size >= MIN_STRIPED_BYTES):
            yield from (*striped, Route("striped", LOCATION_HOST))

    async def _make(self, route: Route) -> Arena | None:
        transport, peer, capacity = self._transport, self._peer, _arenas.capacity_for(self._size)
        request = pb.CreateBufferRequest(
            size=capacity, location=route.location, ttl=encode_ttl(_arenas.TTL_SECONDS)
        )
        buffer = await transport.create_buffer_at(peer, request)
        transport.upkeep.own(buffer.id)
        if route.path == "striped":
            return Arena(buffer.id, capacity, route, None)
        mapped, self.arena_id = None, buffer.id
        try:
            mapped = await transport.map(peer, buffer, route.gpu)
        finally:
            if mapped is None:
                transport.upkeep.drop(buffer.id)
        return Arena(buffer.id, capacity, route, mapped) if mapped else None
