"""Makes buffers for a client's caller, and the tensors and mapped arrays that own one each."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from attnd import _arrays
from attnd._arrays import AnyArray, Device, DType, Kind, Shape
from attnd._peer import Peer
from attnd._transport import Transport, is_full
from attnd._work import check_destination
from attnd.buffer import BaseBuffer, BufferTensor, Location
from attnd.errors import ResourceExhaustedError
from attnd.v1 import buffer_pb2
from attnd.v1.tensor_pb2 import DataType

_B = TypeVar("_B", bound=BaseBuffer)
_LOCATIONS = {"device": buffer_pb2.LOCATION_DEVICE, "host": buffer_pb2.LOCATION_HOST}


async def create_buffer(
    transport: Transport, cls: type[_B], size: int, location: Location, ttl: float | None
) -> _B:
    if location not in _LOCATIONS:
        raise ValueError(f"location is {location!r}, but must be 'device' or 'host'.")
    arguments = (operator.index(size), _LOCATIONS[location], ttl)
    buffer = cls(transport, await transport.with_peer("", Transport.create_buffer, *arguments))
    if ttl is None:
        transport.keeper.hold_buffer(buffer, buffer._message)
    return buffer


async def allocate(
    transport: Transport,
    cls: type[BaseBuffer],
    shape: int | Sequence[int],
    dtype: DType,
    location: Location,
    kind: Kind,
) -> BufferTensor[Any]:
    element, sizes = _arrays.data_type("The tensor", dtype), _arrays.as_shape(shape)
    size = max(1, _arrays.size_of(element, sizes))
    buffer = await create_buffer(transport, cls, size, location, None)
    _tie(transport, buffer._message, buffer)
    return BufferTensor(buffer, 0, element, sizes, kind)


async def upload(
    transport: Transport,
    cls: type[BaseBuffer],
    x: AnyArray,
    location: Location,
    into: BufferTensor[Any] | None,
) -> BufferTensor[Any]:
    dtype = _arrays.check("The tensor", x)
    if into is None:
        into = await allocate(transport, cls, x.shape, x.dtype, location, _arrays.kind_of(x))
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
    transport: Transport, shape: int | Sequence[int], dtype: DType, device: Device | None
) -> Any:
    element, sizes = _arrays.data_type("The tensor", dtype), _arrays.as_shape(shape)
    kind = _arrays.kind_for(dtype, device)
    array = await transport.with_peer("", _mapped_array, element, sizes, kind)
    return _arrays.empty(element, sizes, kind) if array is None else array


async def empty_like(transport: Transport, x: AnyArray) -> Any:
    if not _arrays.is_array(x):
        raise TypeError(f"x is a {type(x).__name__}, not a NumPy array or a PyTorch tensor.")
    return await empty(transport, x.shape, x.dtype, _arrays.kind_of(x))


async def _mapped_array(
    transport: Transport, peer: Peer, dtype: DataType, shape: Shape, kind: Kind
) -> AnyArray | None:
    like = _arrays.empty(dtype, (0,), kind)
    size, gpu = _arrays.size_of(dtype, shape), _arrays.gpu_in(kind)
    on_host = kind == _arrays.on_host(kind)
    if not size or not ("shared_memory" in peer.paths if on_host else peer.shares_gpu(gpu)):
        return None
    try:
        location = _LOCATIONS["host" if on_host else "device"]
        buffer = await transport.create_buffer(peer, size, location, None)
    except ResourceExhaustedError as problem:
        if is_full(problem):
            return None
        raise
    mapped = None
    try:
        mapped = await transport.map(peer, buffer, gpu)
    finally:
        _tie(transport, buffer, mapped.memory if mapped else None)
    if mapped is None:
        return None
    peer.regions.add(buffer, mapped.memory)
    array: AnyArray = _arrays.view(mapped.array[:size], like, shape)
    return array


def _tie(transport: Transport, buffer: buffer_pb2.Buffer, owner: object | None) -> None:
    """Makes the buffer last for as long as `owner` does."""
    transport.keeper.own(buffer.id)
    if owner is None:
        transport.keeper.drop(buffer.id)
    else:
        transport.keeper.hold_buffer(owner, buffer)
        weakref.finalize(owner, transport.keeper.drop, buffer.id).atexit = False


def _in_buffer(name: str, x: object) -> BufferTensor[Any]:
    if not isinstance(x, BufferTensor):
        raise TypeError(f"{name} is a {type(x).__name__}, not a BufferTensor.")
    return x
