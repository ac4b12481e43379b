"""Keeps the parts of a split session in step, for either client.

Servers share no transaction, so a step can reach some and not others. Positions and versions
therefore live here, and move only once every part has answered. After such a step, the layer's next
use first truncates every part to where the step began. Any layer allows that, and its serial shuts
out the step, should that still be on its way. A call that only reads undoes no other handle's step.
"""

from __future__ import annotations

import dataclasses
import operator
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from attnd import errors, operators
from attnd._core import _arrays, _calls, _work
from attnd._core._calls import Bytes, Labels
from attnd._core._executor import Answer
from attnd._core._snapshots import File
from attnd._core._steps import describe_step
from attnd._core._writers import Claim, Cursor, Writer
from attnd.info import SessionInfo
from attnd.inputs import Into, ScoreInputs, StepInputs, check_names
from attnd.operators import Operator
from attnd.paths import PATHS
from attnd.result import Result
from attnd.split import _heads, _parts
from attnd.split._layer import SplitLayer
from attnd.split._parallel import Job, in_parallel, outcomes, results
from attnd.split._parts import Part, Parts
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2


class BaseSession:
    """A split session. Its private coroutines are the calls of both public classes."""

    def __init__(self, opened: Parts) -> None:
        self._plan, self._parts = opened
        self.id = _parts.ID_SEPARATOR.join(part.id for part in self._parts)
        self._writer = Writer()
        places = self._places_in([part.as_opened for part in self._parts])
        self._cursors = [Cursor(place.index, place) for place in places]

    def length(self, layer: int) -> int:
        """The tokens that the layer has stored, counting those that have left its window."""
        return self._cursor(layer).progress.length

    def kv_heads(self, layer: int) -> list[int]:
        """How many of the layer's KV heads each server has."""
        heads, counts = (
            _heads.heads_of(self._cursor(layer).progress.spec, "k"),
            self._plan.table[layer],
        )
        return [heads // sum(counts) * count for count in counts]

    def __repr__(self) -> str:
        return f"<attnd.split.Session {self.id}>"

    async def _step(
        self,
        layer: int,
        tensors: Mapping[str, Any],
        replace: bool = False,
        op: Operator | None = None,
        into: Into = None,
        lse: bool = False,
        state: bool = False,
    ) -> Result[Any]:
        """Any of the three kinds of step."""
        started, cursor = time.perf_counter(), self._cursor(layer)
        if replace not in (True, False):
            raise TypeError(f"replace is {replace!r}, but must be a bool.")
        if op is not None:
            operators.encode(op)
        given, destinations = _work.inputs(tensors), _work.destinations(into)
        claim = cursor.claim() if "k" in given else None
        place = cursor.read()
        inputs = self._cut(place, {name: x.value for name, x in given.items()})
        # A part's call may outlive one that is given up, so it never writes to the caller's `into`.
        wanted = _new_results(place, given, destinations, lse, state)
        outputs = self._cut(place, wanted)
        if replace:
            place.check_replaceable()
        else:
            place.check_complete()
        if "sink_k" not in given:
            place.check_sinks()
        tokens = given["k"].shape[1] if claim else 0
        writes = tokens > 0 or replace or "sink_k" in given
        if not writes:
            place.check_readable()
        if place.torn:
            await self._mend([claim or cursor.claim()])
            place = cursor.read()
        # The parts may be stepped from other threads, which have other CUDA streams.
        arrays = [*tensors.values(), *wanted.values()]
        await self._parts[0].executor.waiter.drain(_arrays.streams(arrays))

        position, works = place.previous_start if replace else place.length, []
        serial = place.next_serial(position, tokens, "sink_k" in given)
        for part in self._holders(layer):
            head = pb.StepRequest(layer=part.layers[layer], return_lse=lse, return_state=state)
            head.entries.add(
                session_id=part.id,
                position=position,
                serial=serial,
                version=place.versions[part.server],
                writer=self._writer.id,
                client_state_serial=part.client_state_serial,
            )
            work = describe_step(head, place.shape, inputs[part.server], op, outputs[part.server])
            works.append((part.executor, work))
        jobs = [(executor, executor.compute(work)) for executor, work in works]
        if claim and writes:
            answers = await _store(claim, jobs, position, tokens, "sink_k" in given)
        else:
            answers = await in_parallel(jobs)
        for name, x in destinations.items():
            _arrays.copy(x, wanted[name])
            _arrays.note_write(x)
        times = max((x.times for x in answers), key=lambda x: x.total_seconds)
        path = min((x.path for x in answers), key=(*PATHS, "embedded").index)
        return _calls.make_result(Answer(wanted | destinations, times, path), started)

    async def _info(self) -> SessionInfo:
        seen = self._parts[0].client_state_serial
        messages, places = await self._describe(), [x.progress for x in self._cursors]
        if messages[0].client_state_serial < seen:
            raise errors.client_state_lost(self.id)
        infos = [SessionInfo.from_proto(message) for message in messages]
        return dataclasses.replace(
            infos[0],
            id=self.id,
            layers=tuple(x.describe(self._held(x.index, messages)) for x in places),
            layer_count=len(places),
            tokens=max(x.length for x in places),
            pool_bytes=sum(x.pool_bytes for x in infos),
            host_bytes=sum(x.host_bytes for x in infos),
            disk_bytes=sum(x.disk_bytes for x in infos),
            unshared_bytes=sum(x.unshared_bytes for x in infos),
            unclaimed=any(x.unclaimed for x in infos),
            ttl=min(x.ttl for x in infos),
            idle=max(x.idle for x in infos),
            client_state=_parts.users_state(infos[0].client_state),
        )

    async def _set_client_state(self, client_state: Bytes) -> None:
        first = self._parts[0]
        places = [self._cursors[layer].peek() for layer in first.layers]
        versions = [x.versions[0] if x and (x.found_torn or not x.torn) else 0 for x in places]
        label = self._plan.label(0, client_state)
        last_seen = (self._cursors[layer].progress.versions[0] for layer in first.layers)
        serial = await _calls.set_client_state(
            first.executor, first.id, label, first.versions(versions), last_seen
        )
        first.client_state_serial = max(first.client_state_serial, serial)

    async def _sync(self) -> None:
        versions = self._versions_in(await self._settle())
        await in_parallel(
            (part.executor, part.executor.call(_calls.sync_session(part.id, own)))
            for part, own in zip(self._parts, versions, strict=True)
        )

    def _versions_in(self, places: Sequence[SplitLayer]) -> list[pb.Versions]:
        """Each part's, for a call that reads every layer."""
        for place in places:
            place.check_readable()
        return [
            x.versions(places[layer].versions[x.server] for layer in x.layers) for x in self._parts
        ]

    async def _fork(self, ttl: float | None, labels: Labels) -> Self:
        versions = self._versions_in(places := await self._settle())
        fork = type(self)(await _parts.fork(self._parts, versions, ttl, labels))
        # If every part took an append that failed, none knows of the step before it.
        fork._cursors = [
            Cursor(x.index, dataclasses.replace(theirs.progress, previous_start=x.previous_start))
            for theirs, x in zip(fork._cursors, places, strict=True)
        ]
        return fork

    async def _truncate(self, length: int, layers: Iterable[int] | None) -> None:
        length = operator.index(length)
        named = self._cursors if layers is None else [self._cursor(x) for x in sorted(set(layers))]
        if not (claims := [cursor.claim() for cursor in named]):
            raise ValueError("layers is empty. Name some, or pass None for all of them.")
        await self._mend(claims)
        messages = await self._describe()
        for place in (claim.progress for claim in claims):
            held = self._held(place.index, messages)
            place.check_writer(held)
            place.check_truncation(length, place.describe(held).earliest)
        for claim in claims:
            whole = dataclasses.replace(claim.progress, replacing=False, diverged=False)
            claim.progress = whole.cut_back(length)
        await self._mend(claims)

    async def _export(self, targets: Sequence[File]) -> int:
        known, messages = await self._settle(), await self._describe()
        for place in known:
            if any(x.recovered for x in self._held(place.index, messages).values()):
                place.check_writer(self._held(place.index, messages))
        for place in self._places_in(messages):
            place.check_readable()
            place.check_sinks()
        return await _parts.export(self._plan, self._parts, messages, targets)

    async def _check_imported(self) -> Self:
        if torn := [x.index for x in self._cursors if x.progress.torn]:
            await self._delete(after_failure=True)
            raise ValueError(
                f"These snapshots disagree on layer {torn[0]}, so they are not of one export."
            )
        return self

    async def _delete(self, *, after_failure: bool = False) -> None:
        sessions = [(part.executor, part.id) for part in self._parts]
        await _parts.delete(sessions, after_failure=after_failure)

    async def _settle(self) -> list[SplitLayer]:
        """Before a copy is made, which wouldn't know what is amiss."""
        for cursor in self._cursors:
            (place := cursor.read()).check_complete()
            place.check_sinks()
        torn = [x for x in self._cursors if x.progress.torn and not x.progress.found_torn]
        await self._mend([x.claim() for x in torn])
        return [cursor.read() for cursor in self._cursors]

    async def _mend(self, claims: Sequence[Claim[SplitLayer]]) -> None:
        """Truncates the parts of each torn layer to where they agree."""
        if found := [x.progress for x in claims if x.progress.found_torn]:
            # The parts were read at different moments, so a finished step may have looked torn.
            messages = await self._describe()
            for place in found:
                place.check_writer(self._held(place.index, messages))
        for length in {x.progress.length for x in claims if x.progress.torn}:
            torn = [x for x in claims if x.progress.torn and x.progress.length == length]
            serial, jobs = max(x.progress.serial for x in torn) + 1, {}
            for claim in torn:
                claim.progress = dataclasses.replace(
                    claim.progress, serial=serial, found_torn=False
                )
            for part in self._parts:
                if places := [x.progress for x in torn if x.progress.index in part.layers]:
                    truncation = pb.Truncation(
                        session_id=part.id,
                        layers=[part.layers[x.index] for x in places],
                        length=length,
                        serial=serial,
                        versions=pb.Versions(layers=[x.versions[part.server] for x in places]),
                        writer=self._writer.id,
                    )
                    call = _calls.truncate_sessions([truncation])
                    jobs[part.server] = (part.executor, part.executor.call(call))
            reached = dict(zip(jobs, await in_parallel(jobs.values()), strict=True))
            for claim in torn:
                versions = {server: reached[server] for server in claim.progress.versions}
                claim.progress = dataclasses.replace(claim.progress, torn=False, versions=versions)

    def _places_in(self, messages: Sequence[session_pb2.Session]) -> list[SplitLayer]:
        table = enumerate(self._plan.table)
        return [
            SplitLayer.of(layer, self._held(layer, messages), sum(counts))
            for layer, counts in table
        ]

    def _cut(self, place: SplitLayer, arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Each server's heads of them."""
        counts = self._plan.table[place.index]
        cuts = {name: _heads.cut(place.spec, counts, name, x) for name, x in arrays.items()}
        return [{name: cut[server] for name, cut in cuts.items()} for server in range(len(counts))]

    async def _describe(self) -> list[session_pb2.Session]:
        return await _parts.describe([x.executor for x in self._parts], [x.id for x in self._parts])

    def _holders(self, layer: int) -> list[Part]:
        return [part for part in self._parts if layer in part.layers]

    def _held(
        self, layer: int, messages: Sequence[session_pb2.Session]
    ) -> dict[int, session_pb2.Layer]:
        return {x.server: messages[x.server].layers[x.layers[layer]] for x in self._holders(layer)}

    def _cursor(self, layer: int) -> Cursor[SplitLayer]:
        if not 0 <= layer < len(self._cursors):
            raise IndexError(
                f"layer is {layer}, but the session has 0 to {len(self._cursors) - 1}."
            )
        return self._cursors[layer]


def step_tensors(inputs: Mapping[str, Any], **needed: Any) -> dict[str, Any]:
    check_names(inputs, StepInputs if "k" in needed else ScoreInputs)
    for name, x in needed.items():
        if x is None and name != "v":
            raise TypeError(f"{name} is None. Without q use store, or with q alone, attend.")
        if _arrays.is_array(x) and x.ndim != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}, not [1, tokens, heads, dim].")
    return {**needed, **inputs}


async def _store(
    claim: Claim[SplitLayer],
    jobs: Sequence[Job[Answer]],
    position: int,
    tokens: int,
    moves_sinks: bool,
) -> list[Answer]:
    """Sends each part's step, and notes what became of the layer."""
    before = claim.progress
    serial = before.next_serial(position, tokens, moves_sinks)
    claim.progress = before.in_step(serial, position, moves_sinks)
    ended = await outcomes(jobs)
    if all(isinstance(x, Exception) and errors.changed_nothing(x) for x in ended):
        claim.progress = before
    answers = results(ended)
    versions = {server: x.versions[0] for server, x in zip(before.versions, answers, strict=True)}
    claim.if_returned = before.stepped(serial, position, tokens, versions)
    return answers


def _new_results(
    place: SplitLayer,
    given: Mapping[str, _work.Operand],
    into: Mapping[str, Any],
    lse: bool,
    state: bool,
) -> dict[str, Any]:
    """An array for each whole result, of the kind of its destination if it has one."""
    if (q := given.get("q")) is None:
        return {}
    for name, x in into.items():
        if not _arrays.is_array(x):
            raise TypeError(f"into[{name!r}] is a {type(x).__name__}, but must be an array.")
    if any(_arrays.may_overlap(x, y.value) for x in into.values() for y in given.values()):
        raise ValueError(
            "into overlaps an input, which a split step needs again if only some servers take it. "
            "Give the result a tensor of its own."
        )
    forms = place.shape.forms(given, 1, lse or "lse" in into, state or "state" in into)
    return {
        x.name: _arrays.empty(x.dtype, x.shape, _arrays.kind_of(into.get(x.name, q.value)))
        for x in _work.results(forms, into)
    }
