"""One writer at a time for each layer, and positions that move exactly when a call returns.

A call that raised must be safe to send again, and Ctrl-C can make one raise at any point, even
after the server has answered. So a call never moves a position itself. It notes what will hold if
it returns, and its outermost frame then sets one flag, as the last thing that it does.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import secrets
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from attnd import errors
from attnd._core import _pytorch

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Operation:
    """One call of a public method."""

    __slots__ = ("returned", "running")

    def __init__(self, running: bool = True) -> None:
        self.running, self.returned = running, False


_NO_OPERATION = _Operation(running=False)
_current = contextvars.ContextVar("attnd_operation", default=_NO_OPERATION)
_claiming = threading.RLock()
_process_id = secrets.randbits(64)


def operation(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a public method that claims layers, as its outermost decorator. It is `untraced` too."""

    @_pytorch.untraced
    def run(this: _Operation, args: Any, kwargs: Any) -> _T:
        context = contextvars.copy_context()
        context.run(_current.set, this)
        return context.run(method, *args, **kwargs)

    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        this = _Operation()
        try:
            result = run(this, args, kwargs)
            # Python checks for signals at calls and loops, and from here on there are none.
            this.returned = True
        finally:
            this.running = False
        return result

    return call


def async_operation(
    method: Callable[_P, Coroutine[Any, Any, _T]],
) -> Callable[_P, Coroutine[Any, Any, _T]]:
    """`operation`, for a coroutine."""

    @functools.wraps(method)
    async def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        this = _Operation()
        _current.set(this)
        try:
            result = await method(*args, **kwargs)
            this.returned = True
        finally:
            this.running = False
        return result

    return call


class Delegate(NamedTuple):
    """What goes on changing a layer after its claim's operation, until the next claim."""

    progress: Callable[[], Any]
    stop: Callable[[], None]


class Claim(Generic[_T]):
    """An operation's sole use of a layer. `progress` stands, unless it returns `if_returned`."""

    __slots__ = ("delegate", "if_returned", "operation", "progress")

    def __init__(self, by: _Operation, progress: _T) -> None:
        self.operation, self.progress = by, progress
        self.if_returned: _T | None = None
        self.delegate: Delegate | None = None

    def outcome(self) -> _T:
        if self.delegate:
            progress: _T = self.delegate.progress()
            return progress
        if self.operation.returned and self.if_returned is not None:
            return self.if_returned
        return self.progress

    def shuts_out(self) -> bool:
        """Whether it keeps this thread or task from the layer."""
        return self.operation.running and self.operation is not _current.get()


class Cursor(Generic[_T]):
    """A handle's record of how far one layer has come, as an immutable value. Thread-safe."""

    __slots__ = ("_claim", "index")

    def __init__(self, index: int, progress: _T) -> None:
        self.index, self._claim = index, Claim(_NO_OPERATION, progress)

    @property
    def progress(self) -> _T:
        return self._claim.outcome()

    def peek(self) -> _T | None:
        """None while another call changes the layer."""
        claim = self._claim
        return None if claim.shuts_out() else claim.outcome()

    def read(self) -> _T:
        """For a call that builds on the layer, and so mustn't begin during a change."""
        if (progress := self.peek()) is None:
            raise errors.layer_busy(self.index)
        return progress

    def stop_delegate(self) -> None:
        """Its next change is then described anew. One that is under way still ends."""
        if delegate := self._claim.delegate:
            with contextlib.suppress(errors.FailedPreconditionError):
                delegate.stop()

    def claim(self) -> Claim[_T]:
        """For an `operation` that changes the layer. The claim ends when that does."""
        with _claiming:
            if (last := self._claim).operation.running and last.shuts_out():
                raise errors.layer_busy(self.index)
            if last.delegate:
                last.delegate.stop()
            self._claim = claim = Claim(_current.get(), last.outcome())
        return claim


class Writer:
    """What a server knows a handle by. A forked process's copy of the handle is another writer."""

    def __init__(self) -> None:
        self._own = secrets.randbits(64)

    @property
    def id(self) -> int:
        return self._own ^ _process_id


def _after_fork() -> None:
    global _claiming, _process_id
    _claiming, _process_id = threading.RLock(), secrets.randbits(64)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
