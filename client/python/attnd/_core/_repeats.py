"""A step that is described once and taken many times, as a layer's is while a model decodes.

Describing a step, and noting each session's new position, cost more than its kernels' launch. So
the executor moves the positions on, and a session's handle asks it when it needs one.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from attnd._core import _writers
from attnd._core._executor import Appender
from attnd._core._steps import Progress, describe_step
from attnd.operators import Operator
from attnd.v1 import attention_service_pb2 as pb


@_writers.operation
def appender_for(
    shares: Mapping[Any, int], layer: int, op: Operator, tensors: Mapping[str, Any]
) -> Appender | None:
    """One for steps like this, or None if the executor has none. No step is taken yet.

    Each session must have some of the tokens. Any other change to its layer closes the appender.
    """
    first, writer, head = next(iter(shares)), _writers.Writer().id, pb.StepRequest(layer=layer)
    claims = [session._cursor(layer).claim() for session in shares]
    for claim, (session, tokens) in zip(claims, shares.items(), strict=True):
        (before := claim.progress).check_known()
        head.entries.add(
            session_id=session.id,
            position=before.length,
            tokens=tokens,
            serial=before.serial + 1,
            version=before.version,
            client_state_serial=session._client_state_serial,
            # Only the same writer's next step can take the place of one that got no answer.
            writer=session._writer.id if first._executor.can_lose_answers else writer,
        )
    work = describe_step(head, first._shapes[layer], tensors, op, None)
    appender: Appender | None = first._executor.new_appender(work)
    if appender:
        for entry, (claim, tokens) in enumerate(zip(claims, shares.values(), strict=True)):
            claim.delegate = _writers.Delegate(
                functools.partial(_progress, appender, entry, claim.progress, tokens),
                appender.close,
            )
    return appender


def _progress(appender: Appender, entry: int, before: Progress, tokens: int) -> Progress:
    steps, version = appender.appended(entry)
    after, length = before, before.length + steps * tokens
    if steps:
        after = Progress(length, length - tokens, before.serial + steps, version)
    return after.sent(after.serial + 1, length) if appender.is_in_doubt else after
