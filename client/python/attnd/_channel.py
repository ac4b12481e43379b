"""One gRPC connection to a server: its options, its blocking calls and its streams of steps."""

from __future__ import annotations

import ipaddress
import queue
import threading
from typing import Any

import grpc

from attnd import errors

SERVICE = "/attnd.v1.AttentionService/"
MAX_MESSAGE_BYTES = 2**31 - 1

_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    # Pings keep an idle stream open behind a proxy. The server allows them at this rate.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    # gRPC's own retries would hold on to each request.
    "grpc.enable_retries": 0,
    # Each channel gets its own connection, so one's large tensors don't hold up another's.
    "grpc.use_local_subchannel_pool": 1,
}


def is_local(address: str) -> bool:
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    host = address.rpartition("/")[2].rpartition(":")[0].strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return ip.is_loopback or ip.is_unspecified


def options(address: str) -> list[tuple[str, int]]:
    return [*_OPTIONS.items(), ("grpc.enable_http_proxy", int(not is_local(address)))]


def replica_of(id_: str) -> str:
    """Whose session or buffer that is."""
    return id_.rpartition(".")[0]


def metadata(replica: str) -> tuple[tuple[str, str], ...]:
    return (("attnd-replica", replica),) if replica else ()


class Channel:
    """Thread-safe. It connects on first use, and raises gRPC's failures as AttndErrors."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._closed = False

    def call(
        self, method: str, request: bytes, replica: str, timeout: float | None = None
    ) -> bytes:
        rpc: Any = self._open().unary_unary(SERVICE + method)
        try:
            reply: bytes = rpc(request, timeout=timeout, metadata=metadata(replica))
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self.address) from None
        return reply

    def stream(self, replica: str) -> Stream:
        return Stream(self._open(), self.address, replica)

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
                self._channel = grpc.insecure_channel(self.address, options(self.address))
            return self._channel


class Stream:
    """One StreamSteps call, for one thread at a time."""

    def __init__(self, channel: grpc.Channel, address: str, replica: str) -> None:
        self._address = address
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        rpc: Any = channel.stream_stream(SERVICE + "StreamSteps")
        self._call = rpc(iter(self._requests.get, None), metadata=metadata(replica))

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
