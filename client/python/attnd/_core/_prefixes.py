"""The calls that keep, find and forget prefixes, for either client."""

from __future__ import annotations

from attnd._core._branches import versions_to_copy
from attnd._core._calls import Bytes, as_bytes
from attnd._core._executor import Call, encode_ttl
from attnd._core._steps import Tracked
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import session_pb2

HASH_BYTES = 16


def keep(session: Tracked, hashes: Bytes, client_state: Bytes, only_whole: bool) -> Call[bool]:
    request = pb.KeepPrefixRequest(
        session_id=session.id,
        hashes=as_bytes("hashes", hashes),
        client_state=as_bytes("client_state", client_state),
        only_whole=only_whole,
        versions=versions_to_copy(session),
    )
    return Call("KeepPrefix", request, pb.KeepPrefixResponse, lambda r: r.kept, session._replica)


def find(hashes: Bytes, ttl: float | None, replica: str = "") -> Call[session_pb2.Session | None]:
    return Call(
        "FindPrefix",
        pb.FindPrefixRequest(hashes=as_bytes("hashes", hashes), ttl=encode_ttl(ttl)),
        pb.FindPrefixResponse,
        lambda r: r.session if r.HasField("session") else None,
        replica,
        undo=lambda upkeep, found: upkeep.drop_sessions([found.id]) if found else None,
    )


def forget() -> Call[None]:
    request = pb.ForgetPrefixesRequest()
    return Call("ForgetPrefixes", request, pb.ForgetPrefixesResponse, lambda _: None)
