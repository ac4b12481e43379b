"""The server's local socket, which takes steps and hands out the file descriptors of buffers.

proto/attnd/v1/local.proto has the protocol.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct
import sys
import weakref
from dataclasses import dataclass

from attnd import errors
from attnd._core import _deadline, _wire
from attnd._remote._link import Link
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import local_pb2

_LENGTH_BYTES = 4
_GREETING_SECONDS = 10.0
_CREDENTIALS = struct.Struct("iII")  # A process, its user and its group.
_READ_BYTES = 64 << 10
_LONGEST_READ_BYTES = 1 << 20

# The listener's queue is full, or this process may open no more files.
_BUSY_ERRORS = (errno.EAGAIN, errno.EMFILE, errno.ENFILE)

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


class OutdatedError(Exception):
    """The client knew something that no longer holds, and has now forgotten it. Nothing changed."""


class GoneError(OutdatedError):
    """The socket is no longer that of the server that was greeted. Nothing reached a server."""


class BusyError(Exception):
    """The socket takes no more connections just now. Nothing reached the server."""


@dataclass(frozen=True)
class Endpoint:
    """Where the socket is. Every method blocks."""

    name: str
    key: str
    max_message_bytes: int
    # Who listens there. Once the server has gone, any other user could take its name.
    user: int

    @staticmethod
    def find(address: str, offer: local_pb2.LocalSocket) -> Endpoint | None:
        """The socket that the server offers, if it is on this host."""
        if sys.platform != "linux" or not offer.key:
            return None
        names = []
        if address.startswith("unix:"):
            path = address.removeprefix("unix:").removeprefix("//")
            names.append(f"{os.path.abspath(path)}.local")  # noqa: PTH100
        # A server elsewhere mustn't be able to point its clients at any socket of their host.
        if offer.name.startswith("attnd-"):
            names.append(f"\0{offer.name}")
        for name in names:
            try:
                with _dial(name) as sock:
                    endpoint = Endpoint(name, offer.key, offer.max_message_bytes, _user_of(sock))
                with contextlib.suppress(BusyError):
                    endpoint.connect().close()
            except (GoneError, OSError):
                continue
            return endpoint
        return None

    def connect(self) -> Connection:
        return Connection(self._greet("")[0])

    def descriptor(self, buffer_id: str) -> int:
        """The buffer's file descriptor, for the caller to close."""
        sock, descriptors = self._greet(buffer_id)
        sock.close()
        if not descriptors:
            raise OSError(f"No file descriptor came for {buffer_id}. Are too many files open?")
        return descriptors[0]

    def _greet(self, buffer_id: str) -> tuple[socket.socket, list[int]]:
        request = local_pb2.LocalRequest(key=self.key, buffer_id=buffer_id).SerializeToString()
        descriptors: list[int] = []
        with contextlib.ExitStack() as undo:
            try:
                sock = undo.enter_context(_dial(self.name))
                if _user_of(sock) != self.user:
                    raise GoneError
                # A server that is full has said so and hung up, perhaps already.
                with contextlib.suppress(ConnectionError):
                    sock.sendall(_frame([request]), socket.MSG_NOSIGNAL)
                data = b""
                while len(data) < _end(data):
                    more, received, _, _ = socket.recv_fds(sock, _READ_BYTES, 1)
                    for descriptor in received:
                        undo.callback(os.close, descriptor)
                        os.set_inheritable(descriptor, False)
                    if not more:
                        raise GoneError
                    data += more
                    descriptors += received
            except OSError as problem:
                raise (BusyError if problem.errno in _BUSY_ERRORS else GoneError) from problem
            answer = pb.StreamStepsResponse.FromString(data[_LENGTH_BYTES:])
            if answer.HasField("refusal"):
                try:
                    raise errors.from_refusal(answer.refusal)
                except errors.ResourceExhaustedError as refusal:
                    raise BusyError from refusal
                except errors.UnavailableError as refusal:
                    raise GoneError from refusal
            undo.pop_all()
        sock.settimeout(None)
        return sock, descriptors


class Connection:
    """A stream of steps, for one caller at a time. After any exception, close it."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        _connections.add(self)

    async def exchange(self, link: Link, request: _wire.Parts, *, linger: bool) -> bytes:
        try:
            await link.send(self._socket, _frame(request))
        except OSError as problem:
            raise GoneError from problem
        if linger:
            link.linger(self._socket)
        data = b""
        while len(data) < _LENGTH_BYTES:
            data += await self._receive(link, _READ_BYTES)
        pieces, missing = [data[_LENGTH_BYTES:]], _end(data) - len(data)
        while missing > 0:
            pieces.append(await self._receive(link, min(missing, _LONGEST_READ_BYTES)))
            missing -= len(pieces[-1])
        return b"".join(pieces)

    def interrupt(self) -> None:
        """Makes the exchange that is under way fail. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):  # Ctrl-C may have ended __init__ at once.
            self.close()

    async def _receive(self, link: Link, most: int) -> bytes:
        try:
            if data := await link.receive(self._socket, most):
                return data
        except OSError:
            pass
        raise errors.unanswered()


def leave_parent() -> None:
    """In a forked child, closes its copies of the sockets. That leaves the parent's alone."""
    for connection in _connections:
        connection.close()


def _dial(name: str) -> socket.socket:
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(socket.socket(socket.AF_UNIX))
        sock.settimeout(_deadline.for_wait(_GREETING_SECONDS))
        sock.connect(name)
        undo.pop_all()
    return sock


def _user_of(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def _frame(message: _wire.Parts) -> bytes:
    return b"".join([sum(map(len, message)).to_bytes(_LENGTH_BYTES, "little"), *message])


def _end(start: bytes) -> int:
    """Where the frame that begins so ends, or at least somewhere past `start`."""
    return _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
