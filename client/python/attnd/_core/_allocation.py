"""Makes buffers for a client's caller, and the tensors and mapped arrays that own one each."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from attnd._core import _arrays
from attnd._core._arrays import AnyArray, Device, DType, Kind
from attnd._core._executor import Executor, encode_ttl
from attnd._core._work import check_destination
from attnd.buffer import BaseBuffer, BufferTensor, Location
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2

_B = TypeVar("_B", bound=BaseBuffer)
_LOCATIONS = {"device": buffer_pb2.LOCATION_DEVICE, "host": buffer_pb2.LOCATION_HOST}


async def create_buffer(
    executor: Executor, cls: type[_B], size: int, location: Location, ttl: float | None
) -> _B:
    if location not in _LOCATIONS:
        raise ValueError(f"location is {location!r}, but must be 'device' or 'host'.")
    request = pb.CreateBufferRequest(
        size=operator.index(size), location=_LOCATIONS[location], ttl=encode_ttl(ttl)
    )
    message = await executor.create_buffer(request)
    try:
        buffer = cls(executor, message)
        if ttl is None:
            executor.upkeep.hold_buffer(buffer, message)
    except BaseException:  # An interrupt.
        executor.upkeep.tie(message, None)
        raise
    return buffer


async def allocate(
    executor: Executor,
    cls: type[BaseBuffer],
    shape: int | Sequence[int],
    dtype: DType,
    location: Location,
    kind: Kind,
) -> BufferTensor[Any]:
    element, sizes = _arrays.data_type("The tensor", dtype), _arrays.as_shape(shape)
    size = max(1, _arrays.size_of(element, sizes))
    buffer = await create_buffer(executor, cls, size, location, None)
    executor.upkeep.tie(buffer._message, buffer)
    return BufferTensor(buffer, 0, element, sizes, kind)


async def upload(
    executor: Executor,
    cls: type[BaseBuffer],
    x: AnyArray,
    location: Location,
    into: BufferTensor[Any] | None,
) -> BufferTensor[Any]:
    x = _arrays.adopt("The tensor", x)
    dtype = _arrays.check("The tensor", x)
    if into is None:
        into = await allocate(executor, cls, x.shape, x.dtype, location, _arrays.kind_of(x))
    else:
        check_destination("into", _in_buffer("into", into), dtype, tuple(x.shape))
    await into.buffer._write(x, into.offset)
    return into


async def download(tensor: BufferTensor[Any], into: AnyArray | None) -> Any:
    _in_buffer("The tensor", tensor)
    if into is None:
        into = _arrays.empty(tensor._data_type, tensor.shape, tensor._kind)
    else:
        _arrays.check("into", into)
        check_destination("into", into, tensor._data_type, tensor.shape)
    await tensor.buffer._read_into(into, tensor.offset)
    return into


async def empty(
    executor: Executor, shape: int | Sequence[int], dtype: DType, device: Device | None
) -> Any:
    element, sizes = _arrays.data_type("The tensor", dtype), _arrays.as_shape(shape)
    kind = _arrays.kind_for(dtype, device)
    array = await executor.mapped_array(element, sizes, kind)
    return _arrays.empty(element, sizes, kind) if array is None else array


async def empty_like(executor: Executor, x: AnyArray) -> Any:
    if not _arrays.is_array(x):
        raise TypeError(f"x is a {type(x).__name__}, not a NumPy array or a PyTorch tensor.")
    return await empty(executor, x.shape, x.dtype, _arrays.kind_of(x))


def _in_buffer(name: str, x: object) -> BufferTensor[Any]:
    if not isinstance(x, BufferTensor):
        raise TypeError(f"{name} is a {type(x).__name__}, not a BufferTensor.")
    return x
