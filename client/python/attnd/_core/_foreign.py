"""Other libraries' arrays, such as JAX's and CuPy's, seen through DLPack with no copy."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any

import numpy as np

# DLPack's device types for host memory: plain, and pinned by CUDA or ROCm.
_ON_HOST = (1, 3, 11)
_UNSIGNED, _BFLOAT = 1, 4
# Where the code of the type lies, in the struct that a capsule of each name holds.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view(name: str, x: Any) -> tuple[Any, bool]:
    """A NumPy array over host memory, and else a PyTorch tensor.

    The flag says that the array's uint16 are the bits of bfloat16, which NumPy can't import.
    """
    try:
        if x.__dlpack_device__()[0] not in _ON_HOST:
            return importlib.import_module("torch").from_dlpack(x), False
        bits = _BfloatAsBits(x)
        return np.from_dlpack(bits), bits.is_bfloat
    except (AttributeError, BufferError, ImportError, RuntimeError, TypeError) as problem:
        raise TypeError(
            f"{name} is a {type(x).__name__} that attnd can't read through DLPack: {problem}. It "
            "must hold its values on one device, and one on a GPU needs PyTorch installed."
        ) from problem


class _BfloatAsBits:
    def __init__(self, array: Any) -> None:
        self._array, self.is_bfloat = array, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _name_of(capsule)
        code = ctypes.c_uint8.from_address(_address_in(capsule, name) + _TYPE_CODE_OFFSETS[name])
        if code.value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()
