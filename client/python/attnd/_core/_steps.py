"""The positions and versions of sessions, and the calls that step them, for either client.

A position moves when its call returns. So a step that failed in any way can be sent again: if the
server did take it, the second one replaces it. Until then its tokens are in doubt, and nothing may
build on them.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_extensions import Self

from attnd import errors, operators
from attnd._core import _calls, _work
from attnd._core._executor import Answer, Executor, replica_of
from attnd._core._writers import Cursor, Writer
from attnd.info import SessionInfo
from attnd.inputs import Into, ScoreInputs, StepInputs, Tensor, check_names
from attnd.operators import Operator
from attnd.result import Result
from attnd.times import StageTimes
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2


class Progress(NamedTuple):
    """How far a layer has come, as `Layer` in session.proto says. `serial` is the last one sent."""

    length: int
    previous_start: int
    serial: int
    version: int
    doubt: int | None = None
    """Where a change that got no answer began."""
    sinks_in_doubt: bool = False
    """Whether a step with `sink_k` got no answer."""

    def stepped(self, position: int, tokens: int, version: int) -> Progress:
        if not tokens and position == self.length:  # An empty append moves nothing.
            return Progress(self.length, self.previous_start, self.serial, version)
        return Progress(position + tokens, position, self.serial, version)

    def truncated(self, length: int, version: int) -> Progress:
        start, sinks_in_doubt = min(self.previous_start, length), self.sinks_in_doubt and length > 0
        return Progress(length, start, self.serial, version, None, sinks_in_doubt)

    def sent(self, serial: int, doubt: int | None, moves_sinks: bool = False) -> Progress:
        """Once a change with that serial is on its way, which leaves `doubt` until its answer."""
        sinks_in_doubt = self.sinks_in_doubt or moves_sinks
        return Progress(
            self.length, self.previous_start, serial, self.version, doubt, sinks_in_doubt
        )

    def check_known(self, kept: int | None = None, *, needs_sinks: bool = True) -> None:
        """Raises if a call that keeps so many tokens, or all, would build on what is in doubt."""
        if self.doubt is not None and (kept is None or kept > self.doubt):
            raise errors.in_doubt(self.doubt)
        if self.sinks_in_doubt and needs_sinks and kept != 0:
            raise errors.sinks_in_doubt()


class ResultShape(NamedTuple):
    """What a layer decides of its results' shapes."""

    kind: str
    recurrent: str
    value_dim: int
    latent: bool

    @staticmethod
    def of(spec: session_pb2.LayerSpec) -> ResultShape:
        kind, value_dim = spec.op.WhichOneof("kind") or "", spec.value_dim or spec.key_dim
        return ResultShape(kind, operators.recurrent_kind(spec.op), value_dim, spec.latent)

    def forms(
        self, given: Mapping[str, _work.Operand], sequences: int, lse: bool, state: bool
    ) -> _work.Forms:
        v = given["v"].shape if "v" in given else (0, 0, 0, self.value_dim)
        return _work.outputs(
            given.get("q"), v, recurrent=self.recurrent, sequences=sequences, lse=lse, state=state
        )


class Tracked:
    """A session, as far as it can be known without asking the server."""

    def __init__(self, executor: Executor, message: session_pb2.Session) -> None:
        self.id = message.id
        self._executor, self._replica, self._writer = executor, replica_of(message.id), Writer()
        self._shapes = [ResultShape.of(layer.spec) for layer in message.layers]
        self._cursors = [
            Cursor(index, Progress(x.length, x.previous_start, x.serial, x.version))
            for index, x in enumerate(message.layers)
        ]
        self._client_state_serial = message.client_state_serial
        executor.upkeep.hold_session(self, message)

    @classmethod
    def _of_new(cls, executor: Executor, messages: Sequence[session_pb2.Session]) -> list[Self]:
        """Handles for sessions that a call has just made. An interrupt here deletes them."""
        try:
            return [cls(executor, message) for message in messages]
        except BaseException:
            if messages:
                executor.upkeep.drop_sessions([message.id for message in messages])
            raise

    def length(self, layer: int) -> int:
        """The tokens that the layer has stored, counting those that have left its window."""
        return self._cursor(layer).progress.length

    def _cursor(self, layer: int) -> Cursor[Progress]:
        if not 0 <= layer < len(self._cursors):
            raise IndexError(
                f"layer is {layer}, but the session has 0 to {len(self._cursors) - 1}."
            )
        return self._cursors[layer]

    def _versions(self, layers: Iterable[int]) -> pb.Versions:
        return pb.Versions(layers=layers, client_state_serial=self._client_state_serial)

    def _known_versions(self) -> pb.Versions:
        """Zero, which opts out, for a layer that is changing or in doubt."""
        layers = [cursor.peek() for cursor in self._cursors]
        return self._versions(x.version if x and x.doubt is None else 0 for x in layers)

    async def _info(self) -> SessionInfo:
        seen = self._client_state_serial
        message = await self._executor.call(_calls.get_session(self.id))
        if message.client_state_serial < seen:
            raise errors.client_state_lost(self.id)
        return SessionInfo.from_proto(message)

    async def _set_client_state(self, client_state: _calls.Bytes) -> None:
        last_seen = (cursor.progress.version for cursor in self._cursors)
        serial = await _calls.set_client_state(
            self._executor, self.id, client_state, self._known_versions(), last_seen
        )
        self._client_state_serial = max(self._client_state_serial, serial)
        if (
            self._executor.can_lose_answers
        ):  # Its appenders outlast a crash, and have the old serial.
            for cursor in self._cursors:
                cursor.stop_delegate()


