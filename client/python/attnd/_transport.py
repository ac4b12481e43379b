"""The gRPC channel to a server, blocking or for asyncio: its options, its calls and its streams."""

from __future__ import annotations

import ipaddress
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from attnd import _wire, errors
from attnd.v1 import attention_service_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:8471"

_M = TypeVar("_M", bound=Message)
_T = TypeVar("_T")
_SERVICE = "/attnd.v1.AttentionService/"
_MAX_MESSAGE_BYTES = 2**31 - 1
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
    # Each client gets its own connection, so one's large tensors don't hold up another's.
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


def replica_of(session_id: str) -> str:
    return session_id.rpartition(".")[0]


@dataclass(slots=True)
class Call(Generic[_T]):
    """A request, and how to make the caller's result of its reply."""

    method: str
    request: Message | _wire.Parts
    response: type[Message]
    finish: Callable[[Any, _wire.Payloads], _T]
    replica: str = ""
    timeout: float | None = None


class _Endpoint:
    def __init__(self, address: str | None) -> None:
        self.address = address or os.environ.get("ATTND_ADDRESS") or DEFAULT_ADDRESS
        self.closed = False
        proxy = {"grpc.enable_http_proxy": int(not is_local(self.address))}
        self._options = list((_OPTIONS | proxy).items())

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(f"The client of {self.address} is closed. Connect again.")


class AsyncTransport(_Endpoint):
    """For one event loop. A step is a call of its own, which can be cancelled like any other."""

    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._channel = grpc.aio.insecure_channel(self.address, self._options)

    async def run(self, call: Call[_T]) -> _T:
        self._check_open()
        rpc: Any = self._channel.unary_unary(_SERVICE + call.method)
        try:
            reply = await rpc(
                _serialize(call.request), timeout=call.timeout, metadata=_metadata(call.replica)
            )
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self.address) from None
        return call.finish(*_wire.parse(call.response, reply))

    async def close(self) -> None:
        self.closed = True
        await self._channel.close(None)


class Transport(_Endpoint):
    """Thread-safe. Every failure of gRPC's is raised as an AttndError."""

    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._channel = grpc.insecure_channel(self.address, self._options)
        self._lock = threading.Lock()
        self._idle_streams: dict[str, list[_Stream]] = defaultdict(list)

    def run(self, call: Call[_T]) -> _T:
        if call.method == "Step" and isinstance(call.request, list):
            return call.finish(*self.step(call.request, call.replica))
        reply = self.call(
            call.method, call.request, call.response, replica=call.replica, timeout=call.timeout
        )
        return call.finish(*reply)

    def call(
        self,
        method: str,
        request: Message | _wire.Parts,
        response: type[_M],
        *,
        replica: str = "",
        timeout: float | None = None,
    ) -> tuple[_M, _wire.Payloads]:
        self._check_open()
        data = _serialize(request)
        rpc: Any = self._channel.unary_unary(_SERVICE + method)
        try:
            return _wire.parse(response, rpc(data, timeout=timeout, metadata=_metadata(replica)))
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, self.address) from None

    def step(self, request: _wire.Parts, replica: str) -> tuple[pb.StepResponse, _wire.Payloads]:
        """Each step has a stream to itself while it lasts, so threads don't wait for each other."""
        data = _serialize(_wire.nest(pb.StreamStepsRequest.STEP_FIELD_NUMBER, request))
        stream = self._take_stream(replica)
        try:
            reply = stream.exchange(data)
        except BaseException as failure:
            # After an interrupt the reply is still to come, and the next step would take it.
            stream.close()
            if isinstance(failure, grpc.RpcError):
                raise errors.from_rpc(failure, self.address) from None
            raise
        with self._lock:
            if self.closed:
                stream.close()
            else:
                self._idle_streams[replica].append(stream)
        response, payloads = _wire.parse(pb.StreamStepsResponse, reply)
        if response.HasField("refusal"):
            raise errors.from_refusal(response.refusal)
        return response.step, payloads

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for streams in self._idle_streams.values():
                while streams:
                    streams.pop().close()
        self._channel.close()

    def _take_stream(self, replica: str) -> _Stream:
        with self._lock:
            self._check_open()
            idle = self._idle_streams[replica]
            while idle:
                stream = idle.pop()
                if stream.is_open():
                    return stream
                stream.close()
            return _Stream(self._channel, replica)


class _Stream:
    """One StreamSteps call."""

    def __init__(self, channel: grpc.Channel, replica: str) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        rpc: Any = channel.stream_stream(_SERVICE + "StreamSteps")
        self._call = rpc(iter(self._requests.get, None), metadata=_metadata(replica))

    def exchange(self, request: bytes) -> bytes:
        self._requests.put(request)
        reply: bytes | None = next(self._call, None)
        if reply is None:
            message = "The server ended the stream before it answered. Send the step again."
            raise errors.UnavailableError(message, grpc.StatusCode.UNAVAILABLE)
        return reply

    def is_open(self) -> bool:
        return bool(self._call.is_active())

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()

    def __del__(self) -> None:
        # gRPC's thread would otherwise wait on the queue for ever.
        self._requests.put(None)


def _metadata(replica: str) -> tuple[tuple[str, str], ...]:
    return (("attnd-replica", replica),) if replica else ()


def _serialize(request: Message | _wire.Parts) -> bytes:
    if isinstance(request, Message):
        return request.SerializeToString()
    size = sum(map(len, request))
    if size > _MAX_MESSAGE_BYTES:
        raise errors.ResourceExhaustedError(
            f"The request has {size} bytes, but a message holds less than 2 GiB. "
            "Split the batch, or send the tokens to a session in several steps.",
            grpc.StatusCode.RESOURCE_EXHAUSTED,
        )
    return b"".join(request)
