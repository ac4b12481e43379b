"""NumPy arrays and PyTorch tensors to and from bytes, bit for bit.

PyTorch is never imported here: whoever holds one of its tensors has done that already.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import operator
import sys
import types
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
import numpy.typing as npt

from attnd._core import _foreign
from attnd.v1 import tensor_pb2
from attnd.v1.tensor_pb2 import DataType

if TYPE_CHECKING:
    import torch

AnyArray: TypeAlias = "npt.NDArray[Any] | torch.Tensor"
DType: TypeAlias = "str | type | np.dtype[Any] | torch.dtype"
Device: TypeAlias = "str | torch.device"
Kind: TypeAlias = "torch.device | None"
"""What sort of array: a PyTorch tensor on that device, or with None a NumPy array."""
Shape: TypeAlias = tuple[int, ...]
Array = TypeVar("Array", bound=AnyArray)

NAMES = {
    tensor_pb2.DATA_TYPE_FLOAT32: "float32",
    tensor_pb2.DATA_TYPE_FLOAT16: "float16",
    tensor_pb2.DATA_TYPE_BFLOAT16: "bfloat16",
    tensor_pb2.DATA_TYPE_INT32: "int32",
    tensor_pb2.DATA_TYPE_BOOL: "bool",
}
_DATA_TYPES = {name: value for value, name in NAMES.items()}
_ELEMENT_BYTES = {
    tensor_pb2.DATA_TYPE_FLOAT32: 4,
    tensor_pb2.DATA_TYPE_FLOAT16: 2,
    tensor_pb2.DATA_TYPE_BFLOAT16: 2,
    tensor_pb2.DATA_TYPE_INT32: 4,
    tensor_pb2.DATA_TYPE_BOOL: 1,
}
# Up to here, copying a PyTorch tensor's bytes takes less time than making a view of them.
_QUICK_COPY_BYTES = 64 << 10
# NumPy's search for a common byte can take exponential time. It then gives up, and says yes.
_MOST_OVERLAP_WORK = 1 << 20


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


@functools.lru_cache(maxsize=1024)
def size_of(dtype: DataType, shape: Shape) -> int:
    return _ELEMENT_BYTES[dtype] * math.prod(shape)


def as_shape(shape: int | Sequence[int]) -> Shape:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape is {sizes}, but no size may be negative.")
    return sizes


def is_torch(x: object) -> TypeGuard[torch.Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: object) -> TypeGuard[AnyArray]:
    return isinstance(x, np.ndarray) or is_torch(x)


def adopt(name: str, x: Any) -> Any:
    """Another library's array as a view that is NumPy's or PyTorch's. Anything else as it is."""
    if is_array(x) or not hasattr(x, "__dlpack__"):
        return x
    array, is_bfloat = _foreign.view(name, x)
    return array.view(_numpy_type(tensor_pb2.DATA_TYPE_BFLOAT16)) if is_bfloat else array


def kind_of(x: AnyArray) -> Kind:
    return None if isinstance(x, np.ndarray) else x.device


def kind_for(dtype: DType, device: Device | None = None) -> Kind:
    """PyTorch's for one of its types or for any device, and else NumPy's."""
    torch = sys.modules.get("torch")
    if device is None and not (torch and isinstance(dtype, torch.dtype)):
        return None
    if torch is None:
        raise ValueError(f"device is {device!r}, which asks for a PyTorch tensor. Import torch.")
    kind: Kind = torch.empty(0, device="cpu" if device is None else device).device
    return kind


def check(name: str, x: object) -> DataType:
    """The type of `x`, if it is an array that a call can take."""
    if isinstance(x, np.ndarray):
        return data_type(name, x.dtype)
    if not is_torch(x):
        raise TypeError(f"{name} is a {type(x).__name__}, not a NumPy array or a PyTorch tensor.")
    if x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise NotImplementedError(
            f"{name} requires a gradient, but autograd follows only the inputs of the blocking "
            "client's forward. Train with that, or make this call under torch.no_grad()."
        )
    return data_type(name, x.dtype)


