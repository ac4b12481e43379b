"""Streams sessions to files and back, for either client.

Files block, so a transfer does too, and an asyncio client runs it in another thread.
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

from attnd import errors
from attnd._core._executor import Executor
from attnd._core._waiting import Waiter
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2

CHUNK_BYTES = 2 << 20

FilePath: TypeAlias = str | os.PathLike[str]
File: TypeAlias = FilePath | IO[bytes] | io.RawIOBase | io.BufferedIOBase


async def export(executor: Executor, request: pb.ExportSessionRequest, target: File) -> int:
    if isinstance(target, str | os.PathLike):
        async with _whole_or_absent(executor.waiter, Path(target)) as file:
            return await export(executor, request, file)
    writer = Writer(_binary("target", target, "write"))
    try:
        await executor.export_session(request, writer)
    finally:
        writer.ended = True
    return writer.size


async def import_(executor: Executor, source: File) -> session_pb2.Session:
    if isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            return await import_(executor, file)
    reader = Reader(_binary("source", source, "read"))
    try:
        return await executor.import_session(reader)
    except errors.AttndError as problem:
        await executor.waiter.block(reader.wait)  # The caller gets its file with no read under way.
        raise reader.failure or problem from None
    finally:
        reader.ended = True


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size, self.ended = 0, False

    def write(self, data: bytes) -> None:
        if self.ended:
            raise errors.unanswered()
        self.size += len(data)
        while data:
            # An unbuffered file may take only a part, and a home-made one may not say.
            written: int | None = self._file.write(data)
            if written is None and isinstance(self._file, io.RawIOBase):
                raise BlockingIOError("target must be a file that blocks until it is written.")
            data = b"" if written is None else data[written:]


class Reader:
    """Any thread may read. A failure looks like the file's end, so the snapshot is refused."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()
        self.started = self.ended = False
        self.failure: Exception | None = None

    def read(self, most: int) -> bytes:
        try:
            with self._lock:
                return b"" if self.ended else bytes(self._file.read(most) or b"")
        except Exception as failure:
            self.failure = failure
            return b""

    def chunks(self, size: int) -> Iterator[bytes]:
        self.started = True
        return iter(lambda: self.read(size), b"")

    def wait(self) -> None:
        """Ends the reading, once any read that has begun is over."""
        with self._lock:
            self.ended = True


def _binary(name: str, file: object, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"{name} is a {type(file).__name__}, not a path or a binary file object.")
    return file  # type: ignore[return-value]


@contextlib.asynccontextmanager
async def _whole_or_absent(waiter: Waiter, path: Path) -> AsyncIterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    if path.exists() and not path.is_file():  # A pipe or a device, which must stay what it is.
        with await waiter.block(lambda: path.open("wb")) as stream:
            yield stream
        return
    path = path.resolve()
    descriptor, name = tempfile.mkstemp(".partial", ".attnd-", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            await waiter.block(os.fsync, descriptor)
        Path(name).replace(path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    await waiter.block(_sync_folder, path.parent)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
