"""A step that is described once and sent to a server many times, each after the last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from attnd import errors
from attnd._core._executor import Appender
from attnd._core._pytorch import stream_ordered
from attnd._core._waiting import finish
from attnd._core._work import Work
from attnd._remote import _router
from attnd._remote._transport import Transport
from attnd.v1 import attention_service_pb2 as pb


class _Taken(NamedTuple):
    """It is replaced as a whole, so that no interrupt can leave it half changed."""

    steps: int
    versions: Sequence[int]
    next_is_in_doubt: bool = False


class RemoteAppender(Appender):
    """For a blocking client, and PyTorch's tensors. Each step is retried as any other is."""

    def __init__(self, transport: Transport, work: Work) -> None:
        self._transport, self._link, self._work = transport, transport.link, work
        self._operands = [*work.inputs.values(), *work.results]
        self._head = head = pb.StepRequest.FromString(work.head)
        self._first_entries = [(x, x.position, x.tokens, x.serial) for x in head.entries]
        self._taken = _Taken(0, [x.version for x in head.entries])
        self._is_open, self._is_running = True, False
        self._forget_tensors()

    @property
    def is_in_doubt(self) -> bool:
        return self._taken.next_is_in_doubt

    def append(self, *tensors: Any) -> bool:
        try:
            self._is_running = True  # First, so that either `close` or this sees the other.
            # A forked child has another link, and is another writer.
            if not self._is_open or self.is_in_doubt or self._transport.link is not self._link:
                return False
            return self._step(tensors)
        finally:
            self._is_running = False
            self._forget_tensors()

    def appended(self, entry: int) -> tuple[int, int]:
        taken = self._taken
        return taken.steps, taken.versions[entry]

    def close(self) -> None:
        self._is_open = False
        if self._is_running:
            raise errors.layer_busy(self._head.layer)

    @stream_ordered
    def _step(self, tensors: Sequence[Any]) -> bool:
        work, (steps, versions, _) = self._work, self._taken
        for (entry, position, tokens, serial), version in zip(
            self._first_entries, versions, strict=True
        ):
            entry.position, entry.serial = position + steps * tokens, serial + steps
            entry.version = version
        work.head, work.repeatable = self._head.SerializeToString(), True
        for operand, x in zip(self._operands, tensors, strict=True):
            operand.value = x
        for result in work.results:
            result.value = result.value.view(result.shape)

        self._taken = _Taken(steps, versions, next_is_in_doubt=True)
        try:
            answer = finish(_router.compute(self._transport, work))
        except Exception as problem:
            if not errors.changed_nothing(problem):
                raise
            self._taken = _Taken(steps, versions)
            return False
        self._taken, self.path = _Taken(steps + 1, answer.versions), answer.path
        return True

    def _forget_tensors(self) -> None:
        for operand in self._operands:
            operand.value = None
