"""What carries out a client's calls: a server, or an engine in this process."""

from __future__ import annotations

import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from attnd._core._arrays import AnyArray, Kind, Shape
from attnd._core._waiting import Waiter
from attnd.paths import Path
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2, session_pb2
from attnd.v1.tensor_pb2 import DataType

if TYPE_CHECKING:
    from attnd._core._snapshots import Reader, Writer
    from attnd._core._upkeep import Upkeep
    from attnd._core._work import Work
    from attnd.buffer import BaseBuffer

_T = TypeVar("_T")


@dataclass(slots=True)
class Call(Generic[_T]):
    """A request with no tensors, and how to make the caller's result of its reply."""

    method: str
    request: Message
    response: type[Message]
    finish: Callable[[Any], _T]
    replica: str = ""
    timeout: float | None = None
    undo: Callable[[Upkeep, _T], None] | None = None
    """Drops what the call has made, if its caller gave up before the reply came."""

    def read(self, reply: bytes) -> _T:
        return self.finish(self.response.FromString(reply))


class Answer(NamedTuple):
    """What a call with tensors gives."""

    tensors: dict[str, Any]
    times: pb.StageTimes
    path: Path
    versions: Sequence[int] = ()
    """From a step: that of each session's layer after it."""


class Appender(ABC):
    """A step that has been described, and can be taken again and again, each after the last."""

    path: Path

    @property
    def is_in_doubt(self) -> bool:
        """Whether the step after those that it has `appended` got no answer. It takes no more."""
        return False

    @abstractmethod
    def append(self, *tensors: Any) -> bool:
        """Takes the inputs and then the results, which lie in memory as those described did.

        False if it changed nothing. An ordinary step will then do, or raise the reason.
        """

    @abstractmethod
    def appended(self, entry: int) -> tuple[int, int]:
        """How many steps it has taken, and the version of that session's layer after them."""

    @abstractmethod
    def close(self) -> None:
        """From now on `append` does nothing."""


class Executor(ABC):
    """Thread-safe if its waiter blocks, and else for one event loop."""

    address: str
    closed: bool
    waiter: Waiter
    upkeep: Upkeep
    can_lose_answers = False

    @property
    @abstractmethod
    def path(self) -> Path:
        """The fastest that is available."""

    @abstractmethod
    async def call(self, call: Call[_T], *, retry: bool = True) -> _T: ...

    @abstractmethod
    async def compute(self, work: Work) -> Answer: ...

    @abstractmethod
    async def export_session(self, request: pb.ExportSessionRequest, writer: Writer) -> None: ...

    @abstractmethod
    async def import_session(self, reader: Reader) -> session_pb2.Session: ...

    @abstractmethod
    async def create_buffer(self, request: pb.CreateBufferRequest) -> buffer_pb2.Buffer: ...

    @abstractmethod
    async def write_buffer(self, buffer: BaseBuffer, offset: int, array: AnyArray) -> None: ...

    @abstractmethod
    async def read_buffer(self, buffer: BaseBuffer, offset: int, array: AnyArray) -> None: ...

    @abstractmethod
    def new_appender(self, work: Work) -> Appender | None:
        """For a step, if its appenders take such tensors."""

    async def mapped_array(self, dtype: DataType, shape: Shape, kind: Kind) -> AnyArray | None:
        """One in memory that a server shares, if there is a server that can."""
        return None

    def is_mapped(self, x: AnyArray) -> bool:
        return False

    @abstractmethod
    async def close(self) -> None: ...


BY_KEY: weakref.WeakValueDictionary[int, Executor] = weakref.WeakValueDictionary()
_keys = itertools.count()


def new_key(executor: Executor) -> int:
    """The number by which a compiled graph finds the executor in `BY_KEY`."""
    BY_KEY[key := next(_keys)] = executor
    return key


def replica_of(id_: str) -> str:
    """Whose session or buffer that is."""
    return id_.rpartition(".")[0]


def encode_ttl(ttl: float | None) -> Duration | None:
    if ttl is None:
        return None
    if not 0 < ttl < math.inf:
        raise ValueError(f"ttl is {ttl}, but must be a positive number of seconds.")
    duration = Duration()
    duration.FromNanoseconds(math.ceil(ttl * 1e9))
    return duration
