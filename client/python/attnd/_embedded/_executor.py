"""The executor's interface, over an engine in this process."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

from attnd import errors
from attnd._core import _arrays, _calls, _deadline, _threads
from attnd._core._arrays import AnyArray
from attnd._core._executor import Answer, Appender, Call, Executor
from attnd._core._snapshots import CHUNK_BYTES, Reader, Writer
from attnd._core._upkeep import Upkeep
from attnd._core._waiting import AsyncWaiter, Waiter
from attnd._core._work import Work
from attnd._embedded import _appender, _engines, _memory
from attnd._embedded._compute import Computation
from attnd._embedded._engines import Flags, SharedEngine
from attnd._embedded._library import Engine
from attnd.buffer import BaseBuffer
from attnd.paths import Path
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2, session_pb2

ADDRESS = "embedded"

_T = TypeVar("_T")


class EmbeddedExecutor(Executor):
    """A call that has begun runs on in the engine, so a timeout counts only before that."""

    def __init__(self, settings: Flags, waiter: Waiter) -> None:
        self.address, self.closed, self.waiter = ADDRESS, False, waiter
        self._shared: SharedEngine | None = _threads.shielded(_engines.join, self, settings)
        if self._shared.has_state_dir:
            _engines.save_on_signals()
        self.upkeep = Upkeep(_UpkeepCalls(self._shared.engine))
        weakref.finalize(self, self.upkeep.stop)

    @property
    def path(self) -> Path:
        return "embedded"

    async def call(self, call: Call[_T], *, retry: bool = True) -> _T:
        engine, request = self._open().engine, call.request.SerializeToString()

        def run() -> _T:
            return call.read(engine.call(call.method, request))

        # Any call may wait: for the disk, for the GPU, or behind another thread's.
        return await (self._create(engine, run, call.undo) if call.undo else self.waiter.block(run))

    async def compute(self, work: Work) -> Answer:
        await work.save_what_it_overwrites()
        computation = Computation(self._open(), work)
        if not (computation.waits and isinstance(self.waiter, AsyncWaiter)):
            return computation.answer(computation.run())
        gate, replies = _threads.Gate(), []
        try:
            await self.waiter.block(gate.run, lambda: replies.append(computation.run()))
        finally:
            if any(x.value is not None for x in work.results):
                gate.close()
        return computation.answer(replies[0])

    def new_appender(self, work: Work) -> Appender | None:
        shared = self._open()
        forms = _appender.forms_of(shared, work)
        return _appender.EmbeddedAppender(self, shared, work, forms) if forms else None

    async def export_session(self, request: pb.ExportSessionRequest, writer: Writer) -> None:
        export = self._open().engine.export
        await self.waiter.block(
            _threads.shielded, export, request.SerializeToString(), writer.write
        )

    async def import_session(self, reader: Reader) -> session_pb2.Session:
        await self.waiter.block(_memory.reclaim)  # First, since a file may not be readable twice.
        engine = self._open().engine
        return await self._create(
            engine,
            lambda: pb.ImportSessionResponse.FromString(engine.import_(reader.read)).session,
            lambda upkeep, session: upkeep.drop_sessions([session.id]),
        )

    async def create_buffer(self, request: pb.CreateBufferRequest) -> buffer_pb2.Buffer:
        call = _calls.create_buffer(request)
        with contextlib.suppress(errors.ResourceExhaustedError):
            return await self.call(call)
        await self.waiter.block(self.upkeep.flush)  # Collected tensors' buffers may be in the way.
        await self.waiter.block(_memory.reclaim)
        return await self.call(call)

    async def write_buffer(self, buffer: BaseBuffer, offset: int, array: AnyArray) -> None:
        engine = self._open().engine
        await self.waiter.drain(_arrays.streams([array]))
        data = memoryview(await self.waiter.block(_arrays.to_bytes, array))

        def write(start: int) -> None:
            chunk = bytes(data[start : start + CHUNK_BYTES])
            request = pb.WriteBufferRequest(buffer_id=buffer.id, offset=offset + start, data=chunk)
            engine.call("WriteBuffer", request.SerializeToString())

        await self._write(*(functools.partial(write, x) for x in range(0, len(data), CHUNK_BYTES)))

    async def read_buffer(self, buffer: BaseBuffer, offset: int, array: AnyArray) -> None:
        landing = array if _arrays.is_plain(array) else _arrays.plain_like(array)
        memory, engine = _arrays.memory_of(landing), self._open().engine

        def read(start: int) -> None:
            chunk = memory[start : start + CHUNK_BYTES]
            request = pb.ReadBufferRequest(
                buffer_id=buffer.id, offset=offset + start, size=len(chunk)
            )
            reply = engine.call("ReadBuffer", request.SerializeToString())
            chunk[:] = pb.ReadBufferResponse.FromString(reply).data

        await self._write(*(functools.partial(read, x) for x in range(0, len(memory), CHUNK_BYTES)))
        if landing is not array:
            await self.waiter.drain(_arrays.streams([array]))
            await self._write(functools.partial(_arrays.copy, array, landing))

    async def close(self) -> None:
        shared, self._shared, self.closed = self._shared, None, True
        if shared is not None:
            await self.waiter.block(self.upkeep.close)
            await self.waiter.block(_engines.leave, self, shared)

    async def _create(
        self, engine: Engine, make: Callable[[], _T], undo: Callable[[Upkeep, _T], None]
    ) -> _T:
        def drop(made: _T) -> None:
            upkeep = Upkeep(_UpkeepCalls(engine))  # The client's own stops if the client is closed.
            undo(upkeep, made)
            upkeep.stop()

        return await self.waiter.create(make, drop)

    async def _write(self, *writes: Callable[[], None]) -> None:
        """Makes these writes to a buffer or an array in turn. None goes on after a cancellation."""
        gate = _threads.Gate()
        try:
            await self.waiter.block(lambda: list(map(gate.run, writes)))
        finally:
            gate.close()

    def _open(self) -> SharedEngine:
        _deadline.for_wait()
        if (shared := self._shared) is None:
            raise errors.closed(ADDRESS)
        return shared


class _UpkeepCalls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def call(self, method: str, request: bytes, replica: str) -> bytes:
        try:
            return self._engine.call(method, request)
        except ValueError:  # The engine is closed, and so has nothing left to renew or delete.
            return b""

    def close(self) -> None:
        pass
