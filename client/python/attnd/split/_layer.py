"""How far a layer of a split session has come, over all the parts that hold it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from attnd._core._steps import ResultShape
from attnd.errors import unfit
from attnd.info import LayerInfo
from attnd.layer import Layer
from attnd.operators import Hierarchical
from attnd.split import _heads
from attnd.v1 import session_pb2

# A step that stores tokens takes the next serial, and one with only `sink_k` skips one. Nothing
# else that a server says of a layer tells the latter from a replacement by as many tokens.
_SINKS_ONLY_STRIDE = 2


@dataclass(frozen=True, slots=True)
class SplitLayer:
    index: int
    spec: Layer
    shape: ResultShape
    length: int
    previous_start: int
    serial: int
    versions: Mapping[int, int]
    """By server, the last that was heard of."""
    replaceable_from: int
    """A part that took an append has forgotten where the step before began, even if undone."""
    torn: bool = False
    """If so the parts agree up to `length`, and may hold anything beyond."""
    found_torn: bool = False
    """The layer was torn when it was resumed, perhaps by a step that is still under way."""
    replacing: bool = False
    sinks_differ: bool = False
    diverged: bool = False
    """A crash took some parts back to a checkpoint, so they may differ from the first token on."""

    @staticmethod
    def of(index: int, held: Mapping[int, session_pb2.Layer], groups: int) -> SplitLayer:
        """`held` is what each server that has a part of the layer says of it."""
        parts = held.values()
        newest = max(parts, key=lambda x: x.serial)
        place = SplitLayer(
            index,
            _heads.resize(Layer.from_proto(newest.spec), groups),
            ResultShape.of(newest.spec),
            newest.length,
            min(x.previous_start for x in parts),
            newest.serial,
            {server: x.version for server, x in held.items()},
            max(x.previous_start for x in parts),
            sinks_differ=len({x.sink_stamp for x in parts}) > 1,
        )
        if _hold_same_tokens(parts):
            return place
        if any(x.recovered for x in parts):
            if not _are_one_change_apart(parts):
                return replace(place.cut_back(0), found_torn=True, diverged=True)
            kept = min(newest.previous_start, *(x.length for x in parts))
            return replace(place.cut_back(kept), found_torn=True)
        # A client is in mid-call or stopped there, or two were writing at once.
        agreed = min(place.replaceable_from, *(x.length for x in parts))
        return replace(place.cut_back(agreed), found_torn=True)

    def cut_back(self, length: int) -> SplitLayer:
        """With each part yet to be truncated to `length`."""
        return replace(
            self,
            torn=True,
            length=length,
            previous_start=min(self.previous_start, length),
            replaceable_from=min(self.replaceable_from, length),
            sinks_differ=self.sinks_differ and length > 0,
        )

    def next_serial(self, position: int, tokens: int, moves_sinks: bool) -> int:
        """The serial that the parts have once they take such a step."""
        if tokens > 0 or position != self.length:
            return self.serial + 1
        return self.serial + (_SINKS_ONLY_STRIDE if moves_sinks else 0)

    def in_step(self, serial: int, position: int, moves_sinks: bool) -> SplitLayer:
        """While the next step is on its way, so that only some parts may have taken it."""
        return replace(
            self,
            serial=serial,
            replaceable_from=position,
            replacing=self.replacing or position < self.length,
            sinks_differ=self.sinks_differ or moves_sinks,
        ).cut_back(position)

    def stepped(
        self, serial: int, position: int, tokens: int, versions: Mapping[int, int]
    ) -> SplitLayer:
        """Once every part has taken the next step."""
        moved = tokens > 0 or position != self.length
        return replace(
            self,
            length=position + tokens,
            previous_start=position if moved else self.previous_start,
            serial=serial,
            versions=versions,
            replacing=False,
            sinks_differ=False,
        )

    def describe(self, held: Mapping[int, session_pb2.Layer]) -> LayerInfo:
        earliest = max(x.earliest for x in held.values())
        info = LayerInfo(self.spec, self.length, self.previous_start, self.serial, earliest)
        return replace(info, recovered=any(x.recovered for x in held.values()))

    def check_writer(self, held: Mapping[int, session_pb2.Layer]) -> None:
        if any(x.version != self.versions[server] for server, x in held.items()):
            raise unfit(
                "WRONG_VERSION",
                f"Another writer has changed layer {self.index}. Resume the session to go on from "
                "there.",
                length=str(min(x.length for x in held.values())),
            )

    def check_readable(self) -> None:
        """Only a write may mend another writer's tear, since that writer may still be at work."""
        if self.found_torn:
            raise unfit(
                "WRONG_VERSION",
                f"Another writer was in mid-step in layer {self.index}. If it is still running, "
                f"resume the session again. If it has stopped, call truncate({self.length}, "
                f"[{self.index}]) to drop its unfinished step.",
                length=str(self.length),
            )

    def check_not_diverged(self) -> None:
        if self.diverged:
            raise unfit(
                "RECOVERED",
                f"After a crash, the servers hold layer {self.index} as it was at different times. "
                "Truncate it to 0, or start a new session.",
            )

    def check_replaceable(self) -> None:
        self.check_not_diverged()
        if self.previous_start < self.replaceable_from:
            raise unfit(
                "WRONG_POSITION",
                f"An append to layer {self.index} failed, but may have reached a server, so the "
                "step before it can't be replaced. Send the append again.",
            )

    def check_complete(self) -> None:
        self.check_not_diverged()
        if self.replacing:
            raise unfit(
                "IN_DOUBT",
                f"A replacement in layer {self.index} failed, and the step that it was to replace "
                f"is gone. Send it again, or truncate the layer to {self.length}.",
            )

    def check_sinks(self) -> None:
        if self.sinks_differ:
            raise unfit(
                "SINKS_INCOMPLETE",
                f"The last sink_k of layer {self.index} may have reached only some servers. Send a "
                "step with sink_k first.",
            )

    def check_truncation(self, length: int, earliest: int) -> None:
        """What any part would refuse, before another has done it."""
        if length < 0:
            raise ValueError(f"length is {length}, but must not be negative.")
        op = self.spec.op
        reachable = length in (earliest, self.length) or (
            not self.shape.recurrent and earliest < length < self.length
        )
        if not reachable:
            raise unfit(
                "CANNOT_TRUNCATE",
                f"Layer {self.index} cannot be truncated to {length} tokens, only to {earliest} "
                f"{'or' if self.shape.recurrent else 'up to'} {self.length}.",
                earliest=str(earliest),
                length=str(self.length),
            )
        if isinstance(op, Hierarchical) and length % op.frame_tokens:
            raise ValueError(
                f"length is {length}, but layer {self.index} keeps whole frames of "
                f"{op.frame_tokens} tokens."
            )


def _are_one_change_apart(parts: Collection[session_pb2.Layer]) -> bool:
    """If so, they agree up to where that change began. A part knows nothing of earlier ones."""
    serials = [x.serial for x in parts]
    return len({x.writer for x in parts}) == 1 and max(serials) - min(serials) == 1


def _hold_same_tokens(parts: Collection[session_pb2.Layer]) -> bool:
    """Whether the parts took the same changes, but for a step with `sink_k` alone."""
    oldest = min(parts, key=lambda x: x.serial)
    return all(
        x.length == oldest.length
        and (
            (x.writer, x.serial) == (oldest.writer, oldest.serial)
            # A stamp is its step's writer plus its serial, in 64 bits.
            or (x.sink_stamp - x.writer) % 2**64 == oldest.serial + _SINKS_ONLY_STRIDE
        )
        for x in parts
    )
