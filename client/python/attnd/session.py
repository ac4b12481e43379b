"""Sessions, whose keys and values stay in the server, and their steps.

A session tracks each layer's position and serial, so callers only say whether a step appends or
replaces. A position moves once the server has answered. So a step that failed in any way can be
sent again: if the server did take it, the second one replaces it.
"""

from __future__ import annotations

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from attnd import _arrays, _wire, operators
from attnd._arrays import AnyArray, Array
from attnd._transport import Transport, replica_of
from attnd.errors import AttndError, NotFoundError
from attnd.info import SessionInfo
from attnd.operators import Operator
from attnd.result import Result, read_result
from attnd.times import StageTimes
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2


@dataclass(slots=True)
class _Cursor:
    """The client's copy of how far one layer has come."""

    length: int
    previous_start: int
    serial: int

    def advance(self, position: int, tokens: int) -> None:
        if tokens or position != self.length:  # An empty append changes nothing.
            self.previous_start, self.length = position, position + tokens


class _Steps(ABC):
    """The steps of one session or of several. Tensors are [1, tokens, heads, dim]."""

    def step(
        self,
        layer: int,
        q: Array,
        k: AnyArray,
        v: AnyArray,
        *,
        replace: bool | Collection[Session] = False,
        op: Operator | None = None,
        sink_k: AnyArray | None = None,
        return_lse: bool = False,
    ) -> Result[Array]:
        """Appends k and v to the layer, and attends q over all that it then holds.

        Args:
            replace: Put them in place of the layer's last step. A batch may name some sessions.
            op: Stands in for the layer's operator, with the same kind, window and sinks.
            sink_k: [sessions, sink_tokens, kv heads, dim], new keys for the sinks.
            return_lse: Also return the natural log of each softmax's denominator.
        """
        if q is None or k is None or v is None:
            raise TypeError("step needs q, k and v. Without q use store, or with q alone, attend.")
        started = time.perf_counter()
        tensors = {"q": q, "k": k, "v": v, "sink_k": sink_k}
        return read_result(*self._send(layer, tensors, replace, op, return_lse), q, started)

    def store(
        self,
        layer: int,
        k: AnyArray,
        v: AnyArray,
        *,
        replace: bool | Collection[Session] = False,
        sink_k: AnyArray | None = None,
    ) -> StageTimes:
        """A step that attends nothing."""
        started = time.perf_counter()
        response, _ = self._send(layer, {"k": k, "v": v, "sink_k": sink_k}, replace, None, False)
        return StageTimes.from_proto(response.times, time.perf_counter() - started)

    def attend(
        self, layer: int, q: Array, *, op: Operator | None = None, return_lse: bool = False
    ) -> Result[Array]:
        """A step that stores nothing. Its queries count as the layer's last tokens."""
        started = time.perf_counter()
        return read_result(*self._send(layer, {"q": q}, False, op, return_lse), q, started)

    @abstractmethod
    def _shares(self) -> Mapping[Session, int | None]:
        """Each session, with its number of the packed tokens or None for all of them."""

    def _send(
        self,
        layer: int,
        tensors: Mapping[str, AnyArray | None],
        replace: bool | Collection[Session],
        op: Operator | None,
        return_lse: bool,
    ) -> tuple[pb.StepResponse, _wire.Payloads]:
        shares = self._shares()
        if not isinstance(replace, Collection) and replace not in (True, False):
            raise TypeError(f"replace is {replace!r}, but must be a bool or a list of sessions.")
        replaced = replace if isinstance(replace, Collection) else shares if replace else ()
        if any(session not in shares for session in replaced):
            raise ValueError("replace names a session that is not in this step.")
        cursors = [session._cursor(layer) for session in shares]
        body = _arrays.encode_fields(pb.StepRequest, **tensors)

        head = pb.StepRequest(
            layer=layer, op=None if op is None else operators.encode(op), return_lse=return_lse
        )
        for (session, tokens), cursor in zip(shares.items(), cursors, strict=True):
            cursor.serial += 1
            position = cursor.previous_start if session in replaced else cursor.length
            head.entries.add(
                session_id=session.id, position=position, tokens=tokens, serial=cursor.serial
            )
        first = next(iter(shares))
        reply = first._transport.step([head.SerializeToString(), *body], replica_of(first.id))

        if (k := tensors.get("k")) is not None:
            for entry, cursor in zip(head.entries, cursors, strict=True):
                cursor.advance(entry.position, entry.tokens if len(cursors) > 1 else k.shape[1])
        return reply


class Session(_Steps):
    """One sequence's state in every layer of a model. Leaving its `with` block deletes it.

    Threads may step different layers at once, but not the same one.
    """

    def __init__(self, transport: Transport, message: session_pb2.Session) -> None:
        self.id = message.id
        self._transport = transport
        self._cursors = [_Cursor(x.length, x.previous_start, x.serial) for x in message.layers]

    def length(self, layer: int) -> int:
        """The tokens that the layer has stored, counting those that have left its window."""
        return self._cursor(layer).length

    def info(self) -> SessionInfo:
        """Asks the server. This doesn't put off the session's expiry."""
        return SessionInfo.from_proto(get_session(self._transport, self.id))

    def delete(self) -> None:
        """Frees the session's memory. It is no error if the session is gone already."""
        request = pb.DeleteSessionRequest(session_ids=[self.id])
        with contextlib.suppress(NotFoundError):
            self._transport.call(
                "DeleteSession", request, pb.DeleteSessionResponse, replica=replica_of(self.id)
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        try:
            self.delete()
        except AttndError:
            # Don't hide the first failure behind its consequence. The session will expire.
            if exception is None:
                raise

    def __repr__(self) -> str:
        return f"<attnd.Session {self.id}>"

    def _shares(self) -> Mapping[Session, int | None]:
        return {self: None}

    def _cursor(self, layer: int) -> _Cursor:
        if not 0 <= layer < len(self._cursors):
            raise IndexError(
                f"layer is {layer}, but the session has 0 to {len(self._cursors) - 1}."
            )
        return self._cursors[layer]


class Batch(_Steps):
    """Several sessions of one server, which step in one request: all of them change, or none.

    `tokens` says how many of the packed tokens are each session's, in order:

        attnd.Batch({first: 20, second: 1}).step(0, q, k, v)  # q, k and v hold 21 tokens.
    """

    def __init__(self, tokens: Mapping[Session, int]) -> None:
        if not tokens:
            raise ValueError("A batch needs at least one session.")
        replicas = sorted({replica_of(session.id) for session in tokens})
        if len(replicas) > 1:
            raise ValueError(
                f"These sessions are in the replicas {replicas}. Make a batch of each."
            )
        self._tokens = dict(tokens)

    def _shares(self) -> Mapping[Session, int | None]:
        return self._tokens


def get_session(transport: Transport, session_id: str) -> session_pb2.Session:
    request = pb.GetSessionRequest(session_id=session_id)
    response, _ = transport.call(
        "GetSession", request, pb.GetSessionResponse, replica=replica_of(session_id)
    )
    return response.session
