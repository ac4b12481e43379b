"""All that a client holds: its connections, its peers, and the buffers that it made for itself."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import grpc

from attnd import errors, paths
from attnd._core import _arrays, _calls, _deadline
from attnd._core._arrays import AnyArray
from attnd._core._executor import Call, Executor
from attnd._core._upkeep import Upkeep
from attnd._remote import _arenas, _local, _mapping
from attnd._remote._channel import Channel
from attnd._remote._dialer import Dialer
from attnd._remote._link import AsyncLink, BlockingLink, Link
from attnd._remote._peer import Peer
from attnd._remote._stripes import Stripes
from attnd.paths import Path
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5
# More than a call has tensors, each of which may be in a mapped buffer that has gone.
_MOST_FRESH_STARTS = 32
# Behind a proxy, a call's sessions and buffers must be on one replica. So a client has a home, the
# one that first greeted it, where it makes them and which it asks about them.
_HOME_METHODS = ("CreateSession", "ListSessions", "GetServerInfo")

_T = TypeVar("_T")
_transports: weakref.WeakSet[Transport] = weakref.WeakSet()
_inherited: list[object] = []
_jitter = random.SystemRandom()  # It leaves the caller's seeded generator alone.


def is_full(problem: errors.AttndError) -> bool:
    return problem.reason in ("BUFFERS_FULL", "TOO_MANY_BUFFERS")


class Transport(Executor):
    """`RemoteExecutor` adds what moves tensors."""

    def __init__(
        self,
        dialer: Dialer,
        path: Path | None,
        retry: float,
        call_timeout: float | None,
        link: type[BlockingLink | AsyncLink],
    ) -> None:
        _deadline.check("call_timeout", call_timeout)
        if not retry >= 0:
            raise ValueError(f"retry is {retry}, but must be a number of seconds, or 0 for none.")
        self.address = dialer.address
        self._dialer, self._retry, self._call_timeout = dialer, retry, call_timeout
        self.closed = False
        self._allowed = paths.allowed(path)
        self._link_class = link
        self._home_replica = ""
        self._start(Upkeep(Channel(dialer)))
        _transports.add(self)

    def _start(self, upkeep: Upkeep) -> None:
        self.link: Link = self._link_class(self._dialer)
        self.waiter = self.link
        self.stripes = Stripes(self._dialer, self.link, parallel="striped" in self._allowed)
        self.upkeep = upkeep
        self._spares: set[Channel] = set()
        # By replica. The peer under "" takes the large calls that any could.
        self._peers: dict[str, Peer] = {}
        self.upkeep.chore = functools.partial(_sweep, self._peers)
        weakref.finalize(self, self.upkeep.stop)

    @property
    def path(self) -> Path:
        peer = self._home
        if peer.shared_gpu() >= 0:
            return "cuda_ipc"
        return max((x for x in paths.PATHS[:-1] if x in peer.paths), key=paths.PATHS.index)

    def is_mapped(self, x: AnyArray) -> bool:
        address = _arrays.address_of(x) if _arrays.is_array(x) else 0
        regions = [peer.regions for peer in list(self._peers.values()) if not self.closed]
        return any(address and found.find(address, x.nbytes) for found in regions)

    async def retrying(
        self, attempt: Callable[[], Awaitable[_T]], repeatable: Callable[[], bool] | None = None
    ) -> _T:
        """Repeats `attempt` while the server is away, unless `repeatable` says that it mustn't.

        An attempt that finds the client's knowledge outdated is repeated at once, in any case.
        """
        self.upkeep.resume()
        deadline, pause, fresh_starts = None, _FIRST_PAUSE_SECONDS, 0
        with _deadline.timeout(self._call_timeout):
            while True:
                try:
                    return await attempt()
                except _local.OutdatedError as problem:
                    if (fresh_starts := fresh_starts + 1) <= _MOST_FRESH_STARTS:
                        continue
                    message = (
                        f"{self.address} keeps losing its local socket or this call's buffers."
                    )
                    raise errors.UnavailableError(message, grpc.StatusCode.UNAVAILABLE) from problem
                except errors.UnavailableError as problem:
                    if _deadline.remaining() <= 0:
                        raise errors.timed_out() from problem
                    if deadline is None:
                        deadline = time.monotonic() + self._retry
                    left = deadline - time.monotonic()
                    hopeless = left <= 0 or self.closed or problem.reason == "WRONG_REPLICA"
                    if hopeless or (repeatable and not repeatable()):
                        raise
                except errors.AttndError as problem:
                    problem.retried |= deadline is not None
                    raise
                await self.link.sleep(max(0, min(pause, left, _deadline.remaining())))
                # At random, so that a server's clients don't all come back at once.
                pause = min(pause * _jitter.uniform(1.5, 2.5), _LONGEST_PAUSE_SECONDS)

    async def call(self, call: Call[_T], *, retry: bool = True) -> _T:
        """A call that has a timeout of its own is made only once."""
        is_for_home = not call.replica and call.method in _HOME_METHODS
        if not retry or call.timeout is not None:
            self.upkeep.resume()
            with _deadline.timeout(self._call_timeout):
                return await self._call_once(call, self._home_replica if is_for_home else "")
        if is_for_home:
            return await self.at_home(lambda home: self._call_once(call, home))
        return await self.retrying(lambda: self._call_once(call))

    async def at_home(
        self, attempt: Callable[[str], Awaitable[_T]], repeatable: Callable[[], bool] | None = None
    ) -> _T:
        """Waits out a restart of the home, and moves to another replica if it doesn't return."""
        home = self._home_replica
        with _deadline.timeout(self._call_timeout):
            try:
                return await self.retrying(lambda: attempt(home), repeatable)
            except errors.UnavailableError:
                if repeatable and not repeatable():
                    raise
                with contextlib.suppress(errors.UnavailableError):
                    other = await self.greet()
                    if self._home_replica == home:
                        self._home, self._home_replica = other, other.replica
                if self._home_replica == home:
                    raise
            return await self.retrying(lambda: attempt(self._home_replica), repeatable)

    async def _call_once(self, call: Call[_T], replica: str = "") -> _T:
        request, upkeep, drop = call.request.SerializeToString(), self.upkeep, call.undo
        undo = None if drop is None else lambda reply: drop(upkeep, call.read(reply))
        replica = call.replica or replica
        return call.read(await self.link.call(call.method, request, replica, call.timeout, undo))

    async def greet(self, replica: str = "", timeout: float | None = None) -> Peer:
        reply = await self.link.call("GetServerInfo", b"", replica, timeout)
        info = pb.GetServerInfoResponse.FromString(reply)
        endpoint = None
        if "local_socket" in self._allowed:
            endpoint = await self.link.block(_local.Endpoint.find, self.address, info.local_socket)
        peer = old = self._peers.get(info.replica)
        if peer is None or peer.key != info.local_socket.key:
            peer = Peer(info, self.upkeep)
        peer.greeted(endpoint, self._allowed)
        self._peers[info.replica] = peer
        if not replica or self._peers.get("") in (old, None):
            self._peers[""] = peer
        if self._home_replica in ("", peer.replica):
            self._home, self._home_replica = peer, peer.replica
        if old is not None and old is not peer:
            old.arenas.sweep()
        return peer

    async def with_peer(
        self,
        replica: str,
        use: Callable[..., Awaitable[_T]],
        *more: Any,
        repeatable: Callable[[], bool] | None = None,
        anywhere: bool = False,
    ) -> _T:
        """Gives `use(self, peer, *more)`, which must leave retries to this: the peer may change.

        With no `replica` the peer is the home, unless the call may go `anywhere`.
        """
        if not replica and not anywhere:
            return await self.at_home(lambda home: self._with_peer(home, use, more))
        return await self.retrying(lambda: self._with_peer(replica, use, more), repeatable)

    async def _with_peer(self, replica: str, use: Callable[..., Awaitable[_T]], more: Any) -> _T:
        if self.closed:
            raise errors.closed(self.address)
        peer = self._peers.get(replica)
        if peer is None or peer.stale:
            peer = await self.greet(replica)
        try:
            return await use(self, peer, *more)
        except (_local.GoneError, errors.UnavailableError):
            peer.stale = True
            raise

    async def create_buffer_at(
        self, peer: Peer, request: pb.CreateBufferRequest
    ) -> buffer_pb2.Buffer:
        """If the server is full, first gives it back what this client no longer needs."""
        call = _calls.create_buffer(request, peer.replica)
        try:
            return await self._call_once(call)
        except errors.ResourceExhaustedError as problem:
            if not is_full(problem):
                raise
        peer.arenas.sweep()
        await self.link.block(self.upkeep.flush)
        return await self._call_once(call)

    async def map(
        self, peer: Peer, buffer: buffer_pb2.Buffer, gpu: int, *, populate: bool = True
    ) -> _mapping.Mapped | None:
        """Maps the buffer on that GPU, or with -1 in host memory. None if this process can't."""
        if (endpoint := peer.endpoint) is None:
            return None
        try:
            return await self.link.block(_mapping.map_buffer, endpoint, buffer, gpu, populate)
        except _local.BusyError:
            return None
        except OSError:
            if gpu >= 0:
                peer.paths.discard("cuda_ipc")
            return None

    @contextlib.contextmanager
    def spare_channel(self) -> Iterator[Channel]:
        """A connection whose calls are cancelled when the block ends or the client closes."""
        channel, spares = Channel(self._dialer), self._spares
        spares.add(channel)
        try:
            if self.closed:
                raise errors.closed(self.address)
            yield channel
        finally:
            spares.discard(channel)
            channel.close()

    async def close(self) -> None:
        self.closed = True
        for channel in list(self._spares):
            channel.close()
        for peer in list(self._peers.values()):
            peer.close()
        self.stripes.close()
        try:
            await self.link.close()
        finally:
            self.upkeep.stop()
        await self.link.block(self.upkeep.close)

    def _leave_parent(self) -> None:
        """Starts again with nothing of the parent's, which closing or collecting would disturb."""
        _inherited.append((self.link, self.stripes, self.upkeep, self._spares))
        self._start(Upkeep(Channel(self._dialer), self.upkeep))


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
