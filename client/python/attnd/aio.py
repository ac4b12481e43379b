"""The client for asyncio. Each name does what it does in `attnd`, and each call is awaited.

    async with await attnd.aio.connect() as client:
        out = (await client.forward(attnd.Dense(causal=True), q, k, v)).out

A client and its sessions belong to one event loop. A cancelled step moves no position, so it is
safe to send again.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Self, Unpack

from attnd import _calls
from attnd._arrays import AnyArray, Array
from attnd._steps import Target, Tracked, check_batch
from attnd._transport import AsyncTransport
from attnd.errors import AttndError, NotFoundError
from attnd.info import ServerInfo, SessionInfo
from attnd.inputs import BackwardInputs, Inputs, StepInputs
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.result import Gradients, Result
from attnd.times import StageTimes
from attnd.v1 import session_pb2


async def connect(address: str | None = None, *, timeout: float = 10.0) -> Client:
    client = Client(AsyncTransport(address))
    try:
        await client.info(timeout=timeout)
    except BaseException:
        await client.close()
        raise
    return client


class Client:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    @property
    def address(self) -> str:
        return self._transport.address

    async def forward(
        self,
        op: Operator,
        q: Array,
        k: AnyArray,
        v: AnyArray,
        *,
        return_lse: bool = False,
        return_state: bool = False,
        **inputs: Unpack[Inputs],
    ) -> Result[Array]:
        call = _calls.forward(op, q, k, v, inputs, return_lse, return_state)
        return await self._transport.run(call)

    async def backward(
        self,
        op: Operator,
        q: Array,
        k: AnyArray,
        v: AnyArray,
        d_out: AnyArray,
        **inputs: Unpack[BackwardInputs],
    ) -> Gradients[Array]:
        return await self._transport.run(_calls.backward(op, q, k, v, d_out, inputs))

    async def create_session(self, layers: Iterable[Layer], *, ttl: float | None = None) -> Session:
        message = await self._transport.run(_calls.create_session(layers, ttl))
        return Session(self._transport, message)

    async def resume_session(self, session_id: str) -> Session:
        return Session(self._transport, await self._transport.run(_calls.get_session(session_id)))

    async def list_sessions(self) -> list[SessionInfo]:
        sessions: list[SessionInfo] = []
        token = ""
        while token := await self._transport.run(_calls.list_page(sessions, token)):
            pass
        return sessions

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        return await self._transport.run(_calls.server_info(timeout))

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _Steps(ABC):
    _transport: AsyncTransport

    async def step(
        self,
        layer: int,
        q: Array,
        k: AnyArray,
        v: AnyArray,
        *,
        replace: bool | Collection[Session] = False,
        op: Operator | None = None,
        return_lse: bool = False,
        return_state: bool = False,
        **inputs: Unpack[StepInputs],
    ) -> Result[Array]:
        target = Target(self._shares(), layer, replace)
        return await self._transport.run(target.step(q, k, v, inputs, op, return_lse, return_state))

    async def store(
        self,
        layer: int,
        k: AnyArray,
        v: AnyArray,
        *,
        replace: bool | Collection[Session] = False,
        **inputs: Unpack[StepInputs],
    ) -> StageTimes:
        return await self._transport.run(Target(self._shares(), layer, replace).store(k, v, inputs))

    async def attend(
        self, layer: int, q: Array, *, op: Operator | None = None, return_lse: bool = False
    ) -> Result[Array]:
        return await self._transport.run(Target(self._shares(), layer).attend(q, op, return_lse))

    @abstractmethod
    def _shares(self) -> Mapping[Session, int | None]: ...


class Session(Tracked, _Steps):
    """Tasks may step different layers at once, but not the same one."""

    def __init__(self, transport: AsyncTransport, message: session_pb2.Session) -> None:
        super().__init__(message)
        self._transport = transport

    async def info(self) -> SessionInfo:
        return SessionInfo.from_proto(await self._transport.run(_calls.get_session(self.id)))

    async def delete(self) -> None:
        with contextlib.suppress(NotFoundError):
            await self._transport.run(_calls.delete_session(self.id))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, exception: BaseException | None, _: object) -> None:
        try:
            await self.delete()
        except AttndError:
            if exception is None:
                raise

    def _shares(self) -> Mapping[Session, int | None]:
        return {self: None}


class Batch(_Steps):
    def __init__(self, tokens: Mapping[Session, int]) -> None:
        check_batch(tokens)
        self._tokens = dict(tokens)
        self._transport = next(iter(tokens))._transport

    def _shares(self) -> Mapping[Session, int | None]:
        return self._tokens
