"""Describes arrays to the library, as the attnd_tensor of embedded/c.h."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import NamedTuple

from attnd._core._arrays import Shape
from attnd.v1 import tensor_pb2
from attnd.v1.tensor_pb2 import DataType

_CPU, _CUDA = 1, 2
# DLPack's code and bits.
_TYPES = {
    tensor_pb2.DATA_TYPE_FLOAT32: (2, 32),
    tensor_pb2.DATA_TYPE_FLOAT16: (2, 16),
    tensor_pb2.DATA_TYPE_BFLOAT16: (4, 16),
    tensor_pb2.DATA_TYPE_INT32: (0, 32),
    tensor_pb2.DATA_TYPE_BOOL: (6, 8),
}
_POINTER = struct.Struct("P")
# A DLTensor after its data: the device, ndim, the type, the shape, the strides and the offset.
_REST = struct.Struct("iiiBBHPPQ")


class Form(NamedTuple):
    """All of an attnd_tensor but its data. It must outlive those that `at` makes."""

    before_data: bytes
    after_data: bytes
    pointed_to: object

    def at(self, address: int) -> bytes:
        return self.before_data + _POINTER.pack(address) + self.after_data


@functools.lru_cache(maxsize=1024)
def form_of(name: str, dtype: DataType, shape: Shape, gpu: int, strides: Shape = ()) -> Form:
    """`gpu` is -1 for host memory. With no `strides` it is contiguous."""
    text = ctypes.create_string_buffer(name.encode())
    sizes, steps = ((ctypes.c_int64 * len(x))(*x) for x in (shape, strides))
    addresses = ctypes.addressof(sizes), ctypes.addressof(steps) if strides else 0
    device = (_CPU, 0) if gpu < 0 else (_CUDA, gpu)
    rest = _REST.pack(*device, len(shape), *_TYPES[dtype], 1, *addresses, 0)
    return Form(_POINTER.pack(ctypes.addressof(text)), rest, (text, sizes, steps))
