"""What an attention call returns."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Generic

from attnd import _arrays, _wire
from attnd._arrays import Array
from attnd.times import StageTimes
from attnd.v1.attention_service_pb2 import ForwardResponse, StepResponse


@dataclass(frozen=True, eq=False)
class Result(Generic[Array]):
    """`out` and `lse` are of the same kind as the call's `q`, and on its device."""

    out: Array
    """[batch, queries, heads, value dim], of q's type."""
    lse: Array | None
    """float32 [batch, queries, heads], with `return_lse=True`."""
    times: StageTimes


def read_result(
    response: ForwardResponse | StepResponse, payloads: _wire.Payloads, q: Array, started: float
) -> Result[Array]:
    """`started` is the value of `time.perf_counter` when the call began."""
    outputs = response.outputs
    out = _arrays.decode(outputs.out, payloads.get("out"), like=q)
    lse = None
    if outputs.HasField("lse"):
        lse = _arrays.decode(outputs.lse, payloads.get("lse"), like=q)
    return Result(out, lse, StageTimes.from_proto(response.times, time.perf_counter() - started))
