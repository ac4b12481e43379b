"""Forks and truncates sessions, for either client."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from attnd import errors
from attnd._core import _calls
from attnd._core._executor import Executor
from attnd._core._steps import Tracked, common_replica
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2


def versions_to_copy(session: Tracked) -> pb.Versions:
    """The versions of the session's layers, none of which may be changing or in doubt."""
    layers = [cursor.read() for cursor in session._cursors]
    for progress in layers:
        progress.check_known()
    return session._versions(progress.version for progress in layers)


async def fork(
    executor: Executor, sessions: Iterable[Tracked], ttl: float | None, labels: _calls.Labels = None
) -> list[session_pb2.Session]:
    if not (originals := list(sessions)):
        return []
    common_replica(originals)
    versions = {session: versions_to_copy(session) for session in set(originals)}
    return await executor.call(
        _calls.fork_sessions([(x.id, versions[x]) for x in originals], ttl, labels)
    )


async def truncate(
    executor: Executor, lengths: Mapping[Any, int], layers: Iterable[int] | None
) -> None:
    """As with a step, positions move only on success, so a failed call can be made again."""
    if not isinstance(lengths, Mapping):
        raise TypeError(f"lengths is a {type(lengths).__name__}, not a dict of lengths by session.")
    named = [] if layers is None else sorted(set(map(operator.index, layers)))
    if layers is not None and not named:  # To the server, none means all.
        raise ValueError("layers is empty. Name some, or pass None for all of them.")
    if not lengths:
        return
    common_replica(lengths)
    truncations, cuts = [], []
    for session, given in lengths.items():
        length = operator.index(given)
        claims = [x.claim() for x in [session._cursor(n) for n in named] or session._cursors]
        serial = max(claim.progress.serial for claim in claims) + 1
        for claim in claims:
            claim.progress.check_known(length, needs_sinks=False)
            cuts.append((claim, claim.progress, length, serial))
        truncations.append(
            pb.Truncation(
                session_id=session.id,
                layers=named,
                length=length,
                serial=serial,
                versions=session._versions(claim.progress.version for claim in claims),
                writer=session._writer.id,
            )
        )
    for claim, before, length, serial in cuts:
        claim.progress = before.sent(serial, length)
    try:
        version = await executor.call(_calls.truncate_sessions(truncations))
    except BaseException as problem:
        if errors.changed_nothing(problem):
            for claim, before, _, serial in cuts:
                claim.progress = before.sent(serial, before.doubt)
        raise
    for claim, _, length, _ in cuts:
        claim.if_returned = claim.progress.truncated(length, version)
