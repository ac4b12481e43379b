"""Keeps the parts of a split session in step, for either client.

Servers share no transaction, so a step can reach some and not others. Positions and serials
therefore live here, and each call of a part gets a copy. After such a step, the layer's next
use first truncates every part to where the step began. Any layer allows that, and its serial shuts
out the step, should that still be on its way.
"""

from __future__ import annotations

import dataclasses
import operator
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from attnd import _arrays, _branches, _calls, _work, errors, operators
from attnd._calls import Bytes
from attnd._router import Answer
from attnd._snapshots import File
from attnd._steps import Target
from attnd.info import SessionInfo
from attnd.inputs import Into, StepInputs, check_names
from attnd.operators import Operator
from attnd.paths import PATHS
from attnd.result import Result
from attnd.split import _heads, _parts
from attnd.split._parts import Part, Parts, View
from attnd.split._place import Place
from attnd.split._together import Job, outcomes, results, together
from attnd.v1 import session_pb2


class Whole:
    """A split session. Its private coroutines are the calls of both public classes."""

    def __init__(self, opened: Parts) -> None:
        self._plan, self._parts = opened
        self.id = _parts.ID_SEPARATOR.join(part.id for part in self._parts)
        messages = [part.as_opened for part in self._parts]
        self._places = [
            Place(layer, self._held(layer, messages), sum(counts))
            for layer, counts in enumerate(self._plan.table)
        ]

    def length(self, layer: int) -> int:
        """The tokens that the layer has stored, counting those that have left its window."""
        return self._place(layer).length

    def kv_heads(self, layer: int) -> list[int]:
        """How many of the layer's KV heads each server has."""
        heads, counts = _heads.heads_of(self._place(layer).spec, "k"), self._plan.table[layer]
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
        """Any of the three kinds. Each part writes its heads straight into the whole results."""
        started, place = time.perf_counter(), self._place(layer)
        if replace not in (True, False):
            raise TypeError(f"replace is {replace!r}, but must be a bool.")
        if op is not None:
            operators.encode(op)
        given = _work.inputs(tensors)
        inputs = self._cut(place, {name: x.value for name, x in given.items()})
        wanted = _destinations(place, given, _work.destinations(into), lse, state)
        places = self._cut(place, wanted)
        if replace:
            place.check_replaceable()
        else:
            place.check_complete()
        if "sink_k" not in given:
            place.check_sinks()
        await self._mend([place])
        # The parts may be stepped from other threads, which have other CUDA streams.
        arrays = [*tensors.values(), *wanted.values()]
        await self._parts[0].transport.link.drain(_arrays.streams(arrays))

        jobs = []
        for part in self._holders(layer):
            target = Target(
                part.transport, {View(part, [place]): None}, part.layers[layer], replace
            )
            job = target._send(inputs[part.server], op, places[part.server], lse, state)
            jobs.append((part.transport, job))
        if "k" in given:
            answers = await _store(place, jobs, replace, given["k"].shape[1], "sink_k" in given)
        else:
            answers = await together(jobs)
        times = max((x.times for x in answers), key=lambda x: x.total_seconds)
        path = min((x.path for x in answers), key=PATHS.index)
        return _calls.make_result(Answer(wanted, times, path), started)

    async def _info(self) -> SessionInfo:
        messages = await self._describe()
        infos = [SessionInfo.from_proto(message) for message in messages]
        return dataclasses.replace(
            infos[0],
            id=self.id,
            layers=tuple(x.describe(self._held(x.index, messages)) for x in self._places),
            layer_count=len(self._places),
            tokens=max(x.length for x in self._places),
            pool_bytes=sum(x.pool_bytes for x in infos),
            ttl=min(x.ttl for x in infos),
            idle=max(x.idle for x in infos),
            client_state=_parts.users_state(infos[0].client_state),
        )

    async def _set_client_state(self, client_state: Bytes) -> None:
        first = self._parts[0]
        await first.transport.call(
            _calls.update_session(first.id, self._plan.label(0, client_state))
        )

    async def _fork(self, ttl: float | None) -> Self:
        await self._settle()
        fork = type(self)(await _parts.fork(self._plan, self._parts, ttl))
        for theirs, ours in zip(fork._places, self._places, strict=True):
            # If every part took an append that failed, none knows of the step before it.
            theirs.previous_start = ours.previous_start
        return fork

    async def _truncate(self, length: int, layers: Iterable[int] | None) -> None:
        length = operator.index(length)
        places = self._places if layers is None else [self._place(x) for x in sorted(set(layers))]
        if not places:
            raise ValueError("layers is empty. Name some, or pass None for all of them.")
        await self._mend(places)
        messages = await self._describe()
        for place in places:
            info = place.describe(self._held(place.index, messages))
            place.check_truncation(length, info.earliest)
        for place in places:
            place.torn, place.replacing = True, False
            place.truncate(length)
        await self._mend(places)

    async def _export(self, targets: Sequence[File]) -> int:
        await self._settle()
        return await _parts.export(self._parts, targets)

    async def _check_imported(self) -> Self:
        if torn := [place.index for place in self._places if place.torn]:
            problem = ValueError(
                f"These snapshots disagree on layer {torn[0]}, so they are not of one export."
            )
            await self._delete(problem)
            raise problem
        return self

    async def _delete(self, cause: BaseException | None = None) -> None:
        await _parts.delete([(part.transport, part.id) for part in self._parts], cause)

    async def _settle(self) -> None:
        """Before a copy is made, which wouldn't know what is amiss."""
        for place in self._places:
            place.check_complete()
            place.check_sinks()
        await self._mend(self._places)

    async def _mend(self, places: Sequence[Place]) -> None:
        for length in {place.length for place in places if place.torn}:
            torn = [place for place in places if place.torn and place.length == length]
            serial, jobs = max(place.serial for place in torn), []
            for place in torn:
                place.serial = serial
            for part in self._parts:
                if (view := View(part, torn)).places:
                    job = _branches.truncate(part.transport, {view: length}, view.places)
                    jobs.append((part.transport, job))
            for place in torn:
                place.serial = serial + 1  # As each part now sends.
            await together(jobs)
            for place in torn:
                place.torn = False

    def _cut(self, place: Place, arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Each server's heads of them."""
        counts = self._plan.table[place.index]
        cuts = {name: _heads.cut(place.spec, counts, name, x) for name, x in arrays.items()}
        return [{name: cut[server] for name, cut in cuts.items()} for server in range(len(counts))]

    async def _describe(self) -> list[session_pb2.Session]:
        return await _parts.describe(
            [x.transport for x in self._parts], [x.id for x in self._parts]
        )

    def _holders(self, layer: int) -> list[Part]:
        return [part for part in self._parts if layer in part.layers]

    def _held(self, layer: int, messages: Sequence[session_pb2.Session]) -> list[session_pb2.Layer]:
        return [messages[x.server].layers[x.layers[layer]] for x in self._holders(layer)]

    def _place(self, layer: int) -> Place:
        if not 0 <= layer < len(self._places):
            raise IndexError(f"layer is {layer}, but the session has 0 to {len(self._places) - 1}.")
        return self._places[layer]


def step_tensors(inputs: StepInputs, **needed: Any) -> dict[str, Any]:
    check_names(inputs, StepInputs)
    for name, x in needed.items():
        if x is None:
            raise TypeError(f"{name} is None. Without q use store, or with q alone, attend.")
        if _arrays.is_array(x) and x.ndim != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}, not [1, tokens, heads, dim].")
    return {**needed, **inputs}


