"""The positions and serials of sessions, and the calls that step them, for either client.

A position moves once the server has answered. So a step that failed in any way can be sent again:
if the server did take it, the second one replaces it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from attnd import _arrays, _wire, operators
from attnd._arrays import AnyArray, Array
from attnd._transport import Call, replica_of
from attnd.inputs import StepInputs, check_names
from attnd.operators import Operator
from attnd.result import Result, read_result, read_times
from attnd.times import StageTimes
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2

_T = TypeVar("_T")


@dataclass(slots=True)
class _Cursor:
    """The client's copy of how far one layer has come."""

    length: int
    previous_start: int
    serial: int

    def advance(self, position: int, tokens: int) -> None:
        if tokens or position != self.length:  # An empty append changes nothing.
            self.previous_start, self.length = position, position + tokens


class Tracked:
    """A session, as far as it can be known without asking the server."""

    def __init__(self, message: session_pb2.Session) -> None:
        self.id = message.id
        self._cursors = [_Cursor(x.length, x.previous_start, x.serial) for x in message.layers]

    def length(self, layer: int) -> int:
        """The tokens that the layer has stored, counting those that have left its window."""
        return self._cursor(layer).length

    def _cursor(self, layer: int) -> _Cursor:
        if not 0 <= layer < len(self._cursors):
            raise IndexError(
                f"layer is {layer}, but the session has 0 to {len(self._cursors) - 1}."
            )
        return self._cursors[layer]


@dataclass(slots=True)
class Target:
    """A layer of some sessions, each with its number of the packed tokens, or None for them all."""

    shares: Mapping[Any, int | None]
    layer: int
    replace: bool | Collection[Tracked] = False

    def step(
        self,
        q: Array,
        k: AnyArray,
        v: AnyArray,
        inputs: StepInputs,
        op: Operator | None,
        return_lse: bool,
        return_state: bool,
    ) -> Call[Result[Array]]:
        if q is None or k is None or v is None:
            raise TypeError("step needs q, k and v. Without q use store, or with q alone, attend.")
        started = time.perf_counter()
        check_names(inputs, StepInputs)
        head = pb.StepRequest(op=_encode(op), return_lse=return_lse, return_state=return_state)
        tensors = {"q": q, "k": k, "v": v, **inputs}
        return self._call(head, tensors, lambda r, p: read_result(r, p, q, started))

    def store(self, k: AnyArray, v: AnyArray, inputs: StepInputs) -> Call[StageTimes]:
        started = time.perf_counter()
        check_names(inputs, StepInputs)
        tensors = {"k": k, "v": v, **inputs}
        return self._call(pb.StepRequest(), tensors, lambda r, _: read_times(r, started))

    def attend(self, q: Array, op: Operator | None, return_lse: bool) -> Call[Result[Array]]:
        started = time.perf_counter()
        head = pb.StepRequest(op=_encode(op), return_lse=return_lse)
        return self._call(head, {"q": q}, lambda r, p: read_result(r, p, q, started))

    def _call(
        self,
        head: pb.StepRequest,
        tensors: Mapping[str, Any],
        read: Callable[[pb.StepResponse, _wire.Payloads], _T],
    ) -> Call[_T]:
        shares, replace = self.shares, self.replace
        if not isinstance(replace, Collection) and replace not in (True, False):
            raise TypeError(f"replace is {replace!r}, but must be a bool or a list of sessions.")
        replaced = replace if isinstance(replace, Collection) else shares if replace else ()
        if any(session not in shares for session in replaced):
            raise ValueError("replace names a session that is not in this step.")
        cursors = [session._cursor(self.layer) for session in shares]
        body = _arrays.encode_fields(pb.StepRequest, **tensors)

        head.layer = self.layer
        for (session, tokens), cursor in zip(shares.items(), cursors, strict=True):
            cursor.serial += 1
            position = cursor.previous_start if session in replaced else cursor.length
            head.entries.add(
                session_id=session.id, position=position, tokens=tokens, serial=cursor.serial
            )

        def finish(response: pb.StepResponse, payloads: _wire.Payloads) -> _T:
            if (k := tensors.get("k")) is not None:
                for entry, cursor in zip(head.entries, cursors, strict=True):
                    cursor.advance(entry.position, entry.tokens if len(cursors) > 1 else k.shape[1])
            return read(response, payloads)

        replica = replica_of(head.entries[0].session_id)
        return Call("Step", [head.SerializeToString(), *body], pb.StepResponse, finish, replica)


def check_batch(tokens: Collection[Tracked]) -> None:
    if not tokens:
        raise ValueError("A batch needs at least one session.")
    replicas = sorted({replica_of(session.id) for session in tokens})
    if len(replicas) > 1:
        raise ValueError(f"These sessions are in the replicas {replicas}. Make a batch of each.")


def _encode(op: Operator | None) -> Any:
    return None if op is None else operators.encode(op)
