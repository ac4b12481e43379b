"""Split sessions for asyncio. Each name does what it does in `attnd.split`, and is awaited."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from typing_extensions import Self, Unpack

from attnd._core import _writers
from attnd._core._arrays import AnyArray, Array
from attnd._core._calls import Bytes, Labels
from attnd._core._snapshots import File
from attnd.aio import Client
from attnd.info import SessionInfo
from attnd.inputs import Into, ScoreInputs, StepInputs
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.result import Result
from attnd.split import _parts
from attnd.split._session import BaseSession, step_tensors
from attnd.times import StageTimes


async def create_session(
    clients: Sequence[Client],
    layers: Iterable[Layer],
    *,
    weights: Sequence[float] | None = None,
    ttl: float | None = None,
    client_state: Bytes = b"",
    labels: Labels = None,
) -> Session:
    executors = _parts.executors_of(clients, Client)
    return Session(await _parts.create(executors, layers, weights, ttl, client_state, labels))


async def resume_session(clients: Sequence[Client], session_id: str) -> Session:
    return Session(await _parts.resume(_parts.executors_of(clients, Client), session_id))


async def import_session(clients: Sequence[Client], sources: Sequence[File]) -> Session:
    parts = await _parts.import_(_parts.executors_of(clients, Client), sources)
    return await Session(parts)._check_imported()


class Session(BaseSession):
    @_writers.async_operation
    async def step(
        self,
        layer: int,
        q: Array,
        k: AnyArray,
        v: AnyArray | None = None,
        *,
        replace: bool = False,
        op: Operator | None = None,
        into: Into = None,
        return_lse: bool = False,
        return_state: bool = False,
        **inputs: Unpack[StepInputs],
    ) -> Result[Array]:
        tensors = step_tensors(inputs, q=q, k=k, v=v)
        return await self._step(layer, tensors, replace, op, into, return_lse, return_state)

    @_writers.async_operation
    async def store(
        self,
        layer: int,
        k: AnyArray,
        v: AnyArray | None = None,
        *,
        replace: bool = False,
        **inputs: Unpack[StepInputs],
    ) -> StageTimes:
        return (await self._step(layer, step_tensors(inputs, k=k, v=v), replace)).times

    @_writers.async_operation
    async def attend(
        self,
        layer: int,
        q: Array,
        *,
        op: Operator | None = None,
        into: Into = None,
        return_lse: bool = False,
        **inputs: Unpack[ScoreInputs],
    ) -> Result[Array]:
        return await self._step(layer, step_tensors(inputs, q=q), op=op, into=into, lse=return_lse)

    async def info(self) -> SessionInfo:
        return await self._info()

    async def set_client_state(self, client_state: Bytes) -> None:
        await self._set_client_state(client_state)

    @_writers.async_operation
    async def sync(self) -> None:
        await self._sync()

    @_writers.async_operation
    async def fork(self, *, ttl: float | None = None, labels: Labels = None) -> Session:
        return await self._fork(ttl, labels)

    @_writers.async_operation
    async def truncate(self, length: int, layers: Iterable[int] | None = None) -> None:
        await self._truncate(length, layers)

    @_writers.async_operation
    async def export(self, targets: Sequence[File]) -> int:
        return await self._export(targets)

    async def delete(self) -> None:
        await self._delete()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, exception: BaseException | None, _: object) -> None:
        await self._delete(after_failure=exception is not None)
