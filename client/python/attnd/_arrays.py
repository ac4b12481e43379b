"""NumPy arrays and PyTorch tensors to and from the wire, bit for bit.

PyTorch is never imported here: whoever holds one of its tensors has done that already.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np
import numpy.typing as npt

from attnd import _wire
from attnd.v1 import tensor_pb2
from attnd.v1.tensor_pb2 import DataType, Tensor

if TYPE_CHECKING:
    import torch

AnyArray: TypeAlias = "npt.NDArray[Any] | torch.Tensor"
Indices: TypeAlias = "AnyArray | Sequence[Any]"
DType: TypeAlias = "str | type | np.dtype[Any] | torch.dtype"
Array = TypeVar("Array", bound=AnyArray)

NAMES = {
    tensor_pb2.DATA_TYPE_FLOAT32: "float32",
    tensor_pb2.DATA_TYPE_FLOAT16: "float16",
    tensor_pb2.DATA_TYPE_BFLOAT16: "bfloat16",
    tensor_pb2.DATA_TYPE_INT32: "int32",
    tensor_pb2.DATA_TYPE_BOOL: "bool",
}
_DATA_TYPES = {name: value for value, name in NAMES.items()}


@functools.lru_cache(maxsize=256)
def data_type(what: str, dtype: DType) -> DataType:
    name = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else str(dtype)
    name = name.removeprefix("torch.")
    if name not in _DATA_TYPES:
        raise TypeError(
            f"{what} has the type {name}. attnd computes in float32, float16 or bfloat16, and "
            "takes masks as bool: convert it to one of those."
        )
    return _DATA_TYPES[name]


def encode_fields(message: Any, **arrays: AnyArray | None) -> _wire.Parts:
    """The arrays as the `Tensor` fields of those names in the class `message`."""
    fields = message.DESCRIPTOR.fields_by_name
    parts: _wire.Parts = []
    for name, x in arrays.items():
        if x is not None:
            parts += _wire.nest(fields[name].number, _encode(name, x))
    return parts


def decode(tensor: Tensor, data: memoryview | None, like: Array) -> Array:
    """A writable array of the same kind as `like`, and on its device."""
    name, shape = NAMES[tensor.dtype], tuple(tensor.shape)
    if not _is_torch(like):
        array = np.empty(shape, name)
        _numpy_bytes(array)[:] = data or b""
        return cast(Array, array)
    torch = sys.modules["torch"]
    result = torch.empty(shape, dtype=getattr(torch, name), device="cpu")
    _torch_bytes(result)[:] = data or b""
    return cast(Array, result.to(like.device))


def as_int32(name: str, indices: Indices | None) -> npt.NDArray[np.int32] | None:
    """Offsets are often lists, or int64, the default of NumPy and PyTorch."""
    if indices is None:
        return None
    given = np.asarray(indices.numpy(force=True) if _is_torch(indices) else indices)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"{name} has the type {given.dtype}, but must hold integers.")
    narrowed = given.astype(np.int32)
    if not np.array_equal(narrowed, given):
        raise ValueError(f"{name} holds {given[narrowed != given][0]}, which doesn't fit int32.")
    return narrowed


def _is_torch(x: object) -> TypeGuard[torch.Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def _encode(name: str, x: AnyArray) -> _wire.Parts:
    """A contiguous array in host memory isn't copied."""
    if isinstance(x, np.ndarray):
        dtype = data_type(name, x.dtype)
        little_endian = x.dtype.newbyteorder("<") if x.dtype.byteorder == ">" else None
        data = _numpy_bytes(np.ascontiguousarray(x, little_endian))
    elif _is_torch(x):
        dtype = data_type(name, x.dtype)
        if x.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires a gradient, but autograd cannot follow this call. Make it under "
                "torch.no_grad(), or detach the tensor, and get gradients from Client.backward."
            )
        data = _torch_bytes(x.detach().resolve_neg().contiguous().cpu())
    else:
        raise TypeError(f"{name} is a {type(x).__name__}, not a NumPy array or a PyTorch tensor.")
    return [_header(dtype, x.shape), *_wire.nest(Tensor.DATA_FIELD_NUMBER, [data])]


@functools.lru_cache(maxsize=256)
def _header(dtype: DataType, shape: tuple[int, ...]) -> bytes:
    return Tensor(dtype=dtype, shape=shape).SerializeToString()


def _numpy_bytes(contiguous: npt.NDArray[Any]) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data


def _torch_bytes(contiguous: torch.Tensor) -> memoryview:
    # With one element or none, a contiguous tensor may have any stride, but view() wants 1.
    flat = contiguous.as_strided((contiguous.numel(),), (1,))
    return flat.view(sys.modules["torch"].uint8).numpy().data
