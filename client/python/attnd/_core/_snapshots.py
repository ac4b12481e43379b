"""Streams sessions to files and back, for either client.

Files block, so a transfer does too, and an asyncio client runs it in another thread.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import secrets
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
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
        return await write_whole(
            executor.waiter, [target], lambda files: export(executor, request, files[0])
        )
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
    except errors.AttndError:
        await executor.waiter.block(reader.wait)  # The caller gets its file with no read under way.
        if reader.failures:
            raise reader.failures.pop() from None
        raise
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
        self.failures: list[Exception] = []

    def read(self, most: int) -> bytes:
        try:
            with self._lock:
                return b"" if self.ended else bytes(self._file.read(most) or b"")
        except Exception as failure:
            self.failures.append(failure)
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


async def write_whole(
    waiter: Waiter, targets: Sequence[File], write: Callable[[list[File]], Awaitable[int]]
) -> int:
    """Gives `write` a file for each target. No path is replaced until all are on the disk.

    This is no context manager, since Ctrl-C can land between one's code and its `with` block.
    """
    files: list[File] = []
    opened: list[IO[bytes]] = []
    partials: dict[str, str] = {}  # The path that each temporary file is to replace.
    try:
        for target in targets:
            if not isinstance(target, str | os.PathLike):
                files.append(target)
                continue
            if (path := Path(target)).exists() and not path.is_file():
                # A pipe or a device must stay what it is.
                opened.append(await waiter.block(lambda x: x.open("wb"), path))
            else:
                path = path.resolve()
                name = str(path.with_name(f".attnd-{secrets.token_hex(8)}.partial"))
                partials[name] = str(path)  # First, so that no interrupt can lose the file's name.
                private = functools.partial(os.open, mode=0o600)
                opened.append(open(name, "xb", opener=private))  # noqa: SIM115
            files.append(opened[-1])
        size = await write(files)
        for file in opened:
            file.flush()
            if file.name in partials:
                await waiter.block(os.fsync, file.fileno())
            file.close()
        # This loop runs in C, so no interrupt leaves some paths old and others new.
        list(map(os.replace, partials, partials.values()))
    except BaseException:
        for name in partials:
            with contextlib.suppress(OSError):
                Path(name).unlink()
        for file in opened:
            with contextlib.suppress(OSError):
                file.close()
        raise
    for folder in {Path(x).parent for x in partials}:
        await waiter.block(_sync_folder, folder)
    return size


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
