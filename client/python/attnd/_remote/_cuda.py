"""What PyTorch lacks of the CUDA driver, above all mapping a device buffer into this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
_ALLOCATION_TYPE_PINNED = 1
_LOCATION_TYPE_DEVICE = 1
_ACCESS_READ_WRITE = 3
_PINNED_FOR_ALL_GPUS = 1
_UUID_BYTES = 16


class _AccessDescription(ctypes.Structure):
    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


def find_gpu(uuid: str) -> int:
    """The index that PyTorch has for that GPU, or -1."""
    torch = sys.modules.get("torch")
    if not uuid or torch is None or not torch.cuda.is_available():
        return -1
    return _indices().get(uuid, -1)


def pin(owner: object, address: int, size: int, gpu: int) -> None:
    """Pins host memory for as long as `owner` lives, if the driver will. Blocks."""
    with contextlib.suppress(OSError), _current(gpu), contextlib.ExitStack() as undo:
        _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), _PINNED_FOR_ALL_GPUS)
        undo.callback(_call, "cuMemHostUnregister", c_void_p(address))
        weakref.finalize(owner, _unmap, gpu, os.getpid(), undo.pop_all()).atexit = False


class DeviceMemory:
    """Mapped for as long as this object lives, which a tensor made of it sees to."""

    shared = True

    def __init__(self, descriptor: int, size: int, gpu: int) -> None:
        """Raises OSError if the driver refuses."""
        handle, address, length = c_uint64(), c_uint64(), c_size_t(size)
        with _current(gpu), contextlib.ExitStack() as undo:
            _call(
                "cuMemImportFromShareableHandle",
                byref(handle),
                c_void_p(descriptor),
                _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            )
            try:
                zero = c_uint64(0)
                _call("cuMemAddressReserve", byref(address), length, c_size_t(0), zero, zero)
                undo.callback(_call, "cuMemAddressFree", address, length)
                _call("cuMemMap", address, length, c_size_t(0), handle, zero)
                undo.callback(_call, "cuMemUnmap", address, length)
                _allow_access(address, length, gpu)
            finally:
                _call("cuMemRelease", handle)  # The mapping holds the memory.
            weakref.finalize(self, _unmap, gpu, os.getpid(), undo.pop_all()).atexit = False
        self.address, self.size, self.gpu = address.value, size, gpu

    def unshare(self) -> None:
        """Puts private memory, with the same bytes, at the same address."""
        self.shared = False
        kept = self.as_bytes().cpu()
        handle, address, length = c_uint64(), c_uint64(self.address), c_size_t(self.size)
        properties = _AllocationProperties(
            _ALLOCATION_TYPE_PINNED, 0, _LOCATION_TYPE_DEVICE, self.gpu
        )
        with _current(self.gpu):
            _call("cuCtxSynchronize")  # Queued kernels may still use the memory.
            _call("cuMemCreate", byref(handle), length, byref(properties), c_uint64(0))
            try:
                _call("cuMemUnmap", address, length)
                _call("cuMemMap", address, length, c_size_t(0), handle, c_uint64(0))
                _allow_access(address, length, self.gpu)
            finally:
                _call("cuMemRelease", handle)
            _call("cuMemcpyHtoD_v2", address, c_void_p(kept.data_ptr()), length)
            _call("cuCtxSynchronize")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 2, "typestr": "|u1", "shape": (self.size,), "data": data}

    def as_bytes(self) -> Any:
        torch = sys.modules["torch"]
        tensor = torch.as_tensor(self, device=torch.device("cuda", self.gpu))
        if tensor.data_ptr() != self.address:
            raise OSError("PyTorch copied the mapped buffer.")
        return tensor


def _allow_access(address: c_uint64, length: c_size_t, gpu: int) -> None:
    access = _AccessDescription(_LOCATION_TYPE_DEVICE, gpu, _ACCESS_READ_WRITE)
    _call("cuMemSetAccess", address, length, byref(access), c_size_t(1))


def _unmap(gpu: int, owner: int, steps: contextlib.ExitStack) -> None:
    if os.getpid() != owner:
        return  # A forked child can't use the driver.
    with contextlib.suppress(OSError), _current(gpu), steps:
        _call("cuCtxSynchronize")  # Queued kernels may still use the memory.


@contextlib.contextmanager
def _current(gpu: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def _primary_context(gpu: int) -> c_void_p:
    """The context that PyTorch uses."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(gpu))
    return context


@functools.cache
def _indices() -> dict[str, int]:
    """Each visible GPU's index, by UUID. The driver numbers them as PyTorch does."""
    indices, count = {}, c_int()
    with contextlib.suppress(OSError):
        _call("cuInit", 0)
        _call("cuDeviceGetCount", byref(count))
        for gpu in range(count.value):
            uuid = ctypes.create_string_buffer(_UUID_BYTES)
            _call("cuDeviceGetUuid_v2", uuid, _device(gpu))
            indices[uuid.raw.hex()] = gpu
    return indices


def _device(gpu: int) -> c_int:
    device = c_int()
    _call("cuDeviceGet", byref(device), gpu)
    return device


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    function = getattr(_driver(), name, None)
    if function is None:
        raise OSError(f"The CUDA driver is too old to have {name}.")
    if status := function(*arguments):
        raise OSError(f"{name} failed with the CUDA error {status}.")
