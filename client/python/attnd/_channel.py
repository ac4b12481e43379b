"""One gRPC connection to a server: its blocking calls and its streams of steps."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from attnd import errors
from attnd._dialer import Dialer

SERVICE = "/attnd.v1.AttentionService/"
MAX_MESSAGE_BYTES = 2**31 - 1


def replica_of(id_: str) -> str:
    """Whose session or buffer that is."""
    return id_.rpartition(".")[0]


class Channel:
    """Thread-safe. It connects on first use, and raises gRPC's failures as AttndErrors."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer, self.address = dialer, dialer.address
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._closed = False

    def call(
        self, method: str, request: bytes, replica: str, timeout: float | None = None
    ) -> bytes:
        rpc: Any = self._open().unary_unary(SERVICE + method)
        try:
            reply: bytes = rpc(request, timeout=timeout, metadata=self._dialer.metadata(replica))
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self.address) from None
        return reply

    def download(self, method: str, request: bytes, replica: str) -> Iterator[bytes]:
        """The replies of a call that streams them. To abandon it, close the channel."""
        rpc: Any = self._open().unary_stream(SERVICE + method)
        try:
            yield from rpc(request, metadata=self._dialer.metadata(replica))
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self.address) from None

    def upload(self, method: str, requests: Iterator[bytes], replica: str) -> bytes:
        """A thread of gRPC's takes each request once the one before has been sent."""
        rpc: Any = self._open().stream_unary(SERVICE + method)
        try:
            reply: bytes = rpc(requests, metadata=self._dialer.metadata(replica))
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self.address) from None
        return reply

    def stream(self, replica: str) -> Stream:
        return Stream(self._open(), self._dialer, replica)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._channel is not None:
            self._channel.close()

    def _open(self) -> grpc.Channel:
        with self._lock:
            if self._closed:
                raise errors.closed(self.address)
            if self._channel is None:
                self._channel = self._dialer.channel()
            return self._channel


class Stream:
    """One StreamSteps call, for one thread at a time."""

    def __init__(self, channel: grpc.Channel, dialer: Dialer, replica: str) -> None:
        self._address = dialer.address
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        rpc: Any = channel.stream_stream(SERVICE + "StreamSteps")
        self._call = rpc(iter(self._requests.get, None), metadata=dialer.metadata(replica))

    def exchange(self, request: bytes) -> bytes:
        self._requests.put(request)
        try:
            reply: bytes | None = next(self._call, None)
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self._address) from None
        if reply is None:
            raise errors.unanswered()
        return reply

    def is_open(self) -> bool:
        return bool(self._call.is_active())

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()

    def __del__(self) -> None:
        # gRPC's thread would otherwise wait on the queue for ever.
        self._requests.put(None)
