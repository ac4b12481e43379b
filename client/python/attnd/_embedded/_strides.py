"""Views that the kernels can read where they lie, though they aren't contiguous."""

from __future__ import annotations

import functools
import sys

import numpy as np

from attnd._core import _arrays
from attnd._core._arrays import Shape
from attnd._core._work import Operand, Work
from attnd._embedded import _dlpack, _library
from attnd.operators import RECURRENT
from attnd.v1.tensor_pb2 import DataType

ALIGNMENT = 256  # The library asks for no more of an address.
_PACKED_ONLY = frozenset({*RECURRENT, "neighborhood"})


def locate(work: Work, x: Operand, gpu: int) -> tuple[int, Shape] | None:
    """An input's address, and its strides in elements, if an engine on `gpu` can follow them."""
    array = x.value
    if (
        work.kind_of_op in _PACKED_ONLY
        or _arrays.gpu_of(array) != gpu
        or not (isinstance(array, np.ndarray) or array.is_cpu or array.is_cuda)
    ):
        return None
    if isinstance(array, np.ndarray):
        if array.dtype.byteorder == ">" or any(n % array.itemsize for n in array.strides):
            return None
        address, strides = array.ctypes.data, tuple(n // array.itemsize for n in array.strides)
    elif type(array) is sys.modules["torch"].Tensor and not array.is_neg():
        address, strides = array.data_ptr(), array.stride()
    else:
        return None
    is_usable = address and _are_usable(x.name, x.dtype, x.shape, strides, address % ALIGNMENT)
    return (address, strides) if is_usable else None


@functools.lru_cache(maxsize=1024)
def _are_usable(name: str, dtype: DataType, shape: Shape, strides: Shape, offset: int) -> bool:
    form = _dlpack.form_of(name, dtype, shape, -1, strides)
    return bool(_library.load().attnd_can_read(form.at(ALIGNMENT + offset)))
