"""The time by which the calls of a thread, or of an asyncio task, must end."""

from __future__ import annotations

import contextlib
import contextvars
import math
import time
from collections.abc import Iterator

from attnd import errors

_end = contextvars.ContextVar("attnd_deadline", default=math.inf)
_UNLIMITED = contextlib.nullcontext()


def timeout(seconds: float | None) -> contextlib.AbstractContextManager[None]:
    """Limits all the calls in its `with` block together, their retries included.

    A call that runs out of time raises UnavailableError with the reason `TIMED_OUT`, and like any
    with no answer may have run. Of two nested limits, the one that ends first counts.
    """
    if seconds is None:
        return _UNLIMITED
    check("timeout", seconds)
    return _limit(seconds, nested=True)


def afresh(seconds: float) -> contextlib.AbstractContextManager[None]:
    """For the clean-up after a call, which gets this long even if the call's time is up."""
    return _limit(seconds, nested=False)


def check(name: str, seconds: float | None) -> None:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"{name} is {seconds}, but must be a positive number of seconds, or None.")


def is_limited() -> bool:
    return _end.get() != math.inf


def remaining() -> float:
    return _end.get() - time.monotonic()


def for_wait(most: float | None = None) -> float | None:
    """The seconds that a wait may take, or None for any number. Raises if the time is up."""
    if (left := remaining()) <= 0:
        raise errors.timed_out()
    if left == math.inf:
        return most
    return left if most is None else min(left, most)


@contextlib.contextmanager
def _limit(seconds: float, *, nested: bool) -> Iterator[None]:
    token = _end.set(min(time.monotonic() + seconds, _end.get() if nested else math.inf))
    try:
        yield
    finally:
        _end.reset(token)
