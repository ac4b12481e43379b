"""The ordinary sessions that a split one is made of, and the ways to get them: all, or none.

Each one's `client_state` starts with a line that says which part it is, and of what. So snapshots
carry that, and parts in the wrong order, or of different sessions, are refused.
"""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from attnd._core import _calls, _snapshots
from attnd._core._calls import Bytes, Labels
from attnd._core._executor import Executor
from attnd._core._snapshots import File
from attnd.layer import Layer
from attnd.split import _heads
from attnd.split._parallel import in_parallel
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2

_MARK = b"attnd-split-1 "
ID_SEPARATOR = ","

_Make: TypeAlias = Callable[[int], Coroutine[Any, Any, session_pb2.Session]]


class Plan(NamedTuple):
    family: str
    """Random, and shared by the parts of one session or of one export."""
    table: list[list[int]]
    """For each layer, each server's number of its groups of heads."""

    def for_copy(self) -> Plan:
        """For a fork, an export or an import, whose parts mustn't pass for another copy's."""
        return self._replace(family=secrets.token_hex(8))

    def label(self, server: int, client_state: Bytes) -> bytes:
        """A part's `client_state`. The first holds the user's, so that one call changes it."""
        line = json.dumps([server, *self], separators=(",", ":")).encode()
        return (
            _MARK
            + line
            + b"\n"
            + (_calls.as_bytes("client_state", client_state) if server == 0 else b"")
        )


def users_state(client_state: bytes) -> bytes:
    return client_state.partition(b"\n")[2]


class Part:
    """One server's session, which has only the layers of which that server has heads."""

    def __init__(
        self, executor: Executor, message: session_pb2.Session, plan: Plan, server: int
    ) -> None:
        self.id, self.executor, self.server = message.id, executor, server
        self.as_opened, self.client_state_serial = message, message.client_state_serial
        held = [layer for layer, counts in enumerate(plan.table) if counts[server]]
        self.layers = {layer: index for index, layer in enumerate(held)}
        """Its own index of each layer that it has."""
        executor.upkeep.hold_session(self, message)

    def versions(self, layers: Iterable[int]) -> pb.Versions:
        return pb.Versions(layers=layers, client_state_serial=self.client_state_serial)


class Parts(NamedTuple):
    plan: Plan
    parts: list[Part]


async def create(
    executors: Sequence[Executor],
    layers: Iterable[Layer],
    weights: Sequence[float] | None,
    ttl: float | None,
    client_state: Bytes,
    labels: Labels,
) -> Parts:
    if not (whole := list(layers)):
        raise ValueError("layers is empty, but a session needs at least one.")
    for index, layer in enumerate(whole):
        _heads.check_layer(index, layer)
    weights = [1] * len(executors) if weights is None else weights
    check_count("weights", weights, len(executors))
    plan = Plan(secrets.token_hex(8), _heads.deal(whole, weights))
    calls = [
        _calls.create_session(
            [_heads.resize(x, n) for x, n in zip(whole, counts, strict=True) if n],
            ttl,
            plan.label(server, client_state),
            labels,
        )
        for server, counts in enumerate(zip(*plan.table, strict=True))
    ]
    return await _make_all(executors, lambda i: executors[i].call(calls[i]), plan)


async def fork(
    parts: Sequence[Part], versions: Sequence[pb.Versions], ttl: float | None, labels: Labels
) -> Parts:
    """`versions` has those of each part's layers."""

    async def make(server: int) -> session_pb2.Session:
        call = _calls.fork_sessions([(parts[server].id, versions[server])], ttl, labels)
        (message,) = await parts[server].executor.call(call)
        return message

    return await _make_all([part.executor for part in parts], make)


async def export(
    plan: Plan,
    parts: Sequence[Part],
    states: Sequence[session_pb2.Session],
    targets: Sequence[File],
) -> int:
    """Writes the parts, if they are still in these `states`. No path is replaced until all are."""
    check_count("targets", targets, len(parts))
    named = [Path(x).resolve() if isinstance(x, str | os.PathLike) else x for x in targets]
    if any(named.count(target) > 1 for target in named):
        raise ValueError("targets names a file twice, but each part needs its own.")
    plan = plan.for_copy()
    requests = [
        pb.ExportSessionRequest(
            session_id=x.id,
            versions=x.versions(layer.version for layer in states[x.server].layers),
            client_state=plan.label(x.server, users_state(states[0].client_state)),
        )
        for x in parts
    ]

    async def write(files: Sequence[File]) -> int:
        jobs = [
            (x.executor, _snapshots.export(x.executor, requests[x.server], files[x.server]))
            for x in parts
        ]
        return sum(await in_parallel(jobs))

    return await _snapshots.write_whole(parts[0].executor.waiter, targets, write)


