"""Protobuf framing that keeps tensor bytes out of Protobuf.

A generated message copies a payload three times on its way out, and as often on its way in. So a
request is a list of parts, which are views of the caller's memory and the few bytes that frame
them, and is joined once. From a reply the payloads are cut out as views, and Protobuf parses the
rest. On the wire these are ordinary messages.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from attnd.v1.tensor_pb2 import Tensor

Parts = list[bytes | memoryview]
Payloads = dict[str, memoryview]
"""The `data` of a message's tensors, by the name of the tensor's field."""

_M = TypeVar("_M", bound=Message)
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


@functools.lru_cache(maxsize=256)
def frame(number: int, size: int) -> bytes:
    """What comes before `size` bytes in the field `number`."""
    varints = bytearray()
    for value in (number << 3 | _DELIMITED, size):
        while value >= 0x80:
            varints.append(value & 0x7F | 0x80)
            value >>= 7
        varints.append(value)
    return bytes(varints)


def nest(number: int, parts: Parts) -> Parts:
    """`parts` as the contents of the field `number`."""
    return [frame(number, sum(map(len, parts))), *parts]


def parse(cls: type[_M], data: bytes) -> tuple[_M, Payloads]:
    """The message with no `data` in its tensors, and views of what was there."""
    payloads: Payloads = {}
    return cls.FromString(_cut(memoryview(data), cls.DESCRIPTOR, "", payloads)), payloads


def values(message: memoryview, number: int) -> list[memoryview]:
    """Each string, bytes or message in the field `number`."""
    return [value for found, _, value in _fields(message) if found == number and value is not None]


def _cut(message: memoryview, descriptor: Any, name: str, payloads: Payloads) -> bytes:
    kept: Parts = []
    leads = _leads_to_data(descriptor)
    for number, whole, value in _fields(message):
        field = leads.get(number)
        if field is None or value is None:
            kept.append(whole)
        elif descriptor is Tensor.DESCRIPTOR:
            payloads[name] = value
        else:
            kept += nest(number, [_cut(value, field.message_type, field.name, payloads)])
    return b"".join(kept)


@functools.cache
def _leads_to_data(descriptor: Any) -> dict[int, Any]:
    """The fields, by number, that are a tensor's data or have one inside."""
    if descriptor is Tensor.DESCRIPTOR:
        return {Tensor.DATA_FIELD_NUMBER: descriptor.fields_by_name["data"]}
    fields = descriptor.fields
    return {x.number: x for x in fields if x.message_type and _leads_to_data(x.message_type)}


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, all its bytes, and its contents if it is length-delimited."""
    start = 0
    while start < len(message):
        tag, end = _read_varint(message, start)
        kind, value = tag & 7, None
        if kind == _DELIMITED:
            size, end = _read_varint(message, end)
            value, end = message[end : end + size], end + size
        elif kind == _VARINT:
            end = _read_varint(message, end)[1]
        elif kind in (_FIXED64, _FIXED32):
            end += 8 if kind == _FIXED64 else 4
        else:
            raise DecodeError(f"The reply has a field of the unknown wire type {kind}.")
        if end > len(message):
            raise DecodeError("The reply ends in the middle of a field.")
        yield tag >> 3, message[start:end], value
        start = end


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise DecodeError("The reply ends in the middle of a number.")