def check_writable(name: str, x: AnyArray) -> None:
    if isinstance(x, np.ndarray):
        writable = x.flags.writeable
    else:
        writable = x.is_contiguous() or all(
            stride or size < 2 for size, stride in zip(x.shape, x.stride(), strict=True)
        )
    if not writable:
        raise ValueError(f"{name} is read-only or broadcast, so it can't take a result.")


def as_int32(name: str, indices: AnyArray | Sequence[Any]) -> npt.NDArray[np.int32]:
    """Offsets are often lists, or int64, the default of NumPy and PyTorch."""
    indices = adopt(name, indices)
    given = np.asarray(indices.numpy(force=True) if is_torch(indices) else indices)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"{name} has the type {given.dtype}, but must hold integers.")
    narrowed = given.astype(np.int32)
    if not np.array_equal(narrowed, given):
        raise ValueError(f"{name} holds {given[narrowed != given][0]}, which doesn't fit int32.")
    return narrowed


def address_of(x: AnyArray) -> int:
    """Where its bytes are, if they lie just as they would on the wire, or else 0."""
    if isinstance(x, np.ndarray):
        return x.ctypes.data if x.flags.c_contiguous and x.dtype.byteorder != ">" else 0
    # A subclass's memory need not be what its values are.
    plain = type(x) is sys.modules["torch"].Tensor and x.is_contiguous() and not x.is_neg()
    return x.data_ptr() if plain else 0


def locate(x: AnyArray) -> tuple[int, int]:
    """`address_of` and `gpu_of`, but with the address 0 on any other kind of device."""
    if isinstance(x, np.ndarray) or x.is_cpu:
        return address_of(x), -1
    return address_of(x) if x.is_cuda else 0, x.get_device()


def may_overlap(x: object, y: object) -> bool:
    """Whether both are arrays, and some byte lies between the first and last of each."""
    if not (is_array(x) and is_array(y) and x.nbytes and y.nbytes):
        return False
    (x_start, x_end), (y_start, y_end) = _bounds(x), _bounds(y)
    return x_start < y_end and y_start < x_end


def overlap(x: object, y: object) -> bool:
    """Whether both are arrays with a byte in common, which interleaved views of one have not."""
    search: Any = np.may_share_memory  # Its stub allows no limit on the work.
    return may_overlap(x, y) and search(_outline(x), _outline(y), _MOST_OVERLAP_WORK)


def is_plain(x: AnyArray) -> bool:
    """Whether its bytes lie in host memory just as they would on the wire."""
    return (isinstance(x, np.ndarray) or x.is_cpu) and address_of(x) != 0


def plain_like(x: AnyArray) -> AnyArray:
    if isinstance(x, np.ndarray):
        return np.empty(x.shape, _little_endian(x.dtype))
    tensor: AnyArray = sys.modules["torch"].empty(x.shape, dtype=x.dtype, device="cpu")
    return tensor


def to_bytes(x: AnyArray) -> bytes | memoryview:
    """A large, contiguous array in host memory isn't copied."""
    if isinstance(x, np.ndarray):
        return memory_of(np.ascontiguousarray(x, _little_endian(x.dtype)))
    if (size := x.nbytes) > _QUICK_COPY_BYTES or not x.is_cpu or not (address := address_of(x)):
        return memory_of(x.detach().resolve_neg().contiguous().cpu())
    return ctypes.string_at(address, size)


def from_bytes(data: bytes | memoryview, dtype: DataType, shape: Shape, kind: Kind) -> AnyArray:
    """A new, writable array, of at least one axis."""
    if kind is None:
        array = np.empty(shape, _numpy_type(dtype))
        memory_of(array)[:] = data
        return array
    cpu = _cpu()
    tensor: torch.Tensor = sys.modules["torch"].empty(*shape, dtype=_torch_type(dtype), device=cpu)
    if type(data) is bytes and len(data) == tensor.nbytes:
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    else:
        memory_of(tensor)[:] = data
    return tensor if kind == cpu else tensor.to(kind)


