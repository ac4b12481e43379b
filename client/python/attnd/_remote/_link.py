"""A client's waits for a server, by blocking or through asyncio."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import queue
import select
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import grpc

from attnd import errors
from attnd._core import _deadline, _threads, _wire
from attnd._core._threads import Outcome
from attnd._core._waiting import AsyncWaiter, Waiter
from attnd._remote import _channel, _messages, _native
from attnd._remote._channel import Channel, Undo
from attnd._remote._dialer import Dialer
from attnd._remote._streams import Streams

_LINGERING_SECONDS = 0.002
_UNDOING_SECONDS = 1.0
# Each of an asyncio client's streams keeps a thread here, and one in the server.
_MOST_ASYNC_STREAMS = 8

_T = TypeVar("_T")
Submit: TypeAlias = Callable[[], Sequence[concurrent.futures.Future[None]]]


class Link(Waiter, ABC):
    """Every failure of gRPC's is raised as an AttndError. Waits for the server heed `_deadline`."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer, self._address = dialer, dialer.address
        self._native: _native.Connection | None = None
        self._may_be_native = dialer.allows_native

    async def native(self) -> _native.Connection | None:
        """The native library's connection, or None if this process has no use of the library."""
        if (connection := self._native) is None and self._may_be_native:
            connection = self._native = await self.in_thread(lambda: _native.connect(self._dialer))
            self._may_be_native = connection is not None
        return connection

    def forget_native(self, connection: _native.Connection) -> None:
        """Call this once the server has gone, or each stripe would have to fail in turn."""
        if self._native is connection:
            self._native = None

    @abstractmethod
    async def call(
        self,
        method: str,
        request: bytes,
        replica: str,
        timeout: float | None = None,
        undo: Undo = None,
    ) -> bytes: ...

    @abstractmethod
    async def step(self, request: _wire.Parts, replica: str, linger: bool) -> tuple[bytes, bool]:
        """Gives the reply, and whether that is a message of StreamSteps rather than of Step."""

    @abstractmethod
    async def in_thread(self, function: Callable[[], _T]) -> _T:
        """Calls the function in a helper thread, where it runs on if the wait is given up."""

    @abstractmethod
    async def send(self, sock: socket.socket, data: bytes) -> None: ...

    @abstractmethod
    def linger(self, sock: socket.socket) -> None:
        """If it would block, stays on its core for a moment, or until there is data to receive."""

    @abstractmethod
    async def receive(self, sock: socket.socket, most: int) -> bytes: ...

    @abstractmethod
    async def gather(self, submit: Submit) -> None:
        """Waits for all the work that it submits, or raises the first failure."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


class BlockingLink(Link):
    """Thread-safe."""

    def __init__(self, dialer: Dialer) -> None:
        super().__init__(dialer)
        self._channel = Channel(dialer)
        self._streams = Streams[_channel.Stream | _native.Stream](dialer.address)

    async def call(
        self,
        method: str,
        request: bytes,
        replica: str,
        timeout: float | None = None,
        undo: Undo = None,
    ) -> bytes:
        return self._channel.call(method, request, replica, timeout, undo)

    async def step(self, request: _wire.Parts, replica: str, linger: bool) -> tuple[bytes, bool]:
        message, reply = _messages.join(_messages.for_stream(request)), None
        if (stream := self._streams.take_idle(replica)) is None:
            native = await self.native()
            stream = _native.Stream(native, replica) if native else self._channel.stream(replica)
        try:
            self._streams.begin(stream)
            stream.send(message)
            reply = stream.receive(linger=linger)
        finally:
            self._streams.end(stream, replica, answered=reply is not None)
        return reply, True

    async def in_thread(self, function: Callable[[], _T]) -> _T:
        outcomes: queue.SimpleQueue[Outcome[_T]] = queue.SimpleQueue()
        seconds = _deadline.for_wait()
        _threads.hand_over(function, outcomes.put)
        try:
            return outcomes.get(timeout=seconds).take()
        except queue.Empty:
            raise errors.timed_out() from None

    async def send(self, sock: socket.socket, data: bytes) -> None:
        _limit_waits(sock)
        sock.sendall(data)

    def linger(self, sock: socket.socket) -> None:
        waiting = select.poll()
        waiting.register(sock, select.POLLIN)
        end = time.monotonic() + _LINGERING_SECONDS
        while not waiting.poll(0) and time.monotonic() < end:
            pass

    async def receive(self, sock: socket.socket, most: int) -> bytes:
        _limit_waits(sock)
        return sock.recv(most)

    async def gather(self, submit: Submit) -> None:
        def wait() -> None:
            until = concurrent.futures.FIRST_EXCEPTION
            done = concurrent.futures.wait(submit(), return_when=until).done
            while done:  # This frame mustn't keep a future whose exception it raises.
                done.pop().result()

        _threads.shielded(wait)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._native = None
        self._streams.close()
        self._channel.close()


class AsyncLink(Link, AsyncWaiter):
    """For one event loop. A step takes one of a few native streams, or is a call of its own."""

    def __init__(self, dialer: Dialer) -> None:
        super().__init__(dialer)
        self._streams = Streams[_native.Stream](dialer.address)
        self._streamed_steps = 0
        self._channel: grpc.aio.Channel | None = None
        self._undoing: set[asyncio.Task[None]] = set()
        self._closed = False

    async def call(
        self,
        method: str,
        request: bytes,
        replica: str,
        timeout: float | None = None,
        undo: Undo = None,
    ) -> bytes:
        if undo is None:
            return await self._call(method, request, replica, timeout)

        async def run() -> Outcome[bytes]:
            try:
                return Outcome(await self._call(method, request, replica, timeout))
            except (errors.AttndError, ValueError) as problem:
                return Outcome(problem=problem)

        async def undo_later() -> None:
            if (reply := (await call).result) is not None:
                undo(reply)

        call = asyncio.create_task(run())
        try:
            return (await asyncio.shield(call)).take()
        except asyncio.CancelledError:
            self._undoing.add(task := asyncio.create_task(undo_later()))
            task.add_done_callback(self._undoing.discard)
            raise

    async def _call(
        self, method: str, request: bytes, replica: str, timeout: float | None
    ) -> bytes:
        if self._closed:
            raise errors.closed(self._address)
        if self._channel is None:
            self._channel = self._dialer.async_channel()
        rpc: Any = self._channel.unary_unary(_channel.SERVICE + method)
        try:
            metadata, timeout = self._dialer.metadata(replica), _deadline.for_wait(timeout)
            reply: bytes = await rpc(request, timeout=timeout, metadata=metadata)
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self._address) from None
        return reply

    async def step(self, request: _wire.Parts, replica: str, linger: bool) -> tuple[bytes, bool]:
        connection = await self.native()
        if connection is None or self._streamed_steps == _MOST_ASYNC_STREAMS:
            return await self.call("Step", _messages.join(request), replica), False
        self._streamed_steps += 1
        try:
            message = _messages.join(_messages.for_stream(request))
            return await self._stream_step(connection, message, replica), True
        finally:
            self._streamed_steps -= 1

    async def _stream_step(
        self, connection: _native.Connection, message: bytes, replica: str
    ) -> bytes:
        stream, reply = self._streams.take_idle(replica), None
        if stream is None:
            stream = await self.in_thread(lambda: _native.Stream(connection, replica))
        try:
            self._streams.begin(stream)
            stream.send(message)
            reply = await self.in_thread(stream.receive)
        finally:
            self._streams.end(stream, replica, answered=reply is not None)
        return reply

    async def in_thread(self, function: Callable[[], _T]) -> _T:
        loop, seconds = asyncio.get_running_loop(), _deadline.for_wait()
        settled: asyncio.Future[Outcome[_T]] = loop.create_future()

        def settle(outcome: Outcome[_T]) -> None:
            if not settled.done():
                settled.set_result(outcome)

        def deliver(outcome: Outcome[_T]) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(settle, outcome)

        _threads.hand_over(function, deliver)
        with _when_late(seconds, lambda: settle(Outcome(problem=errors.timed_out()))):
            return (await settled).take()

    async def send(self, sock: socket.socket, data: bytes) -> None:
        if sock.getblocking():
            sock.setblocking(False)
        with _shut_down_when_late(sock):
            await asyncio.get_running_loop().sock_sendall(sock, data)

    def linger(self, sock: socket.socket) -> None:
        """The event loop has other work."""

    async def receive(self, sock: socket.socket, most: int) -> bytes:
        with _shut_down_when_late(sock):
            return await asyncio.get_running_loop().sock_recv(sock, most)

    async def gather(self, submit: Submit) -> None:
        await asyncio.gather(*map(asyncio.wrap_future, submit()))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        if self._undoing:
            await asyncio.wait(self._undoing, timeout=_UNDOING_SECONDS)
        self._closed, self._native = True, None
        self._streams.close()
        if self._channel is not None:
            await self._channel.close(None)


def _shut_down_when_late(sock: socket.socket) -> contextlib.AbstractContextManager[None]:
    """Ends the event loop's wait for the socket at the call's deadline, as a lost server would."""

    def shut_down() -> None:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    return _when_late(_deadline.for_wait(), shut_down)


@contextlib.contextmanager
def _when_late(seconds: float | None, action: Callable[[], None]) -> Iterator[None]:
    """Has the event loop call `action`, if the block takes that long."""
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, action)
    try:
        yield
    finally:
        if timer:
            timer.cancel()


def _limit_waits(sock: socket.socket) -> None:
    if (seconds := _deadline.for_wait()) != sock.gettimeout():
        sock.settimeout(seconds)
