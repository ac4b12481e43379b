"""Each call as its request and the way to read its reply, which either client can then send."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from attnd import _arrays, _wire, operators
from attnd._arrays import AnyArray, Array
from attnd._transport import Call, replica_of
from attnd.info import ServerInfo, SessionInfo
from attnd.inputs import BackwardInputs, Inputs, check_names
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.result import Gradients, Result, read_gradients, read_result
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2

_INDICES = {"cu_seqlens", "cu_seqlens_k", "key_ranges", "block_sizes", "query_block_sizes"}


def forward(
    op: Operator,
    q: Array,
    k: AnyArray,
    v: AnyArray,
    inputs: Inputs,
    return_lse: bool,
    return_state: bool,
) -> Call[Result[Array]]:
    started = time.perf_counter()
    check_names(inputs, Inputs)
    head = pb.ForwardRequest(
        op=operators.encode(op), return_lse=return_lse, return_state=return_state
    )
    request = _with_tensors(head, {"q": q, "k": k, "v": v, **inputs})
    return Call("Forward", request, pb.ForwardResponse, lambda r, p: read_result(r, p, q, started))


def backward(
    op: Operator, q: Array, k: AnyArray, v: AnyArray, d_out: AnyArray, inputs: BackwardInputs
) -> Call[Gradients[Array]]:
    started = time.perf_counter()
    check_names(inputs, BackwardInputs)
    head = pb.BackwardRequest(op=operators.encode(op))
    request = _with_tensors(head, {"q": q, "k": k, "v": v, "d_out": d_out, **inputs})
    return Call(
        "Backward", request, pb.BackwardResponse, lambda r, p: read_gradients(r, p, q, started)
    )


def create_session(layers: Iterable[Layer], ttl: float | None) -> Call[session_pb2.Session]:
    request = pb.CreateSessionRequest(layers=[layer.to_proto() for layer in layers])
    if ttl is not None:
        if not 0 < ttl < math.inf:
            raise ValueError(f"ttl is {ttl}, but must be a positive number of seconds.")
        request.ttl.FromNanoseconds(math.ceil(ttl * 1e9))
    return Call("CreateSession", request, pb.CreateSessionResponse, lambda r, _: r.session)


def get_session(session_id: str) -> Call[session_pb2.Session]:
    request = pb.GetSessionRequest(session_id=session_id)
    return Call(
        "GetSession", request, pb.GetSessionResponse, lambda r, _: r.session, replica_of(session_id)
    )


def delete_session(session_id: str) -> Call[None]:
    request = pb.DeleteSessionRequest(session_ids=[session_id])
    return Call(
        "DeleteSession", request, pb.DeleteSessionResponse, lambda *_: None, replica_of(session_id)
    )


def list_page(sessions: list[SessionInfo], token: str = "") -> Call[str]:
    """Adds a page to `sessions`, and gives the next one's token."""

    def finish(page: pb.ListSessionsResponse, _: _wire.Payloads) -> str:
        sessions.extend(map(SessionInfo.from_proto, page.sessions))
        return page.next_page_token

    # Behind a proxy, the next page must come from the same server.
    replica = replica_of(sessions[0].id) if sessions else ""
    request = pb.ListSessionsRequest(page_token=token)
    return Call("ListSessions", request, pb.ListSessionsResponse, finish, replica)


def server_info(timeout: float | None) -> Call[ServerInfo]:
    return Call(
        "GetServerInfo",
        pb.GetServerInfoRequest(),
        pb.GetServerInfoResponse,
        lambda r, _: ServerInfo.from_proto(r),
        timeout=timeout,
    )


def _with_tensors(
    head: pb.ForwardRequest | pb.BackwardRequest, tensors: Mapping[str, Any]
) -> _wire.Parts:
    """Each tensor goes in the request's `inputs` if they have its name, and else beside them."""
    inside: dict[str, Any] = {}
    beside: dict[str, Any] = {}
    for name, x in tensors.items():
        where = inside if name in pb.Inputs.DESCRIPTOR.fields_by_name else beside
        where[name] = _arrays.as_int32(name, x) if name in _INDICES else x
    return [
        head.SerializeToString(),
        *_wire.nest(head.INPUTS_FIELD_NUMBER, _arrays.encode_fields(pb.Inputs, **inside)),
        *_arrays.encode_fields(type(head), **beside),
    ]
