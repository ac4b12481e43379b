"""What an attention call returns."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Generic

from attnd import _arrays, _wire
from attnd._arrays import Array
from attnd.times import StageTimes
from attnd.v1.attention_service_pb2 import BackwardResponse, ForwardResponse, StepResponse


@dataclass(frozen=True, eq=False)
class Result(Generic[Array]):
    """The tensors are of the same kind as the call's `q`, and on its device."""

    out: Array
    """[batch, queries, heads, value dim], of q's type. A recurrent one has v's heads."""
    lse: Array | None
    """float32 [batch, queries, heads], with `return_lse=True`."""
    state: Array | None
    """float32 [sequences, value heads, dim, value dim], with `return_state=True`."""
    times: StageTimes


@dataclass(frozen=True, eq=False)
class Gradients(Generic[Array]):
    """One for each such input of the call, of its type and shape. Their kind and device are q's."""

    d_q: Array
    d_k: Array
    d_v: Array
    d_gate: Array | None
    d_g: Array | None
    d_beta: Array | None
    d_initial_state: Array | None
    times: StageTimes


def read_result(
    response: ForwardResponse | StepResponse, payloads: _wire.Payloads, q: Array, started: float
) -> Result[Array]:
    """`started` is the value of `time.perf_counter` when the call began."""
    tensors = _read_tensors(response.outputs, payloads, q)
    return Result(**tensors, times=read_times(response, started))


def read_gradients(
    response: BackwardResponse, payloads: _wire.Payloads, q: Array, started: float
) -> Gradients[Array]:
    tensors = _read_tensors(response.gradients, payloads, q)
    return Gradients(**tensors, times=read_times(response, started))


def read_times(
    response: ForwardResponse | BackwardResponse | StepResponse, started: float
) -> StageTimes:
    return StageTimes.from_proto(response.times, time.perf_counter() - started)


def _read_tensors(message: Any, payloads: _wire.Payloads, like: Array) -> dict[str, Any]:
    tensors: dict[str, Any] = dict.fromkeys(message.DESCRIPTOR.fields_by_name)
    for field, tensor in message.ListFields():
        tensors[field.name] = _arrays.decode(tensor, payloads.get(field.name), like)
    return tensors
