"""A call's tensors to the bytes of its request, and its reply's bytes to tensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import grpc

from attnd import errors
from attnd._core import _arrays, _wire
from attnd._core._arrays import Shape
from attnd._core._work import Operand, Work
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1.buffer_pb2 import BufferRange, Destinations
from attnd.v1.tensor_pb2 import DataType, Tensor

Places: TypeAlias = Mapping[Operand, tuple[str, int]]
"""The buffer and offset of each tensor that isn't inline."""

_REQUESTS: dict[str, Any] = {
    "Forward": pb.ForwardRequest,
    "Backward": pb.BackwardRequest,
    "Step": pb.StepRequest,
}
_RESPONSES: dict[str, Any] = {
    "Forward": pb.ForwardResponse,
    "Backward": pb.BackwardResponse,
    "Step": pb.StepResponse,
}
_NUMBERS = {
    name: {field.name: field.number for field in cls.DESCRIPTOR.fields}
    for name, cls in (_REQUESTS | {"Inputs": pb.Inputs}).items()
}
# Up to here, Protobuf's copies of a reply take less time than going round them in Python.
_QUICK_PARSE_BYTES = 256 << 10
_MAX_MESSAGE_BYTES = 2**31 - 1


def encode(
    work: Work, places: Places, call_id: int = 0, on_host: Mapping[Operand, Any] | None = None
) -> _wire.Parts:
    """Each input goes in the request's field of its name, or else in that of its `inputs`.

    `on_host` has any copies of inputs that are to be sent in their stead.
    """
    numbers = _NUMBERS[work.method]
    request: _wire.Parts = [work.head]
    inside: _wire.Parts = []
    for name, x in work.inputs.items():
        if name in numbers:
            parts, number = request, numbers[name]
        else:
            parts, number = inside, _NUMBERS["Inputs"][name]
        if x in places:
            parts.append(_reference(number, x.dtype, x.shape, *places[x]))
        else:
            data = _arrays.to_bytes(on_host.get(x, x.value) if on_host else x.value)
            parts += (_before_data(number, x.dtype, x.shape), data)
    if inside:
        request += _wire.nest(numbers["inputs"], inside)
    if places and (into := [x for x in work.results if x in places]):
        destinations: _wire.Parts = [_destination(x.name, *places[x]) for x in into]
        if call_id:
            destinations.append(Destinations(call_id=call_id).SerializeToString())
        request += _wire.nest(numbers["into"], destinations)
    return request


def for_stream(step: _wire.Parts) -> _wire.Parts:
    return _wire.nest(pb.StreamStepsRequest.STEP_FIELD_NUMBER, step)


def join(request: _wire.Parts) -> bytes:
    if (size := sum(map(len, request))) > _MAX_MESSAGE_BYTES:
        raise errors.ResourceExhaustedError(
            f"The request has {size} bytes, but a message holds less than 2 GiB. "
            "Connect with a faster path than 'inline', or split the call.",
            grpc.StatusCode.RESOURCE_EXHAUSTED,
        )
    return b"".join(request)


def parse(method: str, reply: bytes, *, streamed: bool) -> tuple[Any, _wire.Payloads]:
    """The method's response, and any `data` that was cut out of it. Raises a stream's refusal."""
    cls = pb.StreamStepsResponse if streamed else _RESPONSES[method]
    payloads: _wire.Payloads
    if len(reply) <= _QUICK_PARSE_BYTES:
        response, payloads = cls.FromString(reply), {}
    else:
        response, payloads = _wire.parse(cls, reply)
    if not streamed:
        return response, payloads
    if response.HasField("refusal"):
        raise errors.from_refusal(response.refusal)
    return response.step, payloads


def decode(work: Work, x: Operand, response: Any, payloads: _wire.Payloads) -> Any:
    """A result that came inline."""
    holder = response.gradients if work.method == "Backward" else response.outputs
    data = payloads.get(x.name) or getattr(holder, x.name).data
    if x.value is None:
        return _arrays.from_bytes(data, x.dtype, x.shape, work.kind)
    kind = _arrays.on_host(_arrays.kind_of(x.value))
    _arrays.copy(x.value, _arrays.from_bytes(data, x.dtype, x.shape, kind))
    return x.value


@functools.lru_cache(maxsize=1024)
def _before_data(number: int, dtype: DataType, shape: Shape) -> bytes:
    size = _arrays.size_of(dtype, shape)
    header = Tensor(dtype=dtype, shape=shape).SerializeToString()
    header += _wire.frame(Tensor.DATA_FIELD_NUMBER, size)
    return _wire.frame(number, len(header) + size) + header


@functools.lru_cache(maxsize=1024)
def _reference(number: int, dtype: DataType, shape: Shape, buffer_id: str, offset: int) -> bytes:
    place = BufferRange(buffer_id=buffer_id, offset=offset)
    tensor = Tensor(dtype=dtype, shape=shape, buffer=place).SerializeToString()
    return _wire.frame(number, len(tensor)) + tensor


@functools.lru_cache(maxsize=1024)
def _destination(name: str, buffer_id: str, offset: int) -> bytes:
    fields: dict[str, Any] = {name: BufferRange(buffer_id=buffer_id, offset=offset)}
    return Destinations(**fields).SerializeToString()
