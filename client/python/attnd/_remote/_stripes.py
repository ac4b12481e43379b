"""Moves bytes to and from a buffer in chunks, over several connections at once.

One gRPC connection is served by one thread at each end, which is what bounds it.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from attnd import errors
from attnd._core import _threads, _wire
from attnd._core._executor import replica_of
from attnd._remote._channel import Channel
from attnd._remote._dialer import Dialer
from attnd._remote._link import Link
from attnd.v1 import attention_service_pb2 as pb

CONNECTIONS = 6
CHUNK_BYTES = 2 << 20

Pieces: TypeAlias = Sequence[tuple[int, memoryview]]
"""Memory of the client's, each with its offset in the buffer."""


class Stripes:
    """Thread-safe. Threads and their connections start as they are needed."""

    def __init__(self, dialer: Dialer, link: Link, *, parallel: bool) -> None:
        """Unless `parallel`, the chunks take turns on the connection of `link`."""
        self._dialer, self._link, self._parallel = dialer, link, parallel
        self._threads = ThreadPoolExecutor(CONNECTIONS, "attnd-stripe")
        self._channels: dict[int, Channel] = {}  # By thread.
        self._closed = False

    async def write(self, buffer_id: str, pieces: Pieces, call_id: int) -> None:
        def request(offset: int, chunk: memoryview) -> bytes:
            head = pb.WriteBufferRequest(buffer_id=buffer_id, offset=offset, call_id=call_id)
            data = _wire.nest(head.DATA_FIELD_NUMBER, [chunk])
            return b"".join([head.SerializeToString(), *data])

        await self._move("WriteBuffer", buffer_id, pieces, request, lambda chunk, reply: None)

    async def read(self, buffer_id: str, pieces: Pieces) -> None:
        def request(offset: int, chunk: memoryview) -> bytes:
            message = pb.ReadBufferRequest(buffer_id=buffer_id, offset=offset, size=len(chunk))
            return message.SerializeToString()

        def accept(chunk: memoryview, reply: bytes) -> None:
            (data,) = _wire.values(memoryview(reply), pb.ReadBufferResponse.DATA_FIELD_NUMBER)
            np.copyto(np.asarray(chunk), np.asarray(data))  # Which lets go of the GIL.

        await self._move("ReadBuffer", buffer_id, pieces, request, accept)

    def close(self) -> None:
        self._closed = True
        _threads.shielded(lambda: self._threads.shutdown(wait=False))
        for channel in list(self._channels.values()):
            channel.close()

    async def _move(
        self,
        method: str,
        buffer_id: str,
        pieces: Pieces,
        request: Callable[[int, memoryview], bytes],
        accept: Callable[[memoryview, bytes], None],
    ) -> None:
        replica = replica_of(buffer_id)
        chunks = [
            (offset + start, memory[start : start + CHUNK_BYTES])
            for offset, memory in pieces
            for start in range(0, len(memory), CHUNK_BYTES)
        ]
        if len(chunks) < 2 or not self._parallel:
            for offset, chunk in chunks:
                accept(chunk, await self._link.call(method, request(offset, chunk), replica))
            return

        gate = _threads.Gate()

        def move(offset: int, chunk: memoryview) -> None:
            if not gate.closed:
                gate.run(accept, chunk, self._call(method, request(offset, chunk), replica))

        def submit() -> list[Future[None]]:
            context = contextvars.copy_context()  # It has the call's timeout.
            return [self._threads.submit(context.copy().run, move, at, x) for at, x in chunks]

        try:
            await self._link.gather(submit)
        finally:
            gate.close()

    def _call(self, method: str, request: bytes, replica: str) -> bytes:
        thread = threading.get_ident()
        channel = self._channels.setdefault(thread, Channel(self._dialer))
        if self._closed:
            raise errors.closed(self._dialer.address)
        try:
            return channel.call(method, request, replica)
        except errors.UnavailableError:
            # This one would go on failing, until its back-off ends, after the server is back.
            self._channels.pop(thread).close()
            raise
