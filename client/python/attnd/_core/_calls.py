"""The calls that step no session, for either client."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from attnd import operators
from attnd._core import _arrays, _deadline, _pytorch, _work
from attnd._core._executor import Answer, Call, Executor, encode_ttl, replica_of
from attnd.errors import AttndError, FailedPreconditionError, NotFoundError
from attnd.info import ServerInfo, SessionInfo
from attnd.inputs import BackwardInputs, Inputs, Into, Tensor, check_names
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.result import Gradients, Result
from attnd.times import StageTimes
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2, session_pb2

Bytes: TypeAlias = bytes | bytearray | memoryview
Labels: TypeAlias = Mapping[str, str] | None

_LARGEST_PAGE = 1000
_CLEAN_UP_SECONDS = 5.0


def forward_tensors(q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> dict[str, Any]:
    """What `forward` takes, by name."""
    check_names(inputs, Inputs)
    return _pytorch.autocast({"q": q, "k": k, "v": v, **inputs})


def seeded(op: Operator, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """With a `dropout_seed`, if one is needed and none came.

    It is from the generator that `torch.manual_seed` sets and that checkpointing restores. That is
    the CPU's for any device, so the draws don't depend on the device, and nothing waits for a GPU.
    """
    if not (isinstance(op, Operator) and op.dropout) or tensors.get("dropout_seed") is not None:
        return dict(tensors)
    if _arrays.is_torch(tensors["q"]):
        seed = sys.modules["torch"].randint(-(2**31), 2**31, (2,), device="cpu")
    else:
        seed = np.random.randint(-(2**31), 2**31, 2)
    return {**tensors, "dropout_seed": seed}


async def forward(
    executor: Executor,
    op: Operator,
    tensors: Mapping[str, Any],
    into: Into,
    return_lse: bool,
    return_state: bool,
) -> Result[Any]:
    started = time.perf_counter()
    places = _work.destinations(into)
    head = pb.ForwardRequest(
        op=operators.encode(op),
        return_lse=return_lse or "lse" in places,
        return_state=return_state or "state" in places,
    )
    given = _work.inputs(seeded(op, tensors))
    v = given["v"].shape if "v" in given else ()
    offsets = given.get("cu_seqlens")
    forms = _work.outputs(
        given.get("q"),
        v,
        recurrent=operators.recurrent_kind(head.op),
        sequences=math.prod(offsets.shape) - 1 if offsets else math.prod(v[:1]),
        lse=head.return_lse,
        state=head.return_state,
    )
    answer = await _compute(executor, "Forward", head, given, _work.results(forms, places))
    return make_result(answer, started)


def backward_tensors(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, inputs: BackwardInputs
) -> dict[str, Any]:
    """What `backward` takes, by name."""
    check_names(inputs, BackwardInputs)
    return _pytorch.autocast({"q": q, "k": k, "v": v, "d_out": d_out, **inputs})


async def backward(
    executor: Executor, op: Operator, tensors: Mapping[str, Any], into: Into, d_bias: bool
) -> Gradients[Any]:
    started = time.perf_counter()
    places = _work.destinations(into)
    head = pb.BackwardRequest(op=operators.encode(op), return_d_bias=d_bias or "d_bias" in places)
    given = _work.inputs(tensors)
    wanted = _work.results(_work.gradients(given, head.return_d_bias), places)
    answer = await _compute(executor, "Backward", head, given, wanted)
    fields: dict[str, Any] = dict.fromkeys(pb.Gradients.DESCRIPTOR.fields_by_name) | answer.tensors
    return Gradients(**fields, times=make_times(answer, started), path=answer.path)


def make_result(answer: Answer, started: float) -> Result[Any]:
    """`started` is the value of `time.perf_counter` when the call began."""
    get = answer.tensors.get
    return Result(get("out"), get("lse"), get("state"), make_times(answer, started), answer.path)


def make_times(answer: Answer, started: float) -> StageTimes:
    return StageTimes.from_proto(answer.times, time.perf_counter() - started)


def create_session(
    layers: Iterable[Layer], ttl: float | None, client_state: Bytes, labels: Labels = None
) -> Call[session_pb2.Session]:
    specs = [layer.to_proto() for layer in layers]
    request = pb.CreateSessionRequest(
        layers=specs,
        ttl=encode_ttl(ttl),
        client_state=as_bytes("client_state", client_state),
        labels=_labels(labels),
    )
    return Call(
        "CreateSession",
        request,
        pb.CreateSessionResponse,
        lambda r: r.session,
        undo=lambda upkeep, session: upkeep.drop_sessions([session.id]),
    )


def fork_sessions(
    originals: Sequence[tuple[str, pb.Versions]], ttl: float | None, labels: Labels = None
) -> Call[list[session_pb2.Session]]:
    """Each original is an id, and what the caller knows of that session."""
    request, seen = pb.ForkSessionRequest(ttl=encode_ttl(ttl), labels=_labels(labels)), set()
    for session_id, versions in originals:
        request.session_ids.append(session_id)
        request.versions.append(pb.Versions() if session_id in seen else versions)
        seen.add(session_id)
    return Call(
        "ForkSession",
        request,
        pb.ForkSessionResponse,
        lambda r: list(r.sessions),
        replica_of(originals[0][0]),
        undo=lambda upkeep, forks: upkeep.drop_sessions([x.id for x in forks]),
    )


def truncate_sessions(truncations: Sequence[pb.Truncation]) -> Call[int]:
    """Gives the version of the layers afterwards."""
    request, response = (
        pb.TruncateSessionRequest(truncations=truncations),
        pb.TruncateSessionResponse,
    )
    replica = replica_of(truncations[0].session_id)
    return Call("TruncateSession", request, response, lambda r: r.version, replica)


def get_session(session_id: str) -> Call[session_pb2.Session]:
    request = pb.GetSessionRequest(session_id=session_id)
    return Call(
        "GetSession", request, pb.GetSessionResponse, lambda r: r.session, replica_of(session_id)
    )


def update_session(session_id: str, client_state: Bytes, versions: pb.Versions) -> Call[int]:
    """Gives the session's new `client_state_serial`."""
    request = pb.UpdateSessionRequest(
        session_id=session_id,
        client_state=as_bytes("client_state", client_state),
        versions=versions,
    )
    return Call(
        "UpdateSession",
        request,
        pb.UpdateSessionResponse,
        lambda r: r.client_state_serial,
        replica_of(session_id),
    )


