"""Chooses the path of a call that has tensors, and makes the call.

A tensor that already lies in a buffer travels as a reference. The others are loose: they go through
an arena if they are large or on the server's GPU, and else inside the messages.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

import grpc

from attnd import errors
from attnd._core import _arrays, _wire
from attnd._core._executor import Answer
from attnd._core._work import INDICES, Operand, Work
from attnd._remote import _copies, _messages, _withdrawal
from attnd._remote._arenas import Arena
from attnd._remote._local import OutdatedError
from attnd._remote._mapping import Region
from attnd._remote._peer import Peer
from attnd._remote._staging import Staging, gpu_of
from attnd._remote._transport import Transport
from attnd.buffer import BufferTensor
from attnd.paths import Path

# A smaller tensor is inline, unless it is on the server's GPU.
MIN_STAGED_BYTES = 16 << 10

# A server that gives one of these errors has changed nothing, and is done with the call.
_REFUSALS = (
    errors.InvalidArgumentError,
    errors.NotFoundError,
    errors.FailedPreconditionError,
    errors.ResourceExhaustedError,
)


async def compute(transport: Transport, work: Work) -> Answer:
    return await transport.with_peer(
        work.replica, _compute, work, repeatable=lambda: work.repeatable, anywhere=True
    )


async def _compute(transport: Transport, peer: Peer, work: Work) -> Answer:
    attempt = _Attempt(transport, peer, work)
    try:
        return await attempt.run()
    except errors.UnavailableError:
        work.repeatable = not attempt.may_have_changed_an_input()
        raise
    except errors.NotFoundError as problem:
        # The caller knows nothing of the buffers of arenas and mapped arrays.
        lost = problem.metadata.get("buffer_id", "")
        if any(region.buffer_id == lost for region in attempt.mapped.values()):
            peer.regions.remove(lost)
        elif lost and lost == attempt.arena_id:
            peer.arenas.sweep()
        else:
            raise
        raise OutdatedError from problem


class _Attempt:
    """One try at a call."""

    __slots__ = (
        "gpu",
        "mapped",
        "peer",
        "places",
        "receiving",
        "staging",
        "streams",
        "transport",
        "work",
    )

    def __init__(self, transport: Transport, peer: Peer, work: Work) -> None:
        self.transport, self.peer, self.work = transport, peer, work
        self.places: dict[Operand, tuple[str, int]] = {}
        self.mapped: dict[Operand, Region] = {}
        self.staging: Staging | None = None
        self.receiving = False
        """Whether results have begun to come out of the arena."""
        self.gpu = _arrays.gpu_of(next(iter(work.inputs.values())).value) if work.inputs else -1
        """The GPU that holds the first input, or -1."""
        self.streams: list[Any] = []
        """The CUDA streams whose work must end before the request goes."""

    @property
    def arena_id(self) -> str:
        return self.staging.arena_id if self.staging else ""

    async def run(self) -> Answer:
        loose, oversize = self._sort()
        if self.places:
            await self.work.save_what_it_overwrites()
            for x in self.places:
                if type(x.value) is BufferTensor:
                    await _withdrawal.withdraw_unanswered(self.transport.link, x.value.buffer)
            self.streams = _arrays.streams(x.value for x in self.mapped)
        if loose:
            staging = self.staging = Staging(self.transport, self.peer, self.work, loose)
            if arena := await staging.find_arena(oversize):
                return await self._run_through(staging, arena)
            if staging.refusal and self._largest_message() > self.peer.max_message_bytes:
                raise copy.copy(staging.refusal)
        response, payloads, path = await self._send()
        if self.mapped:
            path = "cuda_ipc" if any(x.gpu >= 0 for x in self.mapped.values()) else "shared_memory"
        return self._answer(response, payloads, {}, path)

    def may_have_changed_an_input(self) -> bool:
        inputs = self.work.inputs.values()
        buffers = {self.places[x][0] for x in inputs if x in self.places} - {self.arena_id}
        for x in self.work.results:
            if x in self.places and self.places[x][0] in buffers:
                return True
            written = self.receiving or x in self.mapped
            if written and any(_arrays.may_overlap(x.value, given.value) for given in inputs):
                return True
        return False

    def _sort(self) -> tuple[list[Operand], bool]:
        """Places the tensors that lie in buffers, and gives the others that an arena could take.

        Also says whether the call comes near the server's limit, which workspace counts towards.
        """
        peer, places, mapped = self.peer, self.places, self.mapped
        regions = peer.regions or None
        loose = []
        counted = 0
        shared_gpu = self.gpu if peer.shares_gpu(self.gpu) else None
        for x in (*self.work.inputs.values(), *self.work.results):
            value = x.value
            if type(value) is BufferTensor:
                places[x] = (value.buffer.id, value.offset)
                counted += x.size if peer.gpu_uuid and value.buffer.location == "host" else 0
                continue
            if regions and value is not None and x.size:
                address = _arrays.address_of(value)
                if region := regions.find(address, x.size):
                    places[x], mapped[x] = (region.buffer_id, address - region.start), region
                    counted += x.size if peer.gpu_uuid and region.gpu < 0 else 0
                    continue
            counted += x.size
            if not x.size or x.name in INDICES:
                continue
            if x.size >= MIN_STAGED_BYTES or (
                shared_gpu is not None and gpu_of(self.work, x) == shared_gpu
            ):
                loose.append(x)
        if counted > peer.max_call_bytes and peer.gpu_uuid:
            # The server would refuse so much host memory, so it must go through the device's.
            for x in [x for x, region in mapped.items() if region.gpu < 0]:
                del places[x], mapped[x]
                loose.append(x)
        return loose, counted > peer.max_call_bytes // 2

    async def _run_through(self, staging: Staging, arena: Arena) -> Answer:
        # The server, or a thread of ours, may still be using an arena whose call was cut short.
        reusable = False
        try:
            self.places.update({x: (arena.id, offset) for x, offset in staging.offsets.items()})
            await staging.put(arena)
            if arena.stream is not None and arena.stream not in self.streams:
                self.streams.append(arena.stream)
            try:
                response, payloads, _ = await self._send()
            except _REFUSALS as refusal:
                reusable = bool(refusal.reason) and refusal.metadata.get("buffer_id") != arena.id
                raise
            self.receiving = True
            try:
                await staging.get(arena)
            except _REFUSALS as refusal:
                # A refusal would tell the caller that nothing had changed.
                message = f"The call ran, but its results were lost. Make it again. ({refusal})"
                raise errors.UnavailableError(message, grpc.StatusCode.UNAVAILABLE) from None
            reusable = True
        finally:
            if reusable:
                self.peer.arenas.give_back(arena)
            else:
                self.peer.arenas.discard(arena)
        return self._answer(response, payloads, staging.results, arena.route.path)

    async def _send(self) -> tuple[Any, _wire.Payloads, Path]:
        """Gives the response, and what carried it. If there is none, the server writes no more."""
        results = self.work.results
        buffers = [x.value.buffer for x in results if type(x.value) is BufferTensor]
        regions = [self.mapped[x] for x in results if x in self.mapped]
        if not buffers and not regions:
            return await self._exchange(0)
        call_id = _withdrawal.new_call_id()
        try:
            reply = await self._exchange(call_id)
        except BaseException as problem:
            if not errors.changed_nothing(problem):
                for buffer in buffers:
                    buffer._unanswered[call_id] = None
                if regions:
                    await _withdrawal.take_back(self.transport.link, regions, call_id)
            raise
        if not all(region.is_shared() for region in regions):
            raise errors.unanswered()  # Another call took the array back while this one ran.
        return reply

    async def _exchange(self, call_id: int) -> tuple[Any, _wire.Payloads, Path]:
        peer, work, link = self.peer, self.work, self.transport.link
        request = _messages.encode(work, self.places, call_id, await self._fetch_inline_inputs())
        replica = peer.replica if self.places and not work.replica else work.replica
        path: Path = "inline"
        reply: bytes | None = None
        streamed, endpoint = work.method == "Step", peer.endpoint
        local = _messages.for_stream(request) if streamed and endpoint else None
        if self.streams:  # Only now, so that the request is made while the caller's kernels run.
            await link.drain(self.streams)
        if local and endpoint and sum(map(len, local)) <= endpoint.max_message_bytes:
            reply = await peer.step(link, endpoint, local)
        if reply is not None:
            path = "local_socket"
        elif streamed:
            reply, streamed = await link.step(request, replica, peer.lingers)
        else:
            reply = await link.call(work.method, _messages.join(request), replica)
        response, payloads = _messages.parse(work.method, reply, streamed=streamed)
        return response, payloads, path

    async def _fetch_inline_inputs(self) -> dict[Operand, Any]:
        """Copies the inline inputs that are on the call's GPU to the host, with one wait."""
        if self.gpu < 0:
            return {}
        inline = [x for x in self.work.inputs.values() if x not in self.places]
        on_gpu = [x for x in inline if _arrays.gpu_of(x.value) == self.gpu]
        copies = {x: _copies.queue_to_host(x.value) for x in on_gpu}
        if copies:
            await self.transport.link.drain([sys.modules["torch"].cuda.current_stream(self.gpu)])
        return copies

    def _answer(
        self, response: Any, payloads: _wire.Payloads, staged: dict[Operand, Any], path: Path
    ) -> Answer:
        tensors = {}
        for x in self.work.results:
            if x in self.places:
                tensors[x.name] = staged.get(x, x.value)
                _arrays.note_write(x.value)
            else:
                tensors[x.name] = _messages.decode(self.work, x, response, payloads)
        versions = response.versions if self.work.method == "Step" else ()
        return Answer(tensors, response.times, path, versions)

    def _largest_message(self) -> int:
        sides = (self.work.inputs.values(), self.work.results)
        return max([sum([x.size for x in side if x not in self.places]) for side in sides])
