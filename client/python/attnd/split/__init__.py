"""A session whose heads are divided among several servers, which work on each step at once.

    with attnd.split.create_session([first, second], layers) as session:
        out = session.step(0, q, k, v).out

Tensors and results are whole, and each call is that of `attnd.Session`. `attnd.split.aio` has the
same for asyncio.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from typing_extensions import Self, Unpack

from attnd._core import _writers
from attnd._core._arrays import AnyArray, Array
from attnd._core._calls import Bytes, Labels
from attnd._core._snapshots import File
from attnd._core._waiting import finish
from attnd.client import Client
from attnd.info import SessionInfo
from attnd.inputs import Into, ScoreInputs, StepInputs
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.result import Result
from attnd.split import _parts, aio
from attnd.split._session import BaseSession, step_tensors
from attnd.times import StageTimes

__all__ = ["Session", "aio", "create_session", "import_session", "resume_session"]


def create_session(
    clients: Sequence[Client],
    layers: Iterable[Layer],
    *,
    weights: Sequence[float] | None = None,
    ttl: float | None = None,
    client_state: Bytes = b"",
    labels: Labels = None,
) -> Session:
    """Opens a part in each client's server, or in none. `weights` are their shares of the heads."""
    executors = _parts.executors_of(clients, Client)
    return Session(finish(_parts.create(executors, layers, weights, ttl, client_state, labels)))


def resume_session(clients: Sequence[Client], session_id: str) -> Session:
    """Takes up a split session, given clients of its servers in their order."""
    return Session(finish(_parts.resume(_parts.executors_of(clients, Client), session_id)))


def import_session(clients: Sequence[Client], sources: Sequence[File]) -> Session:
    """A new session of the files of one `export`, in their order, each in that client's server."""
    parts = finish(_parts.import_(_parts.executors_of(clients, Client), sources))
    return finish(Session(parts)._check_imported())


class Session(BaseSession):
    """Leaving its `with` block deletes it. Threads may step different layers at once.

    A step that fails on only some servers is undone on all, and can be sent again.
    """

    @_writers.operation
    def step(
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
        """The result's `times` are those of the slowest server, and its `path` the slowest."""
        tensors = step_tensors(inputs, q=q, k=k, v=v)
        return finish(self._step(layer, tensors, replace, op, into, return_lse, return_state))

    @_writers.operation
    def store(
        self,
        layer: int,
        k: AnyArray,
        v: AnyArray | None = None,
        *,
        replace: bool = False,
        **inputs: Unpack[StepInputs],
    ) -> StageTimes:
        return finish(self._step(layer, step_tensors(inputs, k=k, v=v), replace)).times

    @_writers.operation
    def attend(
        self,
        layer: int,
        q: Array,
        *,
        op: Operator | None = None,
        into: Into = None,
        return_lse: bool = False,
        **inputs: Unpack[ScoreInputs],
    ) -> Result[Array]:
        return finish(
            self._step(layer, step_tensors(inputs, q=q), op=op, into=into, lse=return_lse)
        )

    def info(self) -> SessionInfo:
        """The whole layers, and the memory of all the parts."""
        return finish(self._info())

    def set_client_state(self, client_state: Bytes) -> None:
        finish(self._set_client_state(client_state))

    @_writers.operation
    def sync(self) -> None:
        finish(self._sync())

    @_writers.operation
    def fork(self, *, ttl: float | None = None, labels: Labels = None) -> Session:
        return finish(self._fork(ttl, labels))

    @_writers.operation
    def truncate(self, length: int, layers: Iterable[int] | None = None) -> None:
        finish(self._truncate(length, layers))

    @_writers.operation
    def export(self, targets: Sequence[File]) -> int:
        """Writes each server's part to its own file or path, and gives their bytes in all."""
        return finish(self._export(targets))

    def delete(self) -> None:
        finish(self._delete())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        finish(self._delete(after_failure=exception is not None))
