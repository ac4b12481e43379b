"""Streams sessions to files and back, for either client.

Files block, so a transfer does too: `Link.block` runs it, on a connection of its own. That keeps it
from holding up steps, and closing the connection is what cancels it.
"""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO, TypeAlias

from attnd import _wire, errors
from attnd._channel import Channel, replica_of
from attnd._dialer import FilePath
from attnd._link import Link
from attnd._transport import Transport
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2

CHUNK_BYTES = 2 << 20

File: TypeAlias = FilePath | IO[bytes] | io.RawIOBase | io.BufferedIOBase


async def export(transport: Transport, request: pb.ExportSessionRequest, target: File) -> int:
    if isinstance(target, str | os.PathLike):
        async with _whole_or_absent(transport.link, Path(target)) as file:
            return await export(transport, request, file)
    writer = _Writer(_binary("target", target, "write"))

    async def attempt() -> None:
        with transport.spare_channel() as channel:
            await transport.link.block(writer.receive, channel, request)

    await transport.retrying(attempt, lambda: not writer.size)
    return writer.size


async def import_(transport: Transport, source: File) -> session_pb2.Session:
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            return await import_(transport, file)
    reader = _Reader(_binary("source", source, "read"))

    async def attempt(home: str) -> session_pb2.Session:
        with transport.spare_channel() as channel:
            return await transport.link.block(reader.send, channel, home)

    return await transport.at_home(attempt, lambda: not reader.started)


class _Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = 0

    def receive(self, channel: Channel, request: pb.ExportSessionRequest) -> None:
        replica = replica_of(request.session_id)
        for reply in channel.download("ExportSession", request.SerializeToString(), replica):
            data = pb.ExportSessionResponse.FromString(reply).data
            self.size += len(data)
            while data:
                # An unbuffered file may take only a part, and a home-made one may not say.
                written: int | None = self._file.write(data)
                if written is None and isinstance(self._file, io.RawIOBase):
                    raise BlockingIOError("target must be a file that blocks until it is written.")
                data = b"" if written is None else data[written:]


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.started = False
        self._lock = threading.Lock()
        self._ended = False
        self._failure: Exception | None = None

    def send(self, channel: Channel, replica: str) -> session_pb2.Session:
        # gRPC would start to read the file before it knew whether a server is there.
        info = pb.GetServerInfoResponse.FromString(channel.call("GetServerInfo", b"", replica))
        size = min(CHUNK_BYTES, info.limits.max_message_bytes // 2)
        self.started = True
        try:
            reply = channel.upload("ImportSession", self._requests(size), info.replica)
        except errors.AttndError as problem:
            with self._lock:  # The caller gets its file back with no read under way.
                self._ended = True
            raise self._failure or problem from None
        return pb.ImportSessionResponse.FromString(reply).session

    def _requests(self, size: int) -> Iterator[bytes]:
        """Runs in a thread of gRPC's. If it stops short, the server refuses the snapshot."""
        try:
            while True:
                with self._lock:
                    data = b"" if self._ended else self._file.read(size)
                if not data:
                    return
                yield b"".join(_wire.nest(pb.ImportSessionRequest.DATA_FIELD_NUMBER, [data]))
        except Exception as failure:
            self._failure = failure


def _binary(name: str, file: object, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"{name} is a {type(file).__name__}, not a path or a binary file object.")
    return file  # type: ignore[return-value]


@contextlib.asynccontextmanager
async def _whole_or_absent(link: Link, path: Path) -> AsyncIterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    if path.exists() and not path.is_file():  # A pipe or a device, which must stay what it is.
        with await link.block(lambda: path.open("wb")) as stream:
            yield stream
        return
    path = path.resolve()
    descriptor, name = tempfile.mkstemp(".partial", ".attnd-", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            await link.block(os.fsync, descriptor)
        Path(name).replace(path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    await link.block(_sync_folder, path.parent)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
