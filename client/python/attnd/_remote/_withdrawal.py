"""Keeps a call that got no answer from writing to its caller's buffers later.

Every use of a `Buffer` goes through the server, so its next use first withdraws such calls. A
mapped array can be used at any time, so its calls are withdrawn before the failure is raised. If
the server doesn't confirm that promptly, the array stops being shared with it.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Collection

from attnd import errors
from attnd._core import _deadline
from attnd._core._executor import replica_of
from attnd._remote._link import Link
from attnd._remote._mapping import Region
from attnd.buffer import BaseBuffer
from attnd.v1 import attention_service_pb2 as pb

_PATIENCE_SECONDS = 1.0


def new_call_id() -> int:
    return secrets.randbits(64) | 1


async def withdraw(link: Link, buffer_id: str, call_id: int) -> None:
    request = pb.WithdrawCallRequest(buffer_id=buffer_id, call_id=call_id)
    await link.call("WithdrawCall", request.SerializeToString(), replica_of(buffer_id))


async def withdraw_unanswered(link: Link, buffer: BaseBuffer) -> None:
    for call_id in list(buffer._unanswered):
        await withdraw(link, buffer.id, call_id)
        buffer._unanswered.pop(call_id, None)


async def take_back(link: Link, written: Collection[Region], call_id: int) -> None:
    """Returns, or raises an interrupt, only once the call can't write to these regions."""
    try:
        # A closed client raises ValueError.
        with (
            _deadline.afresh(_PATIENCE_SECONDS),
            contextlib.suppress(errors.AttndError, ValueError),
        ):
            await withdraw(link, next(iter(written)).buffer_id, call_id)
            written = ()
    finally:
        for region in written:
            if (memory := region.memory()) is not None and memory.shared:
                memory.unshare()
