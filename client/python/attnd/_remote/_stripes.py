"""Moves arrays to and from a buffer in chunks, over several connections at once.

One gRPC connection is served by one thread at each end, which is what bounds it. The native library
does the work if it is there, and else threads of Python's do. In both, a chunk of a CUDA tensor
crosses through pinned memory while the other threads send theirs.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from attnd import errors
from attnd._core import _arrays, _threads, _wire
from attnd._core._arrays import AnyArray
from attnd._core._executor import replica_of
from attnd._remote import _native
from attnd._remote._channel import Channel
from attnd._remote._dialer import Dialer
from attnd._remote._link import Link
from attnd.v1 import attention_service_pb2 as pb

CONNECTIONS = 6
CHUNK_BYTES = 2 << 20

Placed: TypeAlias = Sequence[tuple[int, AnyArray]]
"""Arrays, each with its offset in the buffer."""
_Chunk: TypeAlias = Any
"""A memoryview, or a CUDA tensor of bytes."""


class Stripes:
    """Thread-safe. Threads and their connections start as they are needed.

    An array's bytes must lie as they do on the wire. They may be on a GPU only if `are_striped`,
    and then the GPU's work on them must have ended.
    """

    def __init__(self, dialer: Dialer, link: Link, *, parallel: bool) -> None:
        """Unless `parallel`, the chunks take turns on the connection of `link`."""
        self._dialer, self._link, self._parallel = dialer, link, parallel
        self._threads = ThreadPoolExecutor(CONNECTIONS, "attnd-stripe")
        self._channels: dict[int, Channel] = {}  # By thread.
        self._transfers: set[_native.Transfer] = set()
        self._closed = False

    def are_striped(self, arrays: Placed) -> bool:
        return self._parallel and sum([x.nbytes for _, x in arrays]) > CHUNK_BYTES

    async def write(self, buffer_id: str, arrays: Placed, call_id: int) -> None:
        def request(offset: int, chunk: _Chunk) -> bytes:
            if type(chunk) is not memoryview:
                chunk = _arrays.memory_of(_pinned_like(chunk).copy_(chunk))
            head = pb.WriteBufferRequest(buffer_id=buffer_id, offset=offset, call_id=call_id)
            data = _wire.nest(head.DATA_FIELD_NUMBER, [chunk])
            return b"".join([head.SerializeToString(), *data])

        if not await self._move_natively(buffer_id, arrays, lambda x: x.write(call_id)):
            await self._move("WriteBuffer", buffer_id, arrays, request, lambda chunk, reply: None)

    async def read(self, buffer_id: str, arrays: Placed) -> None:
        def request(offset: int, chunk: _Chunk) -> bytes:
            message = pb.ReadBufferRequest(buffer_id=buffer_id, offset=offset, size=len(chunk))
            return message.SerializeToString()

        def accept(chunk: _Chunk, reply: bytes) -> None:
            (data,) = _wire.values(memoryview(reply), pb.ReadBufferResponse.DATA_FIELD_NUMBER)
            on_host = chunk if type(chunk) is memoryview else _pinned_like(chunk)
            np.copyto(np.asarray(on_host), np.asarray(data))  # Which lets go of the GIL.
            if on_host is not chunk:
                _arrays.copy(chunk, on_host)

        if not await self._move_natively(buffer_id, arrays, _native.Transfer.read):
            await self._move("ReadBuffer", buffer_id, arrays, request, accept)

    def close(self) -> None:
        self._closed = True
        _threads.shielded(lambda: self._threads.shutdown(wait=False))
        for channel in list(self._channels.values()):
            channel.close()
        for transfer in list(self._transfers):
            transfer.cancel()

    async def _move_natively(
        self, buffer_id: str, arrays: Placed, move: Callable[[_native.Transfer], None]
    ) -> bool:
        """False, with nothing done, if the arrays are small or there is no native library."""
        if not self.are_striped(arrays) or (connection := await self._link.native()) is None:
            return False
        transfer = _native.Transfer(connection, buffer_id, arrays)
        try:
            self._transfers.add(transfer)
            if self._closed:
                raise errors.closed(self._dialer.address)
            await self._link.in_thread(functools.partial(move, transfer))
        except errors.UnavailableError:
            self._link.forget_native(connection)
            raise
        finally:
            transfer.cancel()
            self._transfers.discard(transfer)
        return True

    async def _move(
        self,
        method: str,
        buffer_id: str,
        arrays: Placed,
        request: Callable[[int, _Chunk], bytes],
        accept: Callable[[_Chunk, bytes], None],
    ) -> None:
        replica = replica_of(buffer_id)
        chunks = [(offset + start, chunk) for offset, x in arrays for start, chunk in _chunks(x)]
        if not self.are_striped(arrays):
            for offset, chunk in chunks:
                accept(chunk, await self._link.call(method, request(offset, chunk), replica))
            return

        gate = _threads.Gate()

        def move(offset: int, chunk: _Chunk) -> None:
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


def _chunks(x: Any) -> list[tuple[int, _Chunk]]:
    """Each chunk, with its offset in the array."""
    if _arrays.gpu_of(x) < 0:
        memory = _arrays.memory_of(x)
    else:
        memory = x.detach().as_strided((x.numel(),), (1,)).view(sys.modules["torch"].uint8)
    return [(at, memory[at : at + CHUNK_BYTES]) for at in range(0, len(memory), CHUNK_BYTES)]


def _pinned_like(chunk: _Chunk) -> Any:
    """PyTorch keeps such memory for the next chunk."""
    return sys.modules["torch"].empty(len(chunk), dtype=chunk.dtype, device="cpu", pin_memory=True)
