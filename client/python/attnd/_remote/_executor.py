"""The executor's interface, over a transport: tensors, snapshots and buffers."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from attnd import errors
from attnd._core import _arrays, _wire
from attnd._core._arrays import AnyArray, Kind, Shape
from attnd._core._executor import Answer, Appender, replica_of
from attnd._core._snapshots import CHUNK_BYTES, Reader, Writer
from attnd._core._work import Work
from attnd._remote import _copies, _router, _withdrawal
from attnd._remote._appender import RemoteAppender
from attnd._remote._channel import Channel
from attnd._remote._link import BlockingLink
from attnd._remote._peer import Peer
from attnd._remote._transport import Transport, is_full
from attnd.buffer import BaseBuffer
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2, session_pb2
from attnd.v1.tensor_pb2 import DataType

# Below this, mapping a buffer takes longer than sending the bytes.
_MIN_MAPPED_BYTES = 1 << 20


class RemoteExecutor(Transport):
    """A snapshot has its own connection, so it holds up no step, and closing that cancels it."""

    can_lose_answers = True

    async def open(self, timeout: float) -> RemoteExecutor:
        """Greets the server, or else closes."""
        try:
            await self.greet(timeout=timeout)
        except BaseException:
            await self.close()
            raise
        return self

    async def compute(self, work: Work) -> Answer:
        return await _router.compute(self, work)

    def new_appender(self, work: Work) -> Appender | None:
        takes = all(
            _arrays.is_torch(x.value) and x.value.is_contiguous() for x in work.inputs.values()
        )
        return RemoteAppender(self, work) if takes and isinstance(self.link, BlockingLink) else None

    async def export_session(self, request: pb.ExportSessionRequest, writer: Writer) -> None:
        async def attempt() -> None:
            with self.spare_channel() as channel:
                await self.link.block(_download, channel, request, writer)

        await self.retrying(attempt, lambda: not writer.size)

    async def import_session(self, reader: Reader) -> session_pb2.Session:
        async def attempt(home: str) -> session_pb2.Session:
            with self.spare_channel() as channel:
                return await self.link.block(_upload, channel, home, reader)

        return await self.at_home(attempt, lambda: not reader.started)

    async def create_buffer(self, request: pb.CreateBufferRequest) -> buffer_pb2.Buffer:
        return await self.with_peer("", Transport.create_buffer_at, request)

    async def write_buffer(self, buffer: BaseBuffer, offset: int, array: AnyArray) -> None:
        async def put(mapping: Any) -> None:
            call_id = _withdrawal.new_call_id()
            try:
                await _copies.put(self, buffer.id, mapping, [(offset, array)], call_id)
            except BaseException:
                buffer._unanswered[call_id] = None
                raise

        await self._copy(put, buffer, offset, array)

    async def read_buffer(self, buffer: BaseBuffer, offset: int, array: AnyArray) -> None:
        get = functools.partial(_copies.get, self, buffer.id, arrays=[(offset, array)])
        await self._copy(get, buffer, offset, array)

    async def mapped_array(self, dtype: DataType, shape: Shape, kind: Kind) -> AnyArray | None:
        return await self.with_peer("", _mapped_array, dtype, shape, kind)

    async def _copy(
        self,
        copy: Callable[[Any], Awaitable[None]],
        buffer: BaseBuffer,
        offset: int,
        array: AnyArray,
    ) -> None:
        """Calls `copy` with the buffer's bytes if they are worth mapping, and else with None."""

        async def attempt(_: Transport, peer: Peer) -> None:
            await _withdrawal.withdraw_unanswered(self.link, buffer)
            gpu = -1 if buffer.location == "host" else _arrays.gpu_of(array)
            reachable = buffer.location == "host" or peer.shares_gpu(gpu)
            worthwhile = array.nbytes >= _MIN_MAPPED_BYTES and offset % array.itemsize == 0
            mapped = None
            if "shared_memory" in peer.paths and reachable and worthwhile:
                mapped = await self.map(peer, buffer._message, gpu, populate=False)
            await copy(mapped.array if mapped else None)

        await self.with_peer(replica_of(buffer.id), attempt)


def _download(channel: Channel, request: pb.ExportSessionRequest, writer: Writer) -> None:
    replica = replica_of(request.session_id)
    for reply in channel.download("ExportSession", request.SerializeToString(), replica):
        writer.write(pb.ExportSessionResponse.FromString(reply).data)


def _upload(channel: Channel, replica: str, reader: Reader) -> session_pb2.Session:
    # gRPC would start to read the file before it knew whether a server is there.
    info = pb.GetServerInfoResponse.FromString(channel.call("GetServerInfo", b"", replica))
    chunks = reader.chunks(min(CHUNK_BYTES, info.limits.max_message_bytes // 2))
    requests = (
        b"".join(_wire.nest(pb.ImportSessionRequest.DATA_FIELD_NUMBER, [x])) for x in chunks
    )
    reply = channel.upload("ImportSession", requests, info.replica)
    return pb.ImportSessionResponse.FromString(reply).session


async def _mapped_array(
    transport: Transport, peer: Peer, dtype: DataType, shape: Shape, kind: Kind
) -> AnyArray | None:
    like = _arrays.empty(dtype, (0,), kind)
    size, gpu = _arrays.size_of(dtype, shape), _arrays.gpu_in(kind)
    on_host = kind == _arrays.on_host(kind)
    if not size or not ("shared_memory" in peer.paths if on_host else peer.shares_gpu(gpu)):
        return None
    location = buffer_pb2.LOCATION_HOST if on_host else buffer_pb2.LOCATION_DEVICE
    try:
        request = pb.CreateBufferRequest(size=size, location=location)
        buffer = await transport.create_buffer_at(peer, request)
    except errors.ResourceExhaustedError as problem:
        if is_full(problem):
            return None
        raise
    mapped = None
    try:
        mapped = await transport.map(peer, buffer, gpu)
    finally:
        transport.upkeep.tie(buffer, mapped.memory if mapped else None)
    if mapped is None:
        return None
    peer.regions.add(buffer, mapped.memory)
    array: AnyArray = _arrays.view(mapped.array[:size], like, shape)
    return array
