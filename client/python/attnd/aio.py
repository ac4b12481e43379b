"""The client for asyncio. Each name does what it does in `attnd`, and each call is awaited.

    async with await attnd.aio.connect() as client:
        out = (await client.forward(attnd.Dense(causal=True), q, k, v)).out

A client and its sessions belong to one event loop. A cancelled step moves no position, so it is
safe to send again. Autograd doesn't follow these calls, since its backward pass can't await.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from typing_extensions import Self, Unpack

from attnd._core import _allocation, _arrays, _branches, _calls, _prefixes, _snapshots, _writers
from attnd._core._arrays import AnyArray, Array, Device, DType
from attnd._core._calls import Bytes, Labels
from attnd._core._executor import Executor
from attnd._core._snapshots import File, FilePath
from attnd._core._steps import Target, Tracked, check_batch
from attnd._core._waiting import AsyncWaiter
from attnd._embedded._executor import ADDRESS as EMBEDDED
from attnd._embedded._executor import EmbeddedExecutor
from attnd._remote._dialer import Dialer, resolve
from attnd._remote._executor import RemoteExecutor
from attnd._remote._link import AsyncLink
from attnd.buffer import BaseBuffer, BufferTensor, Data, Location
from attnd.info import ServerInfo, SessionInfo
from attnd.inputs import BackwardInputs, Inputs, Into, ScoreInputs, StepInputs, Tensor
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.paths import Path
from attnd.result import Gradients, Result
from attnd.settings import EngineSettings, as_flags
from attnd.times import StageTimes


async def connect(
    address: str | None = None,
    *,
    timeout: float = 10.0,
    path: Path | None = None,
    retry: float = 60.0,
    call_timeout: float | None = None,
    token: str | None = None,
    tls_ca: FilePath | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
) -> Client:
    if resolve(address) == EMBEDDED:
        return await embed()
    dialer = Dialer(address, token, tls_ca, tls_cert, tls_key)
    return Client(await RemoteExecutor(dialer, path, retry, call_timeout, AsyncLink).open(timeout))


async def embed(**settings: Unpack[EngineSettings]) -> Client:
    waiter = AsyncWaiter()
    return Client(await waiter.block(EmbeddedExecutor, as_flags(settings), waiter))


class Client:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    @property
    def address(self) -> str:
        return self._executor.address

    @property
    def path(self) -> Path:
        return self._executor.path

    async def forward(
        self,
        op: Operator,
        q: Array | BufferTensor[Array],
        k: Tensor,
        v: Tensor,
        *,
        into: Into = None,
        return_lse: bool = False,
        return_state: bool = False,
        **inputs: Unpack[Inputs],
    ) -> Result[Array]:
        tensors = _calls.forward_tensors(q, k, v, inputs)
        return await _calls.forward(self._executor, op, tensors, into, return_lse, return_state)

    async def backward(
        self,
        op: Operator,
        q: Array | BufferTensor[Array],
        k: Tensor,
        v: Tensor,
        d_out: Tensor,
        *,
        into: Into = None,
        return_d_bias: bool = False,
        **inputs: Unpack[BackwardInputs],
    ) -> Gradients[Array]:
        tensors = _calls.backward_tensors(q, k, v, d_out, inputs)
        return await _calls.backward(self._executor, op, tensors, into, return_d_bias)

    async def create_session(
        self,
        layers: Iterable[Layer],
        *,
        ttl: float | None = None,
        client_state: Bytes = b"",
        labels: Labels = None,
    ) -> Session:
        message = await self._executor.call(
            _calls.create_session(layers, ttl, client_state, labels)
        )
        return Session(self._executor, message)

    async def resume_session(self, session_id: str) -> Session:
        return Session(self._executor, await self._executor.call(_calls.get_session(session_id)))

    async def fork_sessions(
        self, sessions: Iterable[Session], *, ttl: float | None = None, labels: Labels = None
    ) -> list[Session]:
        forks = await _branches.fork(self._executor, sessions, ttl, labels)
        return [Session(self._executor, message) for message in forks]

    @_writers.async_operation
    async def truncate_sessions(
        self, lengths: Mapping[Session, int], layers: Iterable[int] | None = None
    ) -> None:
        await _branches.truncate(self._executor, lengths, layers)

    async def find_prefix(self, hashes: Bytes, *, ttl: float | None = None) -> Session | None:
        """A new session of the longest beginning of a text that `keep_prefix` has kept, if any."""
        found = await self._executor.call(_prefixes.find(hashes, ttl))
        return None if found is None else Session(self._executor, found)

    async def forget_prefixes(self) -> None:
        """Drops all the prefixes that have been kept with this client's token."""
        await self._executor.call(_prefixes.forget())

    async def import_session(self, source: File) -> Session:
        return Session(self._executor, await _snapshots.import_(self._executor, source))

    async def list_sessions(
        self, *, labels: Labels = None, limit: int | None = None, after: str = ""
    ) -> list[SessionInfo]:
        return await _calls.list_sessions(self._executor, labels, limit, after)

    async def create_buffer(
        self, size: int, *, location: Location = "device", ttl: float | None = None
    ) -> Buffer:
        return await _allocation.create_buffer(self._executor, Buffer, size, location, ttl)

    async def upload(
        self, x: Array, *, location: Location = "device", into: BufferTensor[Any] | None = None
    ) -> BufferTensor[Array]:
        return await _allocation.upload(self._executor, Buffer, x, location, into)

    async def allocate(
        self, shape: int | Sequence[int], dtype: DType, *, location: Location = "device"
    ) -> BufferTensor[Any]:
        kind = _arrays.kind_for(dtype)
        return await _allocation.allocate(self._executor, Buffer, shape, dtype, location, kind)

    async def download(self, tensor: BufferTensor[Array], *, into: Array | None = None) -> Array:
        return cast(Array, await _allocation.download(tensor, into))

    async def empty(
        self, shape: int | Sequence[int], dtype: DType, *, device: Device | None = None
    ) -> Any:
        return await _allocation.empty(self._executor, shape, dtype, device)

    async def empty_like(self, x: Array) -> Array:
        return cast(Array, await _allocation.empty_like(self._executor, x))

    def is_mapped(self, x: AnyArray) -> bool:
        return self._executor.is_mapped(x)

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        return await self._executor.call(_calls.server_info(timeout))

    async def close(self) -> None:
        await self._executor.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Buffer(BaseBuffer):
    async def write(self, data: Data, offset: int = 0) -> None:
        await self._write(data, offset)

    async def read(self, offset: int = 0, size: int | None = None) -> bytearray:
        return await self._read(offset, size)

    async def renew(self) -> None:
        await self._renew()

    async def delete(self) -> None:
        await self._delete()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, exception: BaseException | None, _: object) -> None:
        await self._delete(after_failure=exception is not None)


