"""Steps and stripes through the C++ client's gRPC code, which embedded/remote.h describes.

libattnd is loaded at the first of them. Without it, they go through grpcio as all other calls do.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import warnings
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, ClassVar

from attnd import errors
from attnd._core import _arrays, _deadline
from attnd._core._arrays import AnyArray
from attnd._embedded import _library
from attnd._remote._dialer import Dialer
from attnd.v1 import attention_service_pb2 as pb

# Python handles a signal, such as Ctrl-C's, only between two waits in the library.
_LONGEST_WAIT_SECONDS = 0.05
_PIECE = struct.Struct("qqPq")  # An attnd_piece.


class _Reply(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


class _Process:
    """The library's gRPC doesn't survive fork(), so a child can't use what its parent started."""

    has_started_grpc = False
    has_inherited_grpc = False


class _Handle(c_void_p):
    """ctypes makes one as a function returns, so no interrupt can come before it has an owner."""

    free: ClassVar[Callable[[_Handle], None]]
    _process = _Process  # A module's names may be gone when the interpreter exits.

    def __del__(self) -> None:
        if not self._process.has_inherited_grpc:
            type(self).free(self)


class _ConnectionHandle(_Handle): ...


class _StreamHandle(_Handle): ...


class _TransferHandle(_Handle): ...


_PIECES = (c_void_p, c_char_p, c_size_t)
# The result of each function, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "attnd_connect": (_ConnectionHandle, *5 * [c_char_p]),
    "attnd_connection_free": (None, c_void_p),
    "attnd_stream_open": (_StreamHandle, c_void_p, c_char_p),
    "attnd_stream_has_ended": (c_int, c_void_p),
    "attnd_stream_send": (None, c_void_p, c_char_p, c_size_t),
    "attnd_stream_receive": (c_int, c_void_p, c_double, c_int, POINTER(_Reply)),
    "attnd_stream_cancel": (None, c_void_p),
    "attnd_stream_free": (None, c_void_p),
    "attnd_transfer_new": (_TransferHandle, c_void_p, c_char_p),
    "attnd_transfer_write": (c_int, *_PIECES, c_uint64, POINTER(_Reply)),
    "attnd_transfer_read": (c_int, *_PIECES, POINTER(_Reply)),
    "attnd_transfer_cancel": (None, c_void_p),
    "attnd_transfer_free": (None, c_void_p),
}


class Connection:
    """Thread-safe. It connects on first use. Its failures are raised as AttndErrors."""

    def __init__(self, library: ctypes.CDLL, dialer: Dialer) -> None:
        self.library, self.dialer = library, dialer
        address, token = os.fsencode(dialer.address), dialer.token.encode()
        self.handle = library.attnd_connect(address, token, *(dialer.pems or (None, b"", b"")))

    def failure(self, reply: _Reply) -> errors.AttndError:
        refusal = pb.Refusal.FromString(ctypes.string_at(reply.data, reply.size))
        return errors.from_status(refusal, self.dialer.address)


def connect(dialer: Dialer) -> Connection | None:
    """Blocks while the library loads. None if steps and stripes must go through grpcio."""
    if not dialer.allows_native or _Process.has_inherited_grpc or (library := _load()) is None:
        return None
    _Process.has_started_grpc = True
    return Connection(library, dialer)


class Stream:
    """One StreamSteps call, for one thread at a time. After any exception, close it."""

    def __init__(self, connection: Connection, replica: str) -> None:
        """Blocks for a moment if the server was away at the connection's last use."""
        self._connection, self._library, self._reply = connection, connection.library, _Reply()
        replica = replica or connection.dialer.replica
        self._handle = self._library.attnd_stream_open(connection.handle, replica.encode())

    def send(self, request: bytes) -> None:
        _deadline.for_wait()
        self._library.attnd_stream_send(self._handle, request, len(request))

    def receive(self, *, linger: bool = False) -> bytes:
        receive, handle, reply = self._library.attnd_stream_receive, self._handle, self._reply
        while (
            code := receive(handle, _deadline.for_wait(_LONGEST_WAIT_SECONDS), linger, reply)
        ) < 0:
            linger = False
        if code:
            raise self._connection.failure(reply)
        return ctypes.string_at(reply.data, reply.size)

    def is_open(self) -> bool:
        return not self._library.attnd_stream_has_ended(self._handle)

    def close(self) -> None:
        """Any thread may call this."""
        self._library.attnd_stream_cancel(self._handle)


class Transfer:
    """Moves contiguous arrays, of the host or a GPU, to a buffer or from it. Both methods block."""

    def __init__(
        self, connection: Connection, buffer_id: str, arrays: Sequence[tuple[int, AnyArray]]
    ) -> None:
        self._connection, self._library, self._reply = connection, connection.library, _Reply()
        self._arrays = arrays  # A write that was given up may go on reading them.
        self._pieces = b"".join(
            [_PIECE.pack(offset, x.nbytes, *_arrays.locate(x)) for offset, x in arrays]
        )
        self._handle = self._library.attnd_transfer_new(connection.handle, buffer_id.encode())

    def write(self, call_id: int) -> None:
        self._run(self._library.attnd_transfer_write, call_id)

    def read(self) -> None:
        self._run(self._library.attnd_transfer_read)

    def cancel(self) -> None:
        """Any thread may call this. Once it returns, nothing more is written to the arrays."""
        self._library.attnd_transfer_cancel(self._handle)

    def _run(self, move: Any, *more: int) -> None:
        if move(self._handle, self._pieces, len(self._arrays), *more, self._reply):
            raise self._connection.failure(self._reply)


@functools.cache
def _load() -> ctypes.CDLL | None:
    try:
        library = _library.load()
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except ImportError:
        return None
    except (OSError, AttributeError) as problem:
        message = (
            f"attnd's native library is unfit, so steps take the slower way of grpcio: {problem}. "
            "Install the attnd-server of this attnd's version, or set ATTND_NATIVE=off."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    _ConnectionHandle.free = library.attnd_connection_free
    _StreamHandle.free = library.attnd_stream_free
    _TransferHandle.free = library.attnd_transfer_free
    return library


def _after_fork() -> None:
    _Process.has_inherited_grpc = _Process.has_started_grpc


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
