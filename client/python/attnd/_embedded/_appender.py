"""The library's attnd_appender, for PyTorch's tensors."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import weakref
from typing import TYPE_CHECKING, Any

from attnd._core import _arrays, _deadline
from attnd._core._executor import Appender
from attnd._core._work import Work
from attnd._embedded import _dlpack, _library
from attnd._embedded._engines import SharedEngine

if TYPE_CHECKING:
    from attnd._embedded._executor import EmbeddedExecutor


def takes(shared: SharedEngine, work: Work) -> bool:
    """Whether the step's tensors are PyTorch's, on the engine's device."""
    return all(
        _arrays.is_torch(x.value)
        and _arrays.locate(x.value)[0]
        and _arrays.gpu_of(x.value) == shared.gpu
        for x in work.inputs.values()
    )


class EmbeddedAppender(Appender):
    path = "embedded"

    def __init__(self, executor: EmbeddedExecutor, shared: SharedEngine, work: Work) -> None:
        self._executor, self._engine, self._is_open = executor, shared.engine, True
        operands = [*work.inputs.values(), *work.results]
        forms = [_dlpack.form_of(x.name, x.dtype, x.shape, shared.gpu) for x in operands]
        # Their addresses are never read, but mustn't be null.
        tensors, inputs = [form.at(1) for form in forms], len(work.inputs)
        self._handle = shared.engine.new_appender(work.head, tensors[:inputs], tensors[inputs:])
        self._library = _library.load()
        weakref.finalize(self, self._library.attnd_free_appender, self._handle).atexit = False
        self._pack = struct.Struct(f"{len(operands)}P").pack
        self._address_of = sys.modules["torch"].Tensor.data_ptr
        self._stream: Any = int
        if shared.gpu >= 0:
            raw_stream = sys.modules["torch"]._C._cuda_getCurrentRawStream
            self._stream = functools.partial(raw_stream, shared.gpu)

    def append(self, *tensors: Any) -> bool:
        if not self._is_open or self._executor.closed or _deadline.is_limited():
            return False
        addresses = self._pack(*map(self._address_of, tensors))
        return self._engine.append(self._handle, addresses, self._stream())

    def appended(self, entry: int) -> tuple[int, int]:
        steps = self._library.attnd_appended(self._handle, entry, version := ctypes.c_uint64())
        return steps, version.value

    def close(self) -> None:
        self._is_open = False
