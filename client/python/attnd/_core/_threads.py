"""Helper threads, for code that a signal mustn't interrupt and for work that outlives its caller.

Python raises KeyboardInterrupt between any two calls in the main thread. gRPC, `threading` and
`concurrent.futures` take their locks in Python, so an interrupt there can leave one held for ever.
The main thread therefore hands such code to a helper, and waits on a queue that is written in C.
"""

from __future__ import annotations

import _thread
import contextvars
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

_T = TypeVar("_T")
_Inbox: TypeAlias = "queue.SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object]]]"

_idle: list[_Inbox] = []


class Outcome(Generic[_T]):
    """A function's result or exception, on its way to another thread.

    An exception holds the frames that it has passed, and their callers'. If one of those still held
    the exception, their tensors would wait for the cycle collector. So `take` gives it up.
    """

    def __init__(self, result: Any = None, problem: BaseException | None = None) -> None:
        self.result, self._problem = result, problem

    def take(self) -> _T:
        """Gives the result, or raises the exception. Call it once."""
        if self._problem is None:
            return self.result  # type: ignore[no-any-return]
        try:
            raise self._problem
        finally:
            self._problem = None


def _outcome_of(function: Callable[[], _T]) -> Outcome[_T]:
    try:
        return Outcome(function())
    except BaseException as problem:
        return Outcome(problem=problem)


def gets_interrupts() -> bool:
    return _thread.get_ident() == threading.main_thread().ident and not sys.is_finalizing()


def hand_over(function: Callable[[], _T], deliver: Callable[[Outcome[_T]], object]) -> None:
    """Has a helper call the function, under this thread's timeout, and then `deliver`."""
    job = functools.partial(contextvars.copy_context().run, function)
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        try:
            _thread.start_new_thread(_serve, (inbox,))
        except RuntimeError:  # The interpreter is exiting, and starts no more.
            deliver(_outcome_of(job))
    inbox.put((job, deliver))


def start(function: Callable[..., _T], *arguments: Any) -> Callable[[], _T]:
    """Calls it in a helper, under this thread's timeout. Gives a function that waits for it."""
    outcomes: queue.SimpleQueue[Outcome[_T]] = queue.SimpleQueue()
    hand_over(functools.partial(function, *arguments), outcomes.put)
    return lambda: outcomes.get().take()


def shielded(function: Callable[..., _T], *arguments: Any) -> _T:
    """Calls it where no interrupt can land. One still ends the wait, and the function runs on."""
    return start(function, *arguments)() if gets_interrupts() else function(*arguments)


class Gate:
    """Keeps other threads from writing to a caller's memory once its call has been given up."""

    def __init__(self) -> None:
        self.closed = False
        self._inside: list[_thread.LockType] = []

    def run(self, write: Callable[..., object], *arguments: Any) -> None:
        """Does nothing if the gate is closed."""
        with (lock := threading.Lock()):
            self._inside.append(lock)
            if not self.closed:
                write(*arguments)

    def close(self) -> None:
        """Waits for the writes that have begun."""
        self.closed = True
        for lock in self._inside:
            with lock:
                pass


def _serve(inbox: _Inbox) -> None:
    while True:
        job, deliver = inbox.get()
        outcome = _outcome_of(job)
        del job  # An idle helper mustn't keep a call's tensors alive.
        _idle.append(inbox)
        deliver(outcome)
        del deliver, outcome


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