class _Steps(ABC):
    _executor: Executor

    @_writers.async_operation
    async def step(
        self,
        layer: int,
        q: Array | BufferTensor[Array],
        k: Tensor,
        v: Tensor | None = None,
        *,
        replace: bool | Collection[Session] = False,
        op: Operator | None = None,
        into: Into = None,
        return_lse: bool = False,
        return_state: bool = False,
        **inputs: Unpack[StepInputs],
    ) -> Result[Array]:
        target = Target(self._executor, self._shares(), layer, replace)
        return await target.step((q, k, v), inputs, op, into, return_lse, return_state)

    @_writers.async_operation
    async def store(
        self,
        layer: int,
        k: Tensor,
        v: Tensor | None = None,
        *,
        replace: bool | Collection[Session] = False,
        **inputs: Unpack[StepInputs],
    ) -> StageTimes:
        return await Target(self._executor, self._shares(), layer, replace).store(k, v, inputs)

    async def attend(
        self,
        layer: int,
        q: Array | BufferTensor[Array],
        *,
        op: Operator | None = None,
        into: Into = None,
        return_lse: bool = False,
        **inputs: Unpack[ScoreInputs],
    ) -> Result[Array]:
        return await Target(self._executor, self._shares(), layer).attend(
            q, inputs, op, into, return_lse
        )

    @abstractmethod
    def _shares(self) -> Mapping[Session, int | None]: ...


class Session(Tracked, _Steps):
    """Tasks may step different layers at once. A call on a layer that is changing is refused."""

    async def info(self) -> SessionInfo:
        return await self._info()

    async def set_client_state(self, client_state: Bytes) -> None:
        await self._set_client_state(client_state)

    async def sync(self) -> None:
        await self._executor.call(_calls.sync_session(self.id, self._known_versions()))

    async def fork(self, *, ttl: float | None = None, labels: Labels = None) -> Session:
        (message,) = await _branches.fork(self._executor, [self], ttl, labels)
        return Session(self._executor, message)

    @_writers.async_operation
    async def truncate(self, length: int, layers: Iterable[int] | None = None) -> None:
        await _branches.truncate(self._executor, {self: length}, layers)

    async def keep_prefix(
        self, hashes: Bytes, *, client_state: Bytes = b"", only_whole: bool = False
    ) -> bool:
        """Keeps what the session now holds for `find_prefix`, and says whether there was room.

        Args:
            hashes: 16 bytes for each token, which stand for it, all before it, and the model.
            client_state: That of the sessions that are made of it.
            only_whole: It is never cut, as when `client_state` holds for its last token alone.
        """
        return await self._executor.call(_prefixes.keep(self, hashes, client_state, only_whole))

    async def export(self, target: File) -> int:
        request = _calls.export_request(self.id, self._known_versions())
        return await _snapshots.export(self._executor, request, target)

    async def delete(self) -> None:
        await _calls.delete_session(self._executor, self.id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, exception: BaseException | None, _: object) -> None:
        await _calls.delete_session(self._executor, self.id, after_failure=exception is not None)

    def _shares(self) -> Mapping[Session, int | None]:
        return {self: None}


class Batch(_Steps):
    def __init__(self, tokens: Mapping[Session, int]) -> None:
        check_batch(tokens)
        self._tokens = dict(tokens)
        self._executor = next(iter(tokens))._executor

    def _shares(self) -> Mapping[Session, int | None]:
        return self._tokens
