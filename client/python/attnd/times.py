"""Where the time of a call went."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnd.v1 import attention_service_pb2


class StageTimes(NamedTuple):
    """In seconds. The copies and the kernel are those of the whole batch that the call was in.

    `total` is all its time in the server. `round_trip` is what the caller waited, which adds the
    client and the executor.
    """

    receive: float
    queue: float
    copy_in: float
    kernel: float
    copy_out: float
    total: float
    round_trip: float

    @staticmethod
    def from_proto(message: attention_service_pb2.StageTimes, round_trip: float) -> StageTimes:
        return StageTimes(
            message.receive_seconds,
            message.queue_seconds,
            message.copy_in_seconds,
            message.kernel_seconds,
            message.copy_out_seconds,
            message.total_seconds,
            round_trip,
        )


def format_times(times: Sequence[StageTimes]) -> str:
    """A table of each stage's mean, median and 99th percentile, in milliseconds."""
    if not times:
        raise ValueError("There are no times to format.")
    rows = [f"{'stage (ms)':<12}{'mean':>10}{'p50':>10}{'p99':>10}"]
    for stage, samples in zip(StageTimes._fields, 1e3 * np.array(times).T, strict=True):
        figures = (samples.mean(), *np.percentile(samples, [50, 99]))
        rows.append(f"{stage.replace('_', ' '):<12}" + "".join(f"{x:>10.3f}" for x in figures))
    return "\n".join(rows)