async def import_(executors: Sequence[Executor], sources: Sequence[File]) -> Parts:
    check_count("sources", sources, len(executors))
    return await _make_all(executors, lambda i: _snapshots.import_(executors[i], sources[i]))


async def resume(executors: Sequence[Executor], session_id: str) -> Parts:
    ids = session_id.split(ID_SEPARATOR)
    if len(ids) != len(executors):
        raise ValueError(
            f"The id is of {len(ids)} parts, but there are {len(executors)} clients. Pass a "
            "client for each of the session's servers, in their order."
        )
    messages = await describe(executors, ids)
    return _assemble(executors, messages, _read_plan(messages))


async def describe(executors: Sequence[Executor], ids: Sequence[str]) -> list[session_pb2.Session]:
    return await in_parallel(
        (executor, executor.call(_calls.get_session(session_id)))
        for executor, session_id in zip(executors, ids, strict=True)
    )


async def delete(sessions: Iterable[tuple[Executor, str]], *, after_failure: bool) -> None:
    """A server that is away doesn't keep the others from freeing their parts."""
    await in_parallel(
        (x, _calls.delete_session(x, session_id, after_failure=after_failure))
        for x, session_id in sessions
    )


def check_count(name: str, given: object, servers: int) -> None:
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        raise TypeError(f"{name} is a {type(given).__name__}, not a list with one for each server.")
    if len(given) != servers:
        raise ValueError(
            f"{name} has {len(given)}, but must have one for each of {servers} servers."
        )


async def _make_all(executors: Sequence[Executor], make: _Make, plan: Plan | None = None) -> Parts:
    """Without a `plan`, the new parts are copies, and get a family of their own."""
    made: list[tuple[Executor, str]] = []
    has_failed = False

    async def make_one(server: int) -> session_pb2.Session:
        message = await make(server)
        made.append((executors[server], message.id))
        if has_failed:  # The caller was interrupted, and has cleared up without this one.
            await _calls.delete_session(executors[server], message.id, after_failure=True)
        return message

    try:
        messages = await in_parallel((x, make_one(server)) for server, x in enumerate(executors))
        plan = plan or await _relabel(executors, messages)
        return _assemble(executors, messages, plan)
    except BaseException:
        has_failed = True
        await delete(made.copy(), after_failure=True)
        raise


async def _relabel(executors: Sequence[Executor], copies: Sequence[session_pb2.Session]) -> Plan:
    """It sets the `client_state_serial` of each of `copies`."""
    ids = [x.id for x in copies]
    messages = await describe(executors, ids)
    plan, state = _read_plan(messages).for_copy(), users_state(messages[0].client_state)
    serials = await in_parallel(
        (x, x.call(_calls.update_session(ids[server], plan.label(server, state), pb.Versions())))
        for server, x in enumerate(executors)
    )
    for copy, serial in zip(copies, serials, strict=True):
        copy.client_state_serial = serial
    return plan


def _assemble(
    executors: Sequence[Executor], messages: Sequence[session_pb2.Session], plan: Plan
) -> Parts:
    pairs = enumerate(zip(executors, messages, strict=True))
    return Parts(plan, [Part(x, message, plan, server) for server, (x, message) in pairs])


def _read_plan(messages: Sequence[session_pb2.Session]) -> Plan:
    plans = []
    for server, message in enumerate(messages):
        if not message.client_state.startswith(_MARK):
            raise ValueError(f"Part {server} is a whole session, and not a part of a split one.")
        place, *fields = json.loads(message.client_state[len(_MARK) :].partition(b"\n")[0])
        plans.append(plan := Plan(*fields))
        if (place, len(plan.table[0])) != (server, len(messages)):
            raise ValueError(
                f"What came as part {server} of {len(messages)} is part {place} of "
                f"{len(plan.table[0])}. Pass all the parts, in their order."
            )
        if plan != plans[0]:
            raise ValueError(
                f"Parts 0 and {server} belong to different sessions, or are not of one export."
            )
    return plans[0]


def executors_of(clients: Sequence[Any], kind: type) -> list[Executor]:
    if not isinstance(clients, Sequence) or not all(isinstance(x, kind) for x in clients):
        raise TypeError(f"clients must be a list of {kind.__module__}.Client, one for each server.")
    if not clients:
        raise ValueError("clients is empty, but a session needs at least one server.")
    return [client._executor for client in clients]
