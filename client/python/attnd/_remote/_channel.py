"""One gRPC connection to a server: its blocking calls and its streams of steps.

No code of gRPC's runs in the main thread. `_threads` says why.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import grpc

from attnd import errors
from attnd._core import _deadline, _threads
from attnd._core._threads import Outcome
from attnd._remote._dialer import Dialer

SERVICE = "/attnd.v1.AttentionService/"

_T = TypeVar("_T")
Undo: TypeAlias = Callable[[bytes], None] | None
"""Gets the reply of a call that was given up, to delete what it made. Such a call runs on."""


class Channel:
    """Thread-safe. It connects on first use, and raises gRPC's failures as AttndErrors."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer, self.address = dialer, dialer.address
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._closed = False

    def call(
        self,
        method: str,
        request: bytes,
        replica: str,
        timeout: float | None = None,
        undo: Undo = None,
    ) -> bytes:
        options = self._options(replica, timeout)
        return self._call(lambda x: x.unary_unary(SERVICE + method), request, options, undo)

    def upload(self, method: str, requests: Iterator[bytes], replica: str) -> bytes:
        """A thread of gRPC's takes each request once the one before has been sent."""
        options = self._options(replica)
        return self._call(lambda x: x.stream_unary(SERVICE + method), requests, options, None)

    def download(self, method: str, request: bytes, replica: str) -> Iterator[bytes]:
        """The replies of a call that streams them. To abandon it, close the channel."""
        options = self._options(replica)

        def begin() -> Any:
            rpc: Any = self._open().unary_stream(SERVICE + method)
            return rpc(request, **options)

        call = _threads.shielded(begin)
        while (reply := _threads.shielded(_checked, self.address, next, call, None)) is not None:
            yield reply

    def stream(self, replica: str) -> Stream:
        return _threads.shielded(lambda: Stream(self._open(), self._dialer, replica))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._channel is not None:
            _threads.shielded(self._channel.close)

    def _options(self, replica: str, timeout: float | None = None) -> dict[str, Any]:
        return {"timeout": _deadline.for_wait(timeout), "metadata": self._dialer.metadata(replica)}

    def _call(
        self, method: Callable[[Any], Any], request: object, options: dict[str, Any], undo: Undo
    ) -> bytes:
        if not _threads.gets_interrupts():
            reply: bytes = _checked(self.address, lambda: method(self._open())(request, **options))
            return reply
        return _BackgroundCall(self.address, undo).run(
            lambda: method(self._open()).future(request, **options)
        )

    def _open(self) -> grpc.Channel:
        with self._lock:
            if self._closed:
                raise errors.closed(self.address)
            if self._channel is None:
                self._channel = self._dialer.channel()
            return self._channel


class _BackgroundCall:
    """A call that the main thread waits for, and that other threads begin, end and cancel."""

    def __init__(self, address: str, undo: Undo) -> None:
        self._address, self._undo = address, undo
        self._outcomes: queue.SimpleQueue[Outcome[bytes]] = queue.SimpleQueue()
        # Emptied at the call's end, since gRPC's finalizer mustn't run in the main thread either.
        self._running: list[grpc.Future[bytes]] = []
        self._reply: bytes | None = None
        self._given_up = False

    def run(self, begin: Callable[[], grpc.Future[bytes]]) -> bytes:
        try:
            _threads.start(self._begin, begin)
            return self._outcomes.get().take()
        except errors.AttndError:
            raise
        except BaseException:
            self._given_up = True
            _threads.start(self._clean_up)
            raise

    def _begin(self, begin: Callable[[], grpc.Future[bytes]]) -> None:
        try:
            self._running.append(call := begin())
        except Exception as problem:
            self._outcomes.put(Outcome(problem=problem))
            return
        call.add_done_callback(self._end)
        self._clean_up()

    def _end(self, call: grpc.Future[bytes]) -> None:
        self._running.clear()
        if (failure := _failure_of(call, self._address)) is None:
            self._reply = call.result()
        self._outcomes.put(Outcome(self._reply, failure))
        self._clean_up()

    def _clean_up(self) -> None:
        if not self._given_up:
            return
        if self._undo is None:
            _cancel(self._running)
        elif self._reply is not None:
            self._undo(self._reply)


class Stream:
    """One StreamSteps call, for one thread at a time. After any exception, close it.

    Its user touches only two queues. gRPC's threads take each request from one, ask for the reply,
    and put that in the other.
    """

    def __init__(self, channel: grpc.Channel, dialer: Dialer, replica: str) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Outcome[bytes]] = queue.SimpleQueue()
        self._running: list[Any] = []  # As in `_BackgroundCall`.
        # gRPC's threads mustn't hold `self`, or it would never be collected.
        requests, outcomes, running = self._requests, self._outcomes, self._running

        def send() -> Iterator[bytes]:
            while (request := requests.get()) is not None:
                yield request
                del request
                with contextlib.suppress(grpc.RpcError, grpc.FutureCancelledError, IndexError):
                    next(running[0], None)
            _cancel(running)

        def receive(reply: bytes) -> bytes:
            outcomes.put(Outcome(reply))
            return b""

        def end(call: Any) -> None:
            running.clear()
            outcomes.put(Outcome(problem=_failure_of(call, dialer.address) or errors.unanswered()))
            requests.put(None)

        rpc: Any = channel.stream_stream(SERVICE + "StreamSteps", response_deserializer=receive)
        running.append(rpc(send(), metadata=dialer.metadata(replica)))
        running[0].add_done_callback(end)

    def send(self, request: bytes) -> None:
        _deadline.for_wait()
        self._requests.put(request)

    def receive(self, *, linger: bool = False) -> bytes:
        """It can't `linger`, since gRPC's threads need the GIL."""
        timeout = _deadline.for_wait()
        try:
            return self._outcomes.get(timeout=timeout).take()
        except queue.Empty:
            raise errors.timed_out() from None

    def is_open(self) -> bool:
        return self._outcomes.empty()

    def close(self) -> None:
        _threads.start(_cancel, self._running)

    def __del__(self) -> None:
        # gRPC's thread would otherwise wait on the queue for ever.
        self._requests.put(None)


def _cancel(running: list[Any]) -> None:
    for call in running.copy():
        call.cancel()


def _failure_of(call: Any, address: str) -> Exception | None:
    """Why a call has ended, unless it succeeded. It mustn't raise, or the caller would wait on."""
    if call.cancelled():
        return errors.unanswered()
    try:
        return None if call.code() == grpc.StatusCode.OK else errors.from_rpc(call, address)
    except Exception as unreadable:
        return unreadable


def _checked(address: str, function: Callable[..., _T], *arguments: Any) -> _T:
    try:
        return function(*arguments)
    except grpc.RpcError as failure:
        failure.__traceback__ = None  # A call raises itself, and so would hold itself.
        raise errors.from_rpc(failure, address) from None
    except grpc.FutureCancelledError:
        raise errors.unanswered() from None
