"""A client's waits for a server, by blocking or through asyncio."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import select
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import grpc

from attnd import errors
from attnd._core import _deadline, _threads
from attnd._core._waiting import AsyncWaiter, Waiter
from attnd._remote import _channel
from attnd._remote._channel import Channel, Stream, Undo
from attnd._remote._dialer import Dialer

_LINGERING_SECONDS = 0.002
_UNDOING_SECONDS = 1.0

Submit: TypeAlias = Callable[[], Sequence[concurrent.futures.Future[None]]]


class Link(Waiter, ABC):
    """Every failure of gRPC's is raised as an AttndError. Waits for the server heed `_deadline`."""

    streams_steps: bool
    """Whether `step` takes and gives the messages of StreamSteps, rather than those of Step."""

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
    async def step(self, request: bytes, replica: str) -> bytes: ...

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

    streams_steps = True

    def __init__(self, dialer: Dialer) -> None:
        self._channel = Channel(dialer)
        self._lock = threading.Lock()
        self._idle_streams: dict[str, list[Stream]] = defaultdict(list)
        self._closed = False

    async def call(
        self,
        method: str,
        request: bytes,
        replica: str,
        timeout: float | None = None,
        undo: Undo = None,
    ) -> bytes:
        return self._channel.call(method, request, replica, timeout, undo)

    async def step(self, request: bytes, replica: str) -> bytes:
        """Each step has a stream to itself while it lasts, so threads don't wait for each other."""
        stream = self._take_stream(replica)
        try:
            reply = stream.exchange(request)
        except BaseException:
            # After an interrupt the reply is still to come, and the next step would take it.
            stream.close()
            raise
        with self._lock:
            if self._closed:
                stream.close()
            else:
                self._idle_streams[replica].append(stream)
        return reply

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
            for future in concurrent.futures.wait(submit(), return_when=until).done:
                future.result()

        _threads.shielded(wait)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        with self._lock:
            self._closed = True
            for streams in self._idle_streams.values():
                while streams:
                    streams.pop().close()
        self._channel.close()

    def _take_stream(self, replica: str) -> Stream:
        with self._lock:
            idle = self._idle_streams[replica]
            while idle:
                stream = idle.pop()
                if stream.is_open():
                    return stream
                stream.close()
        return self._channel.stream(replica)


class AsyncLink(Link, AsyncWaiter):
    """For one event loop. A step is a call of its own, which can be cancelled like any other."""

    streams_steps = False

    def __init__(self, dialer: Dialer) -> None:
        self._dialer, self._address = dialer, dialer.address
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
        call = asyncio.create_task(self._call(method, request, replica, timeout))

        async def undo_later() -> None:
            with contextlib.suppress(errors.AttndError, ValueError):
                undo(await call)

        try:
            return await asyncio.shield(call)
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

    async def step(self, request: bytes, replica: str) -> bytes:
        return await self.call("Step", request, replica)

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
        self._closed = True
        if self._channel is not None:
            await self._channel.close(None)


@contextlib.contextmanager
def _shut_down_when_late(sock: socket.socket) -> Iterator[None]:
    """Ends the event loop's wait for the socket at the call's deadline, as a lost server would."""

    def shut_down() -> None:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    seconds = _deadline.for_wait()
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, shut_down)
    try:
        yield
    finally:
        if timer:
            timer.cancel()


def _limit_waits(sock: socket.socket) -> None:
    if (seconds := _deadline.for_wait()) != sock.gettimeout():
        sock.settimeout(seconds)