def memory_of(contiguous: AnyArray) -> memoryview:
    """A view of the bytes of an array in host memory."""
    if isinstance(contiguous, np.ndarray):
        return np.asarray(contiguous).reshape(-1).view(np.uint8).data
    # With one element or none, a contiguous tensor may have any stride, but view() wants 1.
    flat = contiguous.detach().as_strided((contiguous.numel(),), (1,))
    return flat.view(sys.modules["torch"].uint8).numpy().data


def on_host(kind: Kind) -> Kind:
    return None if kind is None else _cpu()


def empty(dtype: DataType, shape: Shape, kind: Kind) -> AnyArray:
    if kind is None:
        return np.empty(shape, _numpy_type(dtype))
    tensor: AnyArray = sys.modules["torch"].empty(shape, dtype=_torch_type(dtype), device=kind)
    return tensor


def view(memory: Any, like: AnyArray, shape: Sequence[int]) -> Any:
    """An array over these uint8, of the library and the type of `like`."""
    if isinstance(like, np.ndarray):
        return memory.view(_little_endian(like.dtype)).reshape(shape)
    if isinstance(memory, np.ndarray):
        memory = sys.modules["torch"].from_numpy(memory)
    return memory.view(like.dtype).view(shape).detach()


def copy(target: Any, source: Any) -> None:
    """Between arrays of one library, type and shape. On a GPU it may still be under way."""
    if isinstance(target, np.ndarray):
        np.copyto(target, source)
    else:
        # This may be another thread than the caller's, without its modes.
        with sys.modules["torch"].inference_mode():
            target.copy_(source)


def note_write(x: object) -> None:
    """Lets autograd know that a tensor, which it may have saved, was changed behind its back."""
    if is_torch(x) and not x.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(x)


def gpu_of(x: object) -> int:
    """The index of the CUDA device that holds `x`, or -1."""
    return x.get_device() if is_torch(x) and x.is_cuda else -1


def gpu_in(kind: Kind) -> int:
    return kind.index if kind is not None and kind.type == "cuda" else -1


def streams(arrays: Iterable[object]) -> list[torch.cuda.Stream]:
    """This thread's current stream on each CUDA device that holds one of these."""
    return [sys.modules["torch"].cuda.current_stream(i) for i in set(map(gpu_of, arrays)) if i >= 0]


def _bounds(x: AnyArray) -> tuple[int, int]:
    if isinstance(x, np.ndarray):
        first, strides = x.ctypes.data, list(x.strides)
    else:
        first, strides = x.data_ptr(), [stride * x.itemsize for stride in x.stride()]
    spans = [(size - 1) * stride for size, stride in zip(x.shape, strides, strict=True)]
    below, above = sum(min(0, span) for span in spans), sum(max(0, span) for span in spans)
    return first + below, first + above + x.itemsize


def _outline(x: Any) -> npt.NDArray[Any]:
    """A NumPy array with the addresses of `x`. They may be a GPU's, so it must never be read."""
    if isinstance(x, np.ndarray):
        return x
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"<u{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype


@functools.cache
def _cpu() -> Kind:
    kind: Kind = sys.modules["torch"].device("cpu")
    return kind


@functools.cache
def _torch_type(dtype: DataType) -> Any:
    return getattr(sys.modules["torch"], NAMES[dtype])


@functools.cache
def _numpy_type(dtype: DataType) -> np.dtype[Any]:
    if dtype == tensor_pb2.DATA_TYPE_BFLOAT16:
        try:
            importlib.import_module("ml_dtypes")
        except ImportError:
            raise TypeError("NumPy has no bfloat16. Install ml_dtypes, or use PyTorch's.") from None
    return np.dtype(NAMES[dtype])
