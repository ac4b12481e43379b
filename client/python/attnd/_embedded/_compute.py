"""Hands a call's tensors to the library: in place if it can use them so, or else as copies."""

from __future__ import annotations

import sys
from typing import Any

from attnd._core import _arrays
from attnd._core._executor import Answer
from attnd._core._work import INDICES, Operand, Work
from attnd._embedded import _dlpack, _memory, _strides
from attnd._embedded._engines import SharedEngine
from attnd.buffer import BufferTensor
from attnd.v1 import attention_service_pb2 as pb

_MESSAGES: dict[str, Any] = {
    "Forward": (pb.ForwardRequest, pb.ForwardResponse),
    "Backward": (pb.BackwardRequest, pb.BackwardResponse),
    "Step": (pb.StepRequest, pb.StepResponse),
}


class Computation:
    """`run` may be called in another thread. The rest need the caller's stream and modes."""

    __slots__ = (
        "_copies",
        "_inputs",
        "_kept",
        "_request",
        "_results",
        "_shared",
        "_stream",
        "_tensors",
        "_work",
        "waits",
    )

    def __init__(self, shared: SharedEngine, work: Work) -> None:
        self._shared, self._work, self._request = shared, work, work.head
        self._inputs: list[bytes] = []
        self._results: list[bytes] = []
        self._kept: list[object] = []  # What those point to.
        self._tensors: dict[str, Any] = {}
        self._copies: list[tuple[Any, Any]] = []
        self._stream: int | None = None
        self.waits = shared.gpu < 0
        """Whether `run` waits for the kernels."""
        for x in work.inputs.values():
            self._add_input(x)
        kind = work.kind if work.results else None
        for x in work.results:
            self._add_result(
                x, _arrays.empty(x.dtype, x.shape, kind) if x.value is None else x.value
            )

    def run(self) -> bytes:
        arguments = self._work.method, self._request, self._inputs, self._results, self._stream or 0
        return _memory.with_room(self._shared.engine.compute, *arguments)

    def answer(self, reply: bytes) -> Answer:
        for target, source in self._copies:
            _arrays.copy(target, source)
        for x in self._work.results:
            if x.value is not None:
                _arrays.note_write(x.value)
        response = _MESSAGES[self._work.method][1].FromString(reply)
        versions = response.versions if self._work.method == "Step" else ()
        return Answer(self._tensors, response.times, "embedded", versions)

    def _add_input(self, x: Operand) -> None:
        if type(array := x.value) is BufferTensor:
            place = {"buffer_id": array.buffer.id, "offset": array.offset}
            field = {x.name: {"dtype": x.dtype, "shape": x.shape, "buffer": place}}
            is_own = x.name in _MESSAGES[self._work.method][0].DESCRIPTOR.fields_by_name
            self._add_fields(field if is_own else {"inputs": field})
            return
        address, gpu = _arrays.locate(array)
        if not address and (view := _strides.locate(self._work, x, self._shared.gpu)):
            self._inputs.append(self._describe(x, array, view[0], gpu, view[1]))
            return
        if not address or gpu not in (-1, self._shared.gpu):
            _arrays.copy(array := self._usable_like(x, array), x.value)
            address, gpu = _arrays.locate(array)
        self._inputs.append(self._describe(x, array, address, gpu))

    def _add_result(self, x: Operand, target: Any) -> None:
        self._tensors[x.name] = array = target
        if type(target) is BufferTensor:
            self._add_fields(
                {"into": {x.name: {"buffer_id": target.buffer.id, "offset": target.offset}}}
            )
            return
        address, gpu = _arrays.locate(array)
        if not address or gpu not in (-1, self._shared.gpu):
            self._copies.append((target, array := self._usable_like(x, target)))
            address, gpu = _arrays.locate(array)
        self._results.append(self._describe(x, array, address, gpu))

    def _add_fields(self, fields: dict[str, Any]) -> None:
        self._request += _MESSAGES[self._work.method][0](**fields).SerializeToString()
        self.waits = True

    def _usable_like(self, x: Operand, array: Any) -> Any:
        if (gpu := self._shared.gpu) >= 0 and _arrays.gpu_of(array) >= 0:
            return _arrays.empty(x.dtype, x.shape, sys.modules["torch"].device("cuda", gpu))
        return _arrays.plain_like(array)

    def _describe(
        self, x: Operand, array: Any, address: int, gpu: int, strides: _arrays.Shape = ()
    ) -> bytes:
        if gpu < 0:
            self.waits |= x.name not in INDICES
        elif self._stream is None:
            # As Triton does. torch.cuda.current_stream takes as long as a kernel's launch.
            self._stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu)
        form = _dlpack.form_of(x.name, x.dtype, x.shape, gpu, strides)
        self._kept += form, array
        return form.at(address)
