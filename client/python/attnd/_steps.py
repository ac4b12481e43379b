"""The positions and serials of sessions, and the calls that step them, for either client.

A position moves once the caller has its results. So a step that failed in any way can be sent
again: if the server did take it, the second one replaces it. Until then its tokens are in doubt,
and nothing may build on them.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from attnd import _calls, _router, _work, errors, operators
from attnd._channel import replica_of
from attnd._transport import Transport
from attnd.inputs import Into, StepInputs, Tensor, check_names
from attnd.operators import Operator
from attnd.result import Result
from attnd.times import StageTimes
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2


class _Cursor:
    """The client's copy of how far one layer has come, and of what shapes its results."""

    __slots__ = ("doubt", "length", "previous_start", "recurrent", "serial", "value_dim")

    def __init__(self, layer: session_pb2.Layer) -> None:
        self.length, self.previous_start = layer.length, layer.previous_start
        self.serial = layer.serial
        self.doubt: int | None = None  # Where a change that got no answer began.
        self.recurrent = operators.recurrent_kind(layer.spec.op)
        self.value_dim = layer.spec.value_dim or layer.spec.key_dim

    def advance(self, position: int, tokens: int) -> None:
        if tokens or position != self.length:  # An empty append changes nothing.
            self.previous_start, self.length = position, position + tokens
        self.doubt = None

    def truncate(self, length: int) -> None:
        self.previous_start, self.length = min(self.previous_start, length), length
        self.doubt = None

    def check_known(self, kept: int | None = None) -> None:
        """Raises if a call that keeps so many tokens, or all, would keep some that are in doubt."""
        if self.doubt is not None and (kept is None or kept > self.doubt):
            raise errors.in_doubt(self.doubt)


class Tracked:
    """A session, as far as it can be known without asking the server."""

    def __init__(self, message: session_pb2.Session) -> None:
        self.id = message.id
        self._replica = replica_of(message.id)
        self._cursors = [_Cursor(layer) for layer in message.layers]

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

    transport: Transport
    shares: Mapping[Any, int | None]
    layer: int
    replace: bool | Collection[Tracked] = False

    async def step(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        inputs: StepInputs,
        op: Operator | None,
        into: Into,
        return_lse: bool,
        return_state: bool,
    ) -> Result[Any]:
        q, k, v = qkv
        if q is None or k is None or v is None:
            raise TypeError("step needs q, k and v. Without q use store, or with q alone, attend.")
        started = time.perf_counter()
        check_names(inputs, StepInputs)
        tensors = {"q": q, "k": k, "v": v, **inputs}
        answer = await self._send(tensors, op, into, return_lse, return_state)
        return _calls.make_result(answer, started)

    async def store(self, k: Tensor, v: Tensor, inputs: StepInputs) -> StageTimes:
        started = time.perf_counter()
        check_names(inputs, StepInputs)
        answer = await self._send({"k": k, "v": v, **inputs}, None, None, False, False)
        return _calls.make_times(answer, started)

    async def attend(
        self, q: Tensor, op: Operator | None, into: Into, return_lse: bool
    ) -> Result[Any]:
        started = time.perf_counter()
        return _calls.make_result(await self._send({"q": q}, op, into, return_lse, False), started)

    async def _send(
        self, tensors: Mapping[str, Any], op: Operator | None, into: Into, lse: bool, state: bool
    ) -> _router.Answer:
        shares, replaced = self.shares, self._replaced()
        cursors = [session._cursor(self.layer) for session in shares]
        given, places = _work.inputs(tensors), _work.destinations(into)
        lse, state = lse or "lse" in places, state or "state" in places
        forms = _work.outputs(
            given.get("q"),
            given["v"].shape if "v" in given else (0, 0, 0, cursors[0].value_dim),
            recurrent=cursors[0].recurrent,
            sequences=len(cursors),
            lse=lse,
            state=state,
        )
        wanted = _work.results(forms, places)

        head = pb.StepRequest(layer=self.layer, return_lse=lse, return_state=state)
        if op is not None:
            head.op.CopyFrom(operators.encode(op))
        positions, stores = [], "k" in given
        for (session, tokens), cursor in zip(shares.items(), cursors, strict=True):
            position = cursor.previous_start if session in replaced else cursor.length
            cursor.check_known(position if stores else None)
            cursor.serial += 1
            head.entries.add(
                session_id=session.id, position=position, tokens=tokens, serial=cursor.serial
            )
            positions.append(position)

        work = _work.Work("Step", head.SerializeToString(), given, wanted, session._replica)
        try:
            answer = await _router.compute(self.transport, work)
        except BaseException as problem:
            if stores and not errors.changed_nothing(problem):
                for cursor, position in zip(cursors, positions, strict=True):
                    cursor.doubt = position
            raise
        if stores:
            for cursor, position, tokens in zip(cursors, positions, shares.values(), strict=True):
                cursor.advance(position, given["k"].shape[1] if tokens is None else tokens)
        return answer

    def _replaced(self) -> Collection[Any]:
        replace = self.replace
        if type(replace) is bool or not isinstance(replace, Collection):
            if replace not in (True, False):
                raise TypeError(
                    f"replace is {replace!r}, but must be a bool or a list of sessions."
                )
            return self.shares if replace else ()
        if any(session not in self.shares for session in replace):
            raise ValueError("replace names a session that is not in this step.")
        return replace


def check_batch(tokens: Collection[Tracked]) -> None:
    if not tokens:
        raise ValueError("A batch needs at least one session.")
    common_replica(tokens)


def common_replica(sessions: Collection[Tracked]) -> str:
    """That of one or more sessions."""
    for session in sessions:
        if not isinstance(session, Tracked):
            raise TypeError(f"{session!r} is not a Session. resume_session makes one of an id.")
    replicas = sorted({session._replica for session in sessions})
    if len(replicas) > 1:
        raise ValueError(f"These sessions are in the replicas {replicas}. Make a call for each.")
    return replicas[0]
