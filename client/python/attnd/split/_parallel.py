"""Makes a call of each server at once, in threads or through asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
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


def results(ended: Sequence[_T | Exception]) -> list[_T]:
    """Or raises the first failure."""
    values = []
    for outcome in ended:
        if isinstance(outcome, Exception):
            raise outcome
        values.append(outcome)
    return values


async def in_parallel(jobs: Iterable[Job[_T]]) -> list[_T]:
    return results(await outcomes(jobs))


async def _guard(executor: Executor, job: Coroutine[Any, Any, _T]) -> _T | Exception:
    try:
        return await job
    except Exception as problem:
        note = f"This came from the split session's part at {executor.address}."
        vars(problem).setdefault("__notes__", []).append(note)  # Python 3.10 has no add_note.
        return problem
