"""libattnd, through ctypes. embedded/c.h describes its functions."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from attnd import errors
from attnd._embedded import _memory
from attnd.v1 import attention_service_pb2 as pb

_WRITE = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
_READ = CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, c_size_t)
_NOTIFY = CFUNCTYPE(None)
_RECLAIM = _NOTIFY(_memory.reclaim)

_process = os.getpid()  # Kept, since in a sandbox asking takes as long as a kernel's launch.


class _Bytes(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


_MESSAGE = (c_char_p, c_size_t)
_TENSORS = (c_char_p, c_size_t)
# Each function's last argument, which is left out here, is where its reply goes.
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "attnd_open": (POINTER(c_char_p), c_size_t, POINTER(c_void_p)),
    "attnd_save": (c_void_p,),
    "attnd_call": (c_void_p, c_char_p, *_MESSAGE),
    "attnd_compute": (c_void_p, c_char_p, *_MESSAGE, *_TENSORS, *_TENSORS, c_void_p),
    "attnd_new_appender": (c_void_p, *_MESSAGE, *_TENSORS, *_TENSORS, POINTER(c_void_p)),
    "attnd_append": (c_void_p, c_void_p, c_char_p, c_void_p),
    "attnd_export": (c_void_p, *_MESSAGE, _WRITE, c_void_p),
    "attnd_import": (c_void_p, _READ, c_void_p),
}


class _Handle(c_void_p):
    """An attnd_engine, which is freed when this is collected."""


class Engine:
    """Thread-safe. Every method blocks."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._library, self._process, handle = load(), _process, _Handle()
        encoded = (c_char_p * len(flags))(*map(os.fsencode, flags))
        self._read(self._library.attnd_open(encoded, len(flags), handle, reply := _Bytes()), reply)
        weakref.finalize(handle, _close, self._library, handle.value, self._process).atexit = False
        self._handle: _Handle | None = handle
        self._library.attnd_on_device_full(handle, _RECLAIM)

    def close(self) -> None:
        """Saves any state folder, and frees the engine as soon as no call is running in it."""
        try:
            self._invoke(self._library.attnd_save)
        finally:
            self._handle = None

    def call(self, method: str, request: bytes) -> bytes:
        function = self._library.attnd_call
        return self._invoke(function, method.encode(), request, len(request))

    def compute(
        self, method: str, request: bytes, inputs: list[bytes], results: list[bytes], stream: int
    ) -> bytes:
        """Each input and result is an attnd_tensor."""
        return self._invoke(
            self._library.attnd_compute,
            method.encode(),
            request,
            len(request),
            b"".join(inputs),
            len(inputs),
            b"".join(results),
            len(results),
            stream,
        )

    def new_appender(self, request: bytes, inputs: list[bytes], results: list[bytes]) -> int | None:
        """An attnd_appender, which the caller must free."""
        tensors = b"".join(inputs), len(inputs), b"".join(results), len(results)
        function = self._library.attnd_new_appender
        self._invoke(function, request, len(request), *tensors, appender := c_void_p())
        return appender.value

    def append(self, appender: int | None, addresses: bytes, stream: int) -> bool:
        """Whether the step was taken."""
        if self._process != _process or (handle := self._handle) is None:
            return False
        return not self._library.attnd_append(handle, appender, addresses, stream, None)

    def export(self, request: bytes, write: Callable[[bytes], None]) -> None:
        failures: list[BaseException] = []

        def take(_: object, data: int, size: int) -> int:
            try:
                write(ctypes.string_at(data, size))
            except BaseException as failure:
                failures.append(failure)
            return len(failures)

        function = self._library.attnd_export
        try:
            self._invoke(function, request, len(request), _WRITE(take), None)
        except errors.AttndError:
            if failures:
                raise failures.pop() from None
            raise

    def import_(self, read: Callable[[int], bytes]) -> bytes:
        """`read` mustn't raise."""

        def give(_: object, to: int, most: int) -> int:
            ctypes.memmove(to, data := read(most), len(data))
            return len(data)

        return self._invoke(self._library.attnd_import, _READ(give), None)

    def _invoke(self, function: Any, *arguments: Any) -> bytes:
        if self._process != _process:
            raise RuntimeError("An embedded engine doesn't survive fork(). Connect in the child.")
        if (handle := self._handle) is None:
            raise errors.closed("embedded")
        code = function(handle, *arguments, reply := _Bytes())
        del handle  # Or a traceback would keep the engine's memory.
        return self._read(code, reply)

    def _read(self, code: int, reply: _Bytes) -> bytes:
        data = ctypes.string_at(reply.data, reply.size)
        self._library.attnd_free(reply)
        if code:
            raise errors.from_refusal(pb.Refusal.FromString(data))
        return data


def _close(library: ctypes.CDLL, handle: int | None, process: int) -> None:
    if process == _process:
        library.attnd_close(handle)


@functools.cache
def load() -> ctypes.CDLL:
    if not (path := os.environ.get("ATTND_LIBRARY")):
        if (package := importlib.util.find_spec("attnd_server")) is None or not package.origin:
            raise ImportError(
                "An embedded engine needs attnd's native library. Install the package "
                "attnd-server, or set ATTND_LIBRARY to a libattnd.so that you have built."
            )
        path = str(Path(package.origin).parent / "lib/libattnd.so")
    library = ctypes.CDLL(path)
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = (*arguments, POINTER(_Bytes))
    library.attnd_close.argtypes, library.attnd_close.restype = (c_void_p,), None
    library.attnd_on_device_full.argtypes = (c_void_p, _NOTIFY)
    library.attnd_on_device_full.restype = None
    library.attnd_free.argtypes, library.attnd_free.restype = (POINTER(_Bytes),), None
    library.attnd_free_appender.argtypes, library.attnd_free_appender.restype = (c_void_p,), None
    library.attnd_can_read.argtypes = (c_char_p,)
    library.attnd_appended.argtypes = c_void_p, c_size_t, POINTER(c_uint64)
    library.attnd_appended.restype = c_uint64
    return library


def _after_fork() -> None:
    global _process
    _process = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