async def _store(
    place: Place, jobs: Sequence[Job[Answer]], replace: bool, tokens: int, moves_sinks: bool
) -> list[Answer]:
    """Sends each part's step, and notes what became of the layer."""
    position = place.previous_start if replace else place.length
    place.serial += 1  # As each part now sends.
    try:
        ended = await outcomes(jobs)
    except BaseException:
        place.tear(position, moves_sinks)
        raise
    failures = [x for x in ended if isinstance(x, Exception)]
    if not failures:
        place.advance(position, tokens)
        place.replacing = place.sinks_differ = False
    elif len(failures) < len(ended) or not all(map(errors.changed_nothing, failures)):
        place.tear(position, moves_sinks)
    return results(ended)


def _destinations(
    place: Place,
    given: Mapping[str, _work.Operand],
    into: Mapping[str, Any],
    lse: bool,
    state: bool,
) -> dict[str, Any]:
    """Where each whole result goes."""
    q = given.get("q")
    forms = _work.outputs(
        q,
        given["v"].shape if "v" in given else (0, 0, 0, place.value_dim),
        recurrent=place.recurrent,
        sequences=1,
        lse=lse or "lse" in into,
        state=state or "state" in into,
    )
    if q is None:
        return {}
    if any(_arrays.may_overlap(x, y.value) for x in into.values() for y in given.values()):
        raise ValueError(
            "into overlaps an input, which a split step needs again if only some servers take it. "
            "Give the result a tensor of its own."
        )
    return {
        x.name: _arrays.empty(x.dtype, x.shape, _arrays.kind_of(q.value))
        if x.value is None
        else x.value
        for x in _work.results(forms, into)
    }
