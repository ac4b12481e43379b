"""Makes a call of each server at once, in threads or through asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeAlias, TypeVar

from attnd._core import _threads
from attnd._core._executor import Executor
from attnd._core._waiting import AsyncWaiter, finish

_T = TypeVar("_T")
Job: TypeAlias = tuple[Executor, Coroutine[Any, Any, _T]]


async def outcomes(jobs: Iterable[Job[_T]]) -> list[_T | Exception]:
    """Each one's result or failure, once all have ended."""
    listed = list(jobs)
    guarded = [_guard(*job) for job in listed]
    if any(isinstance(executor.waiter, AsyncWaiter) for executor, _ in listed):
        return await asyncio.gather(*guarded)
    waits = [_threads.start(finish, job) for job in guarded[1:]]
    return [finish(job) for job in guarded[:1]] + [wait() for wait in waits]


def results(ended: list[_T | Exception]) -> list[_T]:
    """Raises the first failure, if there is one. It empties `ended`, as `Outcome.take` does."""
    try:
        if any(isinstance(x, Exception) for x in ended):
            raise next(x for x in ended if isinstance(x, Exception))
        return [x for x in ended if not isinstance(x, Exception)]
    finally:
        ended.clear()


async def in_parallel(jobs: Iterable[Job[_T]]) -> list[_T]:
    return results(await outcomes(jobs))


async def _guard(executor: Executor, job: Coroutine[Any, Any, _T]) -> _T | Exception:
    try:
        return await job
    except Exception as problem:
        note = f"This came from the split session's part at {executor.address}."
        vars(problem).setdefault("__notes__", []).append(note)  # Python 3.10 has no add_note.
        return problem
