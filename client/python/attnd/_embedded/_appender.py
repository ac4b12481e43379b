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
from attnd._embedded import _dlpack, _library, _strides
from attnd._embedded._engines import SharedEngine

if TYPE_CHECKING:
    from attnd._embedded._executor import EmbeddedExecutor


def forms_of(shared: SharedEngine, work: Work) -> list[_dlpack.Form] | None:
    """The DLPack forms of a step's PyTorch inputs and results, if the engine uses them in place."""
    forms, gpu = [], shared.gpu
    for x in work.inputs.values():
        if not _arrays.is_torch(x.value) or _arrays.gpu_of(x.value) != gpu:
            return None
        view = (0, ()) if _arrays.locate(x.value)[0] else _strides.locate(work, x, gpu)
        if view is None:
            return None
        forms.append(_dlpack.form_of(x.name, x.dtype, x.shape, gpu, view[1]))
    return forms + [_dlpack.form_of(x.name, x.dtype, x.shape, gpu) for x in work.results]


class EmbeddedAppender(Appender):
    path = "embedded"

    def __init__(
        self,
        executor: EmbeddedExecutor,
        shared: SharedEngine,
        work: Work,
        forms: list[_dlpack.Form],
    ) -> None:
        self._executor, self._engine, self._is_open = executor, shared.engine, True
        # Their addresses are never read, but must be aligned and not null.
        tensors, inputs = [form.at(_strides.ALIGNMENT) for form in forms], len(work.inputs)
        self._handle = shared.engine.new_appender(work.head, tensors[:inputs], tensors[inputs:])
        self._library = _library.load()
        weakref.finalize(self, self._library.attnd_free_appender, self._handle).atexit = False
        self._pack = struct.Struct(f"{len(forms)}P").pack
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
