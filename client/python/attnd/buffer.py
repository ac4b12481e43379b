"""Bytes that stay in the server between calls, and the tensors that lie in them."""

from __future__ import annotations

import contextlib
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeAlias, cast

import numpy as np
from typing_extensions import Self

from attnd._core import _arrays
from attnd._core._arrays import AnyArray, Array, DType, Kind, Shape
from attnd._core._executor import Call, Executor, replica_of
from attnd._core._waiting import finish
from attnd.errors import AttndError, NotFoundError
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2
from attnd.v1.tensor_pb2 import DataType

Location: TypeAlias = Literal["device", "host"]
Data: TypeAlias = "bytes | bytearray | memoryview | AnyArray"


class BufferTensor(Generic[Array]):
    """A tensor in a buffer: any input of any call, or with `into` any result. It holds no values.

    `Client.download` gives them, in the kind of array that was uploaded, or else in the kind that
    its type was named in. As a call's `q`, it gets results of that kind too.
    """

    __slots__ = ("_data_type", "_kind", "buffer", "offset", "shape")

    def __init__(
        self, buffer: BaseBuffer, offset: int, dtype: DataType, shape: Shape, kind: Kind
    ) -> None:
        buffer._check_range(offset, _arrays.size_of(dtype, shape))
        self.buffer, self.offset, self.shape = buffer, offset, shape
        self._data_type, self._kind = dtype, kind

    @property
    def dtype(self) -> str:
        """Such as "bfloat16"."""
        return _arrays.NAMES[self._data_type]

    @property
    def nbytes(self) -> int:
        return _arrays.size_of(self._data_type, self.shape)

    def __repr__(self) -> str:
        place = f"{self.offset} in {self.buffer.id}"
        return f"<attnd.BufferTensor {self.dtype} {list(self.shape)} at {place}>"


class SavedTensor:
    """A `BufferTensor` as it was in a forward call, for that call's backward pass."""

    def __init__(self, tensor: BufferTensor[Any]) -> None:
        self.value: BufferTensor[Any] | AnyArray | None = tensor
        """The tensor. Once that is overwritten, a copy if it `is_needed`, and else None."""
        self.is_needed = True
        saved = tensor.buffer._saved
        saved.add(weakref.ref(self, saved.discard))

    async def before_write(self, offset: int, size: int) -> None:
        x = self.value
        if (
            type(x) is not BufferTensor
            or offset >= x.offset + x.nbytes
            or x.offset >= offset + size
        ):
            return
        copy = None
        if self.is_needed:
            copy = _arrays.empty(x._data_type, x.shape, sys.modules["torch"].device("cpu"))
            await x.buffer._read_into(copy, x.offset)
        self.value = copy


class BaseBuffer:
    """What the buffers of both clients share. `size` is in bytes, and `ttl` in seconds."""

    def __init__(self, executor: Executor, message: buffer_pb2.Buffer) -> None:
        self._executor, self._message = executor, message
        self.id, self.size = message.id, message.size
        on_host = message.location == buffer_pb2.LOCATION_HOST
        self.location: Location = "host" if on_host else "device"
        self.ttl = message.ttl.ToNanoseconds() / 1e9
        self._unanswered: dict[int, None] = {}
        """The ids of calls that got no answer, and may yet write to it."""
        self._saved: set[weakref.ref[SavedTensor]] = set()

    def tensor(
        self, shape: int | Sequence[int], dtype: DType, offset: int = 0
    ) -> BufferTensor[Any]:
        """The bytes from `offset` on, as a tensor. `dtype` is a name, or NumPy's or PyTorch's."""
        return BufferTensor(
            self,
            operator.index(offset),
            _arrays.data_type("The tensor", dtype),
            _arrays.as_shape(shape),
            _arrays.kind_for(dtype),
        )

    def __repr__(self) -> str:
        return f"<attnd.Buffer {self.id}: {self.size} bytes of {self.location} memory>"

    def _check_range(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise ValueError(
                f"{size} bytes at the offset {offset} don't lie in {self.id}, of {self.size} bytes."
            )

    async def _write(self, data: Data, offset: int) -> None:
        data = _arrays.adopt("data", data)
        array = data if _arrays.is_array(data) else np.frombuffer(cast(bytes, data), np.uint8)
        # Checked here, or the first chunks would be written before the last was refused.
        self._check_range(offset, array.nbytes)
        await self._before_write(offset, array.nbytes)
        if array.nbytes:
            await self._executor.write_buffer(self, offset, array)

    async def _before_write(self, offset: int, size: int) -> None:
        for reference in self._saved.copy():
            if (saved := reference()) is not None:
                await saved.before_write(offset, size)

    async def _read(self, offset: int, size: int | None) -> bytearray:
        size = max(0, self.size - offset) if size is None else size
        self._check_range(offset, size)
        data = bytearray(size)
        await self._read_into(np.frombuffer(data, np.uint8), offset)
        return data

    async def _read_into(self, array: AnyArray, offset: int) -> None:
        self._check_range(offset, array.nbytes)
        if array.nbytes:
            await self._executor.read_buffer(self, offset, array)
        _arrays.note_write(array)

    async def _renew(self) -> None:
        await self._call("WriteBuffer", pb.WriteBufferRequest(buffer_id=self.id))

    async def _delete(self, *, after_failure: bool = False) -> None:
        # Don't hide a first failure behind its consequence. The buffer will expire.
        with contextlib.suppress(AttndError if after_failure else NotFoundError):
            await self._call(
                "DeleteBuffer",
                pb.DeleteBufferRequest(buffer_ids=[self.id]),
                retry=not after_failure,
            )

    async def _call(self, method: str, request: Any, *, retry: bool = True) -> None:
        response = getattr(pb, f"{method}Response")
        await self._executor.call(
            Call(method, request, response, lambda _: None, replica_of(self.id)), retry=retry
        )


class Buffer(BaseBuffer):
    """It starts as zeros. Leaving its `with` block deletes it. Threads may share one.

    It expires once no call has named it for `ttl` seconds. If it was given none, that time starts
    only when this handle is collected or its client is closed.
    """

    def write(self, data: Data, offset: int = 0) -> None:
        """Writes bytes, or an array's elements in row-major order."""
        finish(self._write(data, offset))

    def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        """By default, all from `offset` on."""
        return finish(self._read(offset, size))

    def renew(self) -> None:
        """Puts off the buffer's expiry, as any use of it does."""
        finish(self._renew())

    def delete(self) -> None:
        """Frees the buffer's memory. It is no error if the buffer is gone already."""
        finish(self._delete())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        finish(self._delete(after_failure=exception is not None))
