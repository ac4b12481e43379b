"""The two ways in which a client waits: by blocking, or through asyncio.

All else is written once, as coroutines. Those of a blocking client never suspend, so `finish` runs
one to its end with no event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from attnd._core import _threads

if TYPE_CHECKING:
    import torch

_T = TypeVar("_T")


def finish(coroutine: Coroutine[Any, Any, _T]) -> _T:
    try:
        # In a context of its own, so that no interrupt can leave a call's timeout in force.
        contextvars.copy_context().run(coroutine.send, None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise TypeError("A blocking call was given a part of an asyncio client.")


class Waiter:
    """It blocks the caller's thread."""

    async def block(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Calls a function that takes a while, perhaps in another thread."""
        return function(*arguments)

    async def create(self, make: Callable[[], _T], undo: Callable[[_T], object]) -> _T:
        """Calls `make` where no interrupt can lose its result.

        If the wait is interrupted or cancelled, `undo` gets that result instead. It mustn't block.
        """
        made: list[_T] = []
        given_up = False

        def run() -> _T:
            made.append(result := make())
            clean_up()
            return result

        def clean_up() -> None:
            if given_up:
                with contextlib.suppress(IndexError):  # Both threads come here, and one gets it.
                    undo(made.pop())

        try:
            return await self.block(_threads.shielded, run)
        except BaseException:
            given_up = True
            clean_up()
            raise

    async def drain(self, streams: Sequence[torch.cuda.Stream]) -> None:
        for stream in streams:
            stream.synchronize()


class AsyncWaiter(Waiter):
    """It leaves the event loop free."""

    async def block(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.to_thread(function, *arguments)

    async def drain(self, streams: Sequence[torch.cuda.Stream]) -> None:
        for stream in streams:
            if not stream.query():
                await self.block(stream.synchronize)