async def set_client_state(
    executor: Executor,
    session_id: str,
    client_state: Bytes,
    sure: pb.Versions,
    last_seen: Iterable[int],
) -> int:
    """`sure` opts out for layers in doubt. After a crash none can, so `last_seen` is sent then."""
    try:
        return await executor.call(update_session(session_id, client_state, sure))
    except FailedPreconditionError as refusal:
        if refusal.reason != "RECOVERED":
            raise
    seen = pb.Versions(layers=last_seen, client_state_serial=sure.client_state_serial)
    return await executor.call(update_session(session_id, client_state, seen))


def sync_session(session_id: str, versions: pb.Versions) -> Call[None]:
    request = pb.SyncSessionRequest(session_id=session_id, versions=versions)
    return Call(
        "SyncSession", request, pb.SyncSessionResponse, lambda _: None, replica_of(session_id)
    )


def export_request(session_id: str, versions: pb.Versions) -> pb.ExportSessionRequest:
    """It is refused if a crash has taken the session back from these versions."""
    return pb.ExportSessionRequest(session_id=session_id, versions=versions, only_if_recovered=True)


async def delete_session(
    executor: Executor, session_id: str, *, after_failure: bool = False
) -> None:
    request, replica = pb.DeleteSessionRequest(session_ids=[session_id]), replica_of(session_id)
    call = Call("DeleteSession", request, pb.DeleteSessionResponse, lambda _: None, replica)
    if not after_failure:
        with contextlib.suppress(NotFoundError):
            await executor.call(call)
        return
    # Don't hide a first failure behind its consequence, or delay it much. The session will expire.
    with contextlib.suppress(AttndError), _deadline.afresh(_CLEAN_UP_SECONDS):
        await executor.call(call, retry=False)


async def list_sessions(
    executor: Executor, labels: Labels = None, limit: int | None = None, after: str = ""
) -> list[SessionInfo]:
    if limit is not None and operator.index(limit) < 1:
        raise ValueError(f"limit is {limit}, but must be at least 1.")
    sessions: list[SessionInfo] = []
    while True:
        size = _LARGEST_PAGE if limit is None else min(limit - len(sessions), _LARGEST_PAGE)
        request = pb.ListSessionsRequest(page_size=size, page_token=after, labels=_labels(labels))
        # Behind a proxy, the next page must come from the same server.
        replica = replica_of(after) if after else ""
        page: pb.ListSessionsResponse = await executor.call(
            Call("ListSessions", request, pb.ListSessionsResponse, lambda r: r, replica)
        )
        sessions.extend(map(SessionInfo.from_proto, page.sessions))
        if not (after := page.next_page_token) or len(sessions) == limit:
            return sessions


def create_buffer(request: pb.CreateBufferRequest, replica: str = "") -> Call[buffer_pb2.Buffer]:
    return Call(
        "CreateBuffer",
        request,
        pb.CreateBufferResponse,
        lambda r: r.buffer,
        replica,
        undo=lambda upkeep, buffer: upkeep.tie(buffer, None),
    )


def server_info(timeout: float | None) -> Call[ServerInfo]:
    request, response = pb.GetServerInfoRequest(), pb.GetServerInfoResponse
    return Call("GetServerInfo", request, response, ServerInfo.from_proto, timeout=timeout)


def _labels(labels: Labels) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise TypeError(f"labels is a {type(labels).__name__}, but must be a dict of strings.")
    for name, value in labels.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"The label {name!r} is {value!r}, but both must be strings.")
    return dict(labels)


def as_bytes(name: str, data: Bytes) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"{name} is a {type(data).__name__}, but must be bytes.")
    return bytes(data)


async def _compute(
    executor: Executor,
    method: str,
    head: pb.ForwardRequest | pb.BackwardRequest,
    given: dict[str, _work.Operand],
    wanted: list[_work.Operand],
) -> Answer:
    replica, kind = _work.owner(given, wanted), head.op.WhichOneof("kind") or ""
    work = _work.Work(method, head.SerializeToString(), given, wanted, replica, kind)
    return await executor.compute(work)