def describe_step(
    head: pb.StepRequest,
    shape: ResultShape,
    tensors: Mapping[str, Any],
    op: Operator | None,
    into: Into,
) -> _work.Work:
    """`head` has the step's layer and entries, and the results that the caller asked for."""
    given, places = _work.inputs(tensors), _work.destinations(into)
    if "k" in given and "v" not in given and not shape.latent:
        raise TypeError("v is None, but only a latent layer takes k without v.")
    head.return_lse |= "lse" in places
    head.return_state |= "state" in places
    forms = shape.forms(given, len(head.entries), head.return_lse, head.return_state)
    wanted = _work.results(forms, places)
    if op is not None:
        head.op.CopyFrom(operators.encode(op))
    replica = replica_of(head.entries[0].session_id)
    return _work.Work("Step", head.SerializeToString(), given, wanted, replica, shape.kind)


@dataclass(slots=True)
class Target:
    """A layer of some sessions, each with its number of the packed tokens, or None for them all."""

    executor: Executor
    shares: Mapping[Any, int | None]
    layer: int
    replace: bool | Collection[Tracked] = False

    async def step(
        self,
        qkv: tuple[Tensor, Tensor, Tensor | None],
        inputs: StepInputs,
        op: Operator | None,
        into: Into,
        return_lse: bool,
        return_state: bool,
    ) -> Result[Any]:
        q, k, v = qkv
        if q is None or k is None:
            raise TypeError("step needs q, k and v. Without q use store, or with q alone, attend.")
        started = time.perf_counter()
        check_names(inputs, StepInputs)
        head = pb.StepRequest(return_lse=return_lse, return_state=return_state)
        answer = await self._change(head, {"q": q, "k": k, "v": v, **inputs}, op, into)
        return _calls.make_result(answer, started)

    async def store(self, k: Tensor, v: Tensor | None, inputs: StepInputs) -> StageTimes:
        started = time.perf_counter()
        check_names(inputs, StepInputs)
        answer = await self._change(pb.StepRequest(), {"k": k, "v": v, **inputs}, None, None)
        return _calls.make_times(answer, started)

    async def attend(
        self, q: Tensor, inputs: ScoreInputs, op: Operator | None, into: Into, return_lse: bool
    ) -> Result[Any]:
        check_names(inputs, ScoreInputs)
        started, head = time.perf_counter(), pb.StepRequest(return_lse=return_lse)
        for session, tokens in self.shares.items():
            (progress := session._cursor(self.layer).read()).check_known()
            head.entries.add(
                session_id=session.id,
                tokens=tokens,
                version=progress.version,
                client_state_serial=session._client_state_serial,
            )
        work = self._describe(head, {"q": q, **inputs}, op, into)
        return _calls.make_result(await self.executor.compute(work), started)

    async def _change(
        self, head: pb.StepRequest, tensors: Mapping[str, Any], op: Operator | None, into: Into
    ) -> Answer:
        replaced, moves_sinks = self._replaced(), tensors.get("sink_k") is not None
        changes = []
        for session, tokens in self.shares.items():
            claim = session._cursor(self.layer).claim()
            before = claim.progress
            position = before.previous_start if session in replaced else before.length
            before.check_known(position, needs_sinks=not moves_sinks)
            head.entries.add(
                session_id=session.id,
                position=position,
                tokens=tokens,
                serial=before.serial + 1,
                version=before.version,
                writer=session._writer.id,
                client_state_serial=session._client_state_serial,
            )
            changes.append((claim, before, position, tokens))
        work = self._describe(head, tensors, op, into)

        for claim, before, position, _ in changes:
            claim.progress = before.sent(before.serial + 1, position, moves_sinks)
        try:
            answer = await self.executor.compute(work)
        except BaseException as problem:
            if errors.changed_nothing(problem):
                for claim, before, _, _ in changes:
                    claim.progress = before.sent(before.serial + 1, before.doubt)
            raise
        for (claim, _, position, tokens), version in zip(changes, answer.versions, strict=True):
            count = work.inputs["k"].shape[1] if tokens is None else tokens
            claim.if_returned = claim.progress.stepped(position, count, version)
        return answer

    def _describe(
        self, head: pb.StepRequest, tensors: Mapping[str, Any], op: Operator | None, into: Into
    ) -> _work.Work:
        head.layer = self.layer
        return describe_step(head, next(iter(self.shares))._shapes[self.layer], tensors, op, into)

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
    """The replica that holds all these sessions, of which there must be at least one."""
    for session in sessions:
        if not isinstance(session, Tracked):
            raise TypeError(f"{session!r} is not a Session. resume_session makes one of an id.")
    replicas = sorted({session._replica for session in sessions})
    if len(replicas) > 1:
        raise ValueError(f"These sessions are in the replicas {replicas}. Make a call for each.")
    return replicas[0]
