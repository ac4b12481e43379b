"""The exceptions for calls that failed. A call that the server refuses changes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import grpc

from attnd._core import _wire
from attnd.v1 import attention_service_pb2


class AttndError(Exception):
    """A failed call, with the server's message.

    `reason` and `metadata` are those of the status's `google.rpc.ErrorInfo`. They are empty if the
    failure didn't come from the server, as when it can't be reached. `retried` says that an earlier
    try of the call got no answer, so that the server may have taken that one.
    """

    retried = False

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode = grpc.StatusCode.UNKNOWN,
        reason: str = "",
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.reason = reason
        self.metadata = dict(metadata or {})


class InvalidArgumentError(AttndError, ValueError):
    """The request is wrong, whatever the server's state."""


class NotFoundError(AttndError):
    """The session or buffer was deleted, has expired, or never existed."""


class FailedPreconditionError(AttndError):
    """The call doesn't fit its session, as when another writer or thread has changed it."""


class ResourceExhaustedError(AttndError):
    """The request is too big, or the server is full. Its sessions stay usable."""


class UnauthenticatedError(AttndError):
    """The server wants a token, and got none that it knows."""


class UnavailableError(AttndError):
    """The server can't be reached just now. This is the only error that invites a plain retry."""


_CLASSES: dict[grpc.StatusCode, type[AttndError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPreconditionError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
    grpc.StatusCode.UNAUTHENTICATED: UnauthenticatedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
}
# A server that stops cancels the calls that have just arrived. A client that cancels a call of its
# own has closed or stopped waiting, so it retries nothing either way.
_CODES = {code.value[0]: code for code in grpc.StatusCode} | {
    grpc.StatusCode.CANCELLED.value[0]: grpc.StatusCode.UNAVAILABLE
}


def closed(address: str) -> ValueError:
    return ValueError(f"The client of {address} is closed. Connect again.")


def unanswered() -> UnavailableError:
    message = "The connection to the server ended before it answered. Send the call again."
    return UnavailableError(message, grpc.StatusCode.UNAVAILABLE)


def timed_out() -> UnavailableError:
    message = "The call got no answer within its timeout. It may have run, and can be sent again."
    return UnavailableError(message, grpc.StatusCode.UNAVAILABLE, "TIMED_OUT")


def unfit(reason: str, message: str, **metadata: str) -> FailedPreconditionError:
    """A refusal that the client makes for itself."""
    return FailedPreconditionError(message, grpc.StatusCode.FAILED_PRECONDITION, reason, metadata)


def layer_busy(layer: int) -> FailedPreconditionError:
    return unfit(
        "LAYER_BUSY",
        f"Another thread or task is changing layer {layer} of this session. Wait for its call, or "
        "give each a fork of its own.",
    )


def client_state_lost(session_id: str) -> FailedPreconditionError:
    return unfit(
        "CLIENT_STATE_LOST",
        f"The server crashed, and took the client_state of session {session_id} back to its last "
        "checkpoint. Set it again, or resume the session to go on from there.",
        session_id=session_id,
    )


def sinks_in_doubt() -> FailedPreconditionError:
    return unfit(
        "IN_DOUBT",
        "A step with sink_k got no answer, so the server may have the old sinks or the new. Send a "
        "step with sink_k, or call resume_session to go on from whatever the server has.",
    )


def in_doubt(position: int) -> FailedPreconditionError:
    return unfit(
        "IN_DOUBT",
        f"A step or truncation at position {position} got no answer, so the server may or may not "
        "have taken it. Send it again, truncate to there, or call resume_session to go on from "
        "whatever the server has.",
    )


def changed_nothing(problem: BaseException) -> bool:
    """Whether a call that raised this was refused, by the server or before it was sent."""
    if isinstance(problem, AttndError):
        unanswered = problem.retried or isinstance(problem, UnavailableError)
        return problem.code in _CLASSES and not unanswered
    return isinstance(problem, TypeError | ValueError | NotImplementedError)


def from_refusal(refusal: attention_service_pb2.Refusal) -> AttndError:
    code = _CODES.get(refusal.code, grpc.StatusCode.UNKNOWN)
    return _CLASSES.get(code, AttndError)(refusal.message, code, refusal.reason, refusal.metadata)


def from_rpc(failure: grpc.RpcError, address: str) -> AttndError:
    trailers: Any = failure.trailing_metadata() or ()
    reason, metadata = _read_error_info(dict(trailers).get("grpc-status-details-bin", b""))
    status = attention_service_pb2.Refusal(
        code=failure.code().value[0], message=failure.details(), reason=reason, metadata=metadata
    )
    return from_status(status, address)


def from_status(status: attention_service_pb2.Refusal, address: str) -> AttndError:
    """For the status of a gRPC call, which may be the server's or gRPC's own."""
    code, message = _CODES.get(status.code, grpc.StatusCode.UNKNOWN), status.message
    reason, metadata = status.reason, status.metadata
    if not reason and code in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN):
        # The server's own errors all have a reason. gRPC makes these up when a proxy that has lost
        # its server resets the call, or ends it with no status.
        code, message = grpc.StatusCode.UNAVAILABLE, f"The call was cut off. gRPC says: {message}"
    elif not reason and code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        code = grpc.StatusCode.UNAVAILABLE
        message = (
            f"No answer from {address}. Is attnd running there? Do both ends agree on TLS? "
            f"gRPC says: {message}"
        )
    return _CLASSES.get(code, AttndError)(message, code, reason, metadata)


def _read_error_info(status: bytes) -> tuple[str, dict[str, str]]:
    """Reads a `google.rpc.Status` by field number, which spares users Google's common protos."""
    for detail in _wire.values(memoryview(status), 3):
        if _text(detail, 1).endswith("/google.rpc.ErrorInfo"):
            for info in _wire.values(detail, 2):
                return _text(info, 1), {_text(x, 1): _text(x, 2) for x in _wire.values(info, 3)}
    return "", {}


def _text(message: memoryview, number: int) -> str:
    return b"".join(_wire.values(message, number)).decode(errors="replace")
