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
from typing import Any, TypeAlias, TypeVar

_T = TypeVar("_T")
Outcomes: TypeAlias = "queue.SimpleQueue[tuple[Any, BaseException | None]]"
"""Gets a result and None, or else None and an exception."""
_Inbox: TypeAlias = "queue.SimpleQueue[tuple[Callable[[], Any], Outcomes]]"

_idle: list[_Inbox] = []


def gets_interrupts() -> bool:
    return _thread.get_ident() == threading.main_thread().ident and not sys.is_finalizing()


def start(function: Callable[..., _T], *arguments: Any) -> Callable[[], _T]:
    """Calls it in a helper, under this thread's timeout. Gives a function that waits for it."""
    job = functools.partial(contextvars.copy_context().run, function, *arguments)
    outcomes: Outcomes = queue.SimpleQueue()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        try:
            _thread.start_new_thread(_serve, (inbox,))
        except RuntimeError:  # The interpreter is exiting, and starts no more.
            outcomes.put(outcome_of(job))
    inbox.put((job, outcomes))
    return lambda: unpack(outcomes.get())


def shielded(function: Callable[..., _T], *arguments: Any) -> _T:
    """Calls it where no interrupt can land. One still ends the wait, and the function runs on."""
    return start(function, *arguments)() if gets_interrupts() else function(*arguments)


def outcome_of(function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return function(), None
    except BaseException as problem:
        return None, problem


def unpack(outcome: tuple[Any, BaseException | None]) -> Any:
    if outcome[1] is None:
        return outcome[0]
    try:
        raise outcome[1]
    finally:
        del outcome  # Or the traceback would hold its own exception, and so the call's tensors.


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
        job, outcomes = inbox.get()
        outcome = outcome_of(job)
        del job  # An idle helper mustn't keep a call's tensors alive.
        _idle.append(inbox)
        outcomes.put(outcome)
        del outcomes, outcome


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
