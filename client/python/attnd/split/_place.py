"""How far a layer of a split session has come, over all the parts that hold it."""

from __future__ import annotations

from collections.abc import Sequence

import grpc

from attnd._steps import _Cursor
from attnd.errors import FailedPreconditionError
from attnd.info import LayerInfo
from attnd.layer import Layer
from attnd.operators import Hierarchical
from attnd.split import _heads
from attnd.v1 import session_pb2


class Place(_Cursor):
    """If it is `torn`, the parts agree up to its `length`, and may hold anything beyond."""

    __slots__ = ("index", "replaceable_from", "replacing", "sinks_differ", "spec", "torn")

    def __init__(self, index: int, held: Sequence[session_pb2.Layer], groups: int) -> None:
        newest = max(held, key=lambda x: x.serial)
        super().__init__(newest)
        self.index, self.spec = index, _heads.resize(Layer.from_proto(newest.spec), groups)
        self.previous_start = min(x.previous_start for x in held)
        # A part that took an append has forgotten where the step before began, even if undone.
        self.replaceable_from = max(x.previous_start for x in held)
        self.replacing = self.sinks_differ = False
        self.torn = len({(x.serial, x.length) for x in held}) > 1
        if self.torn:  # The last client stopped in mid-call.
            self.truncate(min(self.replaceable_from, *(x.length for x in held)))

    def truncate(self, length: int) -> None:
        super().truncate(length)
        self.replaceable_from = min(self.replaceable_from, length)
        self.sinks_differ &= length > 0

    def tear(self, position: int, moved_sinks: bool) -> None:
        """After a step at `position` that some parts may have taken."""
        self.torn, self.replaceable_from = True, position
        self.replacing |= position < self.length
        self.sinks_differ |= moved_sinks
        self.truncate(position)

    def describe(self, held: Sequence[session_pb2.Layer]) -> LayerInfo:
        earliest = max(x.earliest for x in held)
        return LayerInfo(self.spec, self.length, self.previous_start, self.serial, earliest)

    def check_replaceable(self) -> None:
        if self.previous_start < self.replaceable_from:
            raise _unfit(
                f"An append to layer {self.index} failed, but may have reached a server, so the "
                "step before it can't be replaced. Send the append again.",
                "WRONG_POSITION",
            )

    def check_complete(self) -> None:
        if self.replacing:
            raise _unfit(
                f"A replacement in layer {self.index} failed, and the step that it was to replace "
                f"is gone. Send it again, or truncate the layer to {self.length}.",
                "IN_DOUBT",
            )

    def check_sinks(self) -> None:
        if self.sinks_differ:
            raise _unfit(
                f"The last sink_k of layer {self.index} may have reached only some servers. Send a "
                "step with sink_k first.",
                "SINKS_INCOMPLETE",
            )

    def check_truncation(self, length: int, earliest: int) -> None:
        """What any part would refuse, before another has done it."""
        if length < 0:
            raise ValueError(f"length is {length}, but must not be negative.")
        op = self.spec.op
        reachable = length in (earliest, self.length) or (
            not self.recurrent and earliest < length < self.length
        )
        if not reachable:
            raise _unfit(
                f"Layer {self.index} cannot be truncated to {length} tokens, only to {earliest} "
                f"{'or' if self.recurrent else 'up to'} {self.length}.",
                "CANNOT_TRUNCATE",
                earliest=str(earliest),
                length=str(self.length),
            )
        if isinstance(op, Hierarchical) and length % op.frame_tokens:
            raise ValueError(
                f"length is {length}, but layer {self.index} keeps whole frames of "
                f"{op.frame_tokens} tokens."
            )


def _unfit(message: str, reason: str, **metadata: str) -> FailedPreconditionError:
    return FailedPreconditionError(message, grpc.StatusCode.FAILED_PRECONDITION, reason, metadata)
