"""Forks and truncates sessions, for either client."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from attnd import errors
from attnd._steps import Tracked, common_replica
from attnd._transport import Call, Transport, encode_ttl
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2


async def fork(
    transport: Transport, sessions: Iterable[Tracked], ttl: float | None
) -> list[session_pb2.Session]:
    if not (originals := list(sessions)):
        return []
    replica = common_replica(originals)
    for session in originals:
        for cursor in session._cursors:
            cursor.check_known()
    request = pb.ForkSessionRequest(session_ids=[x.id for x in originals], ttl=encode_ttl(ttl))
    return await transport.call(
        Call("ForkSession", request, pb.ForkSessionResponse, lambda r: list(r.sessions), replica)
    )


async def truncate(
    transport: Transport, lengths: Mapping[Any, int], layers: Iterable[int] | None
) -> None:
    """As with a step, positions move only on success, so a failed call can be made again."""
    if not isinstance(lengths, Mapping):
        raise TypeError(f"lengths is a {type(lengths).__name__}, not a dict of lengths by session.")
    named = [] if layers is None else sorted(set(map(operator.index, layers)))
    if layers is not None and not named:  # To the server, none means all.
        raise ValueError("layers is empty. Name some, or pass None for all of them.")
    if not lengths:
        return
    replica = common_replica(lengths)
    request, cuts = pb.TruncateSessionRequest(), []
    for session, given in lengths.items():
        length = operator.index(given)
        cursors = [session._cursor(layer) for layer in named] or session._cursors
        serial = max(cursor.serial for cursor in cursors) + 1
        request.truncations.add(session_id=session.id, layers=named, length=length, serial=serial)
        for cursor in cursors:
            cursor.check_known(length)
            cursor.serial = serial
            cuts.append((cursor, length))
    try:
        await transport.call(
            Call("TruncateSession", request, pb.TruncateSessionResponse, lambda _: None, replica)
        )
    except BaseException as problem:
        if not errors.changed_nothing(problem):
            for cursor, length in cuts:
                cursor.doubt = length
        raise
    for cursor, length in cuts:
        cursor.truncate(length)
