"""All that a client holds: its connections, its peers, and the buffers that it made for itself."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from attnd import _arenas, _arrays, _cuda, _local, _mapping, errors, paths
from attnd._arrays import AnyArray
from attnd._keeper import Keeper
from attnd._link import AsyncLink, BlockingLink, Link
from attnd._peer import Peer
from attnd._stripes import Stripes
from attnd.paths import Path
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2

DEFAULT_ADDRESS = "127.0.0.1:8471"

_T = TypeVar("_T")
_transports: weakref.WeakSet[Transport] = weakref.WeakSet()
_inherited: list[object] = []


@dataclass(slots=True)
class Call(Generic[_T]):
    """A request with no tensors, and how to make the caller's result of its reply."""

    method: str
    request: Message
    response: type[Message]
    finish: Callable[[Any], _T]
    replica: str = ""
    timeout: float | None = None


def encode_ttl(ttl: float | None) -> Duration | None:
    if ttl is None:
        return None
    if not 0 < ttl < math.inf:
        raise ValueError(f"ttl is {ttl}, but must be a positive number of seconds.")
    duration = Duration()
    duration.FromNanoseconds(math.ceil(ttl * 1e9))
    return duration


def is_full(problem: errors.AttndError) -> bool:
    return problem.reason in ("BUFFERS_FULL", "TOO_MANY_BUFFERS")


class Transport:
    """Thread-safe if its link is."""

    def __init__(
        self, address: str | None, path: Path | None, link: type[BlockingLink | AsyncLink]
    ) -> None:
        self.address = address or os.environ.get("ATTND_ADDRESS") or DEFAULT_ADDRESS
        self.closed = False
        self._allowed = paths.allowed(path)
        self._link_class = link
        self._start()
        _transports.add(self)

    def _start(self) -> None:
        self.link: Link = self._link_class(self.address)
        self.stripes = Stripes(self.address, self.link, parallel="striped" in self._allowed)
        self.keeper = Keeper(self.address)
        # By replica. The one under "" takes the large calls that any could.
        self._peers: dict[str, Peer] = {}
        self.keeper.chore = functools.partial(_sweep, self._peers)
        weakref.finalize(self, self.keeper.stop)

    @property
    def path(self) -> Path:
        peer = self._home
        if "cuda_ipc" in peer.paths and _cuda.find_gpu(peer.gpu_uuid) >= 0:
            return "cuda_ipc"
        return max((x for x in paths.PATHS[:-1] if x in peer.paths), key=paths.PATHS.index)

    def is_mapped(self, x: AnyArray) -> bool:
        address = _arrays.address_of(x) if _arrays.is_array(x) else 0
        regions = [peer.regions for peer in list(self._peers.values()) if not self.closed]
        return any(address and found.find(address, x.nbytes) for found in regions)

    async def call(self, call: Call[_T]) -> _T:
        request = call.request.SerializeToString()
        reply = await self.link.call(call.method, request, call.replica, call.timeout)
        return call.finish(call.response.FromString(reply))

    async def greet(self, replica: str = "", timeout: float | None = None) -> Peer:
        reply = await self.link.call("GetServerInfo", b"", replica, timeout)
        info = pb.GetServerInfoResponse.FromString(reply)
        endpoint = None
        if "local_socket" in self._allowed:
            endpoint = await self.link.block(_local.Endpoint.find, self.address, info.local_socket)
        peer = old = self._peers.get(info.replica)
        if peer is None or peer.key != info.local_socket.key:
            peer = Peer(info, self.keeper)
        peer.greeted(endpoint, self._allowed)
        self._peers[info.replica] = peer
        if not replica or self._peers.get("") in (old, None):
            self._home = self._peers[""] = peer
        if old is not None and old is not peer:
            old.arenas.sweep()
        return peer

    async def with_peer(self, replica: str, use: Callable[..., Awaitable[_T]], *more: Any) -> _T:
        """Gives `use(self, peer, *more)`, and tries once more if the server turns out to be new."""
        for _ in range(2):
            if self.closed:
                raise errors.closed(self.address)
            peer = self._peers.get(replica)
            if peer is None or peer.stale:
                peer = await self.greet(replica)
            try:
                return await use(self, peer, *more)
            except _local.GoneError:
                peer.stale = True
            except errors.UnavailableError:
                peer.stale = True
                raise
        message = f"The local socket of {self.address} keeps closing. Send the call again."
        raise errors.UnavailableError(message, grpc.StatusCode.UNAVAILABLE)

    async def create_buffer(
        self, peer: Peer, size: int, location: buffer_pb2.Location, ttl: float | None
    ) -> buffer_pb2.Buffer:
        """If the server is full, first gives it back what this client no longer needs."""
        request = pb.CreateBufferRequest(size=size, location=location, ttl=encode_ttl(ttl))
        call: Call[buffer_pb2.Buffer] = Call(
            "CreateBuffer", request, pb.CreateBufferResponse, lambda r: r.buffer, peer.replica
        )
        try:
            return await self.call(call)
        except errors.ResourceExhaustedError as problem:
            if not is_full(problem):
                raise
        peer.arenas.sweep()
        await self.link.block(self.keeper.flush)
        return await self.call(call)

    async def map(
        self, peer: Peer, buffer: buffer_pb2.Buffer, gpu: int, *, populate: bool = True
    ) -> _mapping.Mapped | None:
        """On that GPU, or with -1 in host memory. None if this process can't."""
        if (endpoint := peer.endpoint) is None:
            return None
        try:
            return await self.link.block(_mapping.map_buffer, endpoint, buffer, gpu, populate)
        except OSError:
            if gpu >= 0:
                peer.paths.discard("cuda_ipc")
            return None

    async def close(self) -> None:
        self.closed = True
        for peer in list(self._peers.values()):
            peer.close()
        self.stripes.close()
        self.keeper.stop()
        await self.link.close()
        await self.link.block(self.keeper.close)

    def _leave_parent(self) -> None:
        """Starts again with nothing of the parent's, which closing or collecting would disturb."""
        _inherited.append((self.link, self.stripes, self.keeper))
        self._start()


def _sweep(peers: dict[str, Peer]) -> None:
    for peer in list(peers.values()):
        peer.arenas.sweep(_arenas.TTL_SECONDS)


def _after_fork() -> None:
    _local.leave_parent()
    for transport in _transports:
        if not transport.closed:
            transport._leave_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
