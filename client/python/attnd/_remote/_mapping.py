"""Buffers mapped into this process, and which of them an array lies in."""

from __future__ import annotations

import bisect
import ctypes
import functools
import mmap
import os
import threading
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnd._remote import _cuda, _local
from attnd._remote._cuda import DeviceMemory
from attnd.v1 import buffer_pb2

_MAP_FAILED = c_void_p(-1).value
_MREMAP_MAYMOVE_FIXED = 3


class HostMemory:
    """Mapped for as long as this object lives, which an array made of it sees to.

    Python's own `mmap` would keep a file descriptor open for each.
    """

    gpu = -1
    shared = True
    pinned = False

    def __init__(self, descriptor: int, size: int, *, populate: bool) -> None:
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
        self.address, self.size = _map(size, flags, descriptor), size
        weakref.finalize(self, _libc().munmap, self.address, size).atexit = False

    def pin(self, gpu: int) -> None:
        """So that GPUs copy it at full speed. It is unpinned just before it is unmapped."""
        self.pinned = True
        _cuda.pin(self, self.address, self.size, gpu)

    def unshare(self) -> None:
        """Puts private memory, with the same bytes, at the same address."""
        self.shared = False
        private = _map(self.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        ctypes.memmove(private, self.address, self.size)
        moved = _libc().mremap(private, self.size, self.size, _MREMAP_MAYMOVE_FIXED, self.address)
        if moved == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), "Can't take a mapped array back from the server")

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": data}

    def as_bytes(self) -> Any:
        return np.asarray(self)


Memory: TypeAlias = HostMemory | DeviceMemory


class Mapped(NamedTuple):
    memory: Memory
    array: Any
    """All its bytes, as uint8: a NumPy array, or a PyTorch tensor on the GPU."""


def map_buffer(
    endpoint: _local.Endpoint, buffer: buffer_pb2.Buffer, gpu: int, populate: bool = True
) -> Mapped:
    """Blocks. `gpu` is -1 for a host buffer. Raises OSError if this process can't map it."""
    descriptor = endpoint.descriptor(buffer.id)
    try:
        memory: Memory
        if gpu < 0:
            memory = HostMemory(descriptor, buffer.reserved_bytes, populate=populate)
        else:
            memory = DeviceMemory(descriptor, buffer.reserved_bytes, gpu)
        return Mapped(memory, memory.as_bytes())
    except RuntimeError as problem:  # PyTorch's.
        raise OSError(str(problem)) from problem
    finally:
        os.close(descriptor)


class Region(NamedTuple):
    start: int
    end: int
    buffer_id: str
    gpu: int
    memory: weakref.ref[Memory]

    def is_shared(self) -> bool:
        """Once it is unmapped, its addresses may be anybody's."""
        return (memory := self.memory()) is not None and memory.shared


class Regions:
    """The mapped buffers that the caller's arrays live in. Thread-safe.

    Hosts and GPUs share one address space, so an address names at most one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Replaced as a whole, so that `find` needs no lock.
        self._sorted: tuple[list[int], list[Region]] = ([], [])

    def __bool__(self) -> bool:
        return bool(self._sorted[0])

    def add(self, buffer: buffer_pb2.Buffer, memory: Memory) -> None:
        start = memory.address
        self._change(
            [Region(start, start + buffer.size, buffer.id, memory.gpu, weakref.ref(memory))]
        )

    def remove(self, buffer_id: str) -> None:
        self._change([], without=buffer_id)

    def find(self, address: int, size: int) -> Region | None:
        starts, regions = self._sorted
        if (index := bisect.bisect_right(starts, address)) == 0:
            return None
        region = regions[index - 1]
        return region if address + size <= region.end and region.is_shared() else None

    def _change(self, added: list[Region], without: str = "") -> None:
        with self._lock:
            kept = [x for x in self._sorted[1] if x.memory() and x.buffer_id != without]
            regions = sorted(kept + added, key=lambda x: x.start)
            self._sorted = ([x.start for x in regions], regions)


def _map(size: int, flags: int, descriptor: int) -> int:
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), "Can't map a buffer")
    return int(address)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
    libc.mmap.restype = c_void_p
    libc.mremap.argtypes = (c_void_p, c_size_t, c_size_t, c_int, c_void_p)
    libc.mremap.restype = c_void_p
    libc.munmap.argtypes = (c_void_p, c_size_t)
    return libc
