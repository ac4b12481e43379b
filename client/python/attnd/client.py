"""A connection to a server, and the calls that need no session."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable
from typing import Self

from attnd import _arrays, _wire, operators
from attnd._arrays import AnyArray, Array, Indices
from attnd._transport import Transport, replica_of
from attnd.info import ServerInfo, SessionInfo
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.result import Result, read_result
from attnd.session import Session, get_session
from attnd.v1 import attention_service_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:8471"


def connect(address: str | None = None, *, timeout: float = 10.0) -> Client:
    """Connects to HOST:PORT or unix:PATH, by default $ATTND_ADDRESS or else 127.0.0.1:8471.

    Raises UnavailableError if the connection is refused, or unanswered for `timeout` seconds.
    """
    client = Client(Transport(address or os.environ.get("ATTND_ADDRESS") or DEFAULT_ADDRESS))
    try:
        client.info(timeout=timeout)
    except BaseException:
        client.close()
        raise
    return client


class Client:
    """What `connect` returns. Any number of threads may share one."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @property
    def address(self) -> str:
        return self._transport.address

    def forward(
        self,
        op: Operator,
        q: Array,
        k: AnyArray,
        v: AnyArray,
        *,
        cu_seqlens: Indices | None = None,
        cu_seqlens_k: Indices | None = None,
        key_ranges: Indices | None = None,
        block_map: AnyArray | None = None,
        block_sizes: Indices | None = None,
        return_lse: bool = False,
    ) -> Result[Array]:
        """Attention over these tensors alone. q, k and v are [batch, tokens, heads, dim].

        Args:
            cu_seqlens: [sequences + 1] offsets, which pack sequences into a batch of 1.
            cu_seqlens_k: The same for keys, where they differ.
            key_ranges: For Dense, [batch, queries, 1 or 2, 2]: the spans of keys a query may see.
            block_map: For BlockSparse, bool [batch, heads, query blocks, key blocks], or no batch.
            block_sizes: For BlockSparse, how many keys each block holds at its front.
            return_lse: Also return the natural log of each softmax's denominator.
        """
        started = time.perf_counter()
        inputs = _arrays.encode_fields(
            pb.Inputs,
            q=q,
            k=k,
            v=v,
            cu_seqlens=_arrays.as_int32("cu_seqlens", cu_seqlens),
            cu_seqlens_k=_arrays.as_int32("cu_seqlens_k", cu_seqlens_k),
            key_ranges=_arrays.as_int32("key_ranges", key_ranges),
            block_map=block_map,
            block_sizes=_arrays.as_int32("block_sizes", block_sizes),
        )
        head = pb.ForwardRequest(op=operators.encode(op), return_lse=return_lse)
        request = [head.SerializeToString(), *_wire.nest(head.INPUTS_FIELD_NUMBER, inputs)]
        response, payloads = self._transport.call("Forward", request, pb.ForwardResponse)
        return read_result(response, payloads, q, started)

    def create_session(self, layers: Iterable[Layer], *, ttl: float | None = None) -> Session:
        """Opens an empty session. `ttl` is the idle seconds it lasts, by default the server's."""
        request = pb.CreateSessionRequest(layers=[layer.to_proto() for layer in layers])
        if ttl is not None:
            if not 0 < ttl < math.inf:
                raise ValueError(f"ttl is {ttl}, but must be a positive number of seconds.")
            request.ttl.FromNanoseconds(math.ceil(ttl * 1e9))
        response, _ = self._transport.call("CreateSession", request, pb.CreateSessionResponse)
        return Session(self._transport, response.session)

    def resume_session(self, session_id: str) -> Session:
        """Takes up a session where its last user, perhaps another process, left it."""
        return Session(self._transport, get_session(self._transport, session_id))

    def list_sessions(self) -> list[SessionInfo]:
        """Every session in the server, without its layers."""
        sessions: list[SessionInfo] = []
        request = pb.ListSessionsRequest()
        while True:
            # Behind a proxy, the next page must come from the same server.
            replica = replica_of(sessions[0].id) if sessions else ""
            page, _ = self._transport.call(
                "ListSessions", request, pb.ListSessionsResponse, replica=replica
            )
            sessions += map(SessionInfo.from_proto, page.sessions)
            if not page.next_page_token:
                return sessions
            request.page_token = page.next_page_token

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, device, limits and free memory."""
        response, _ = self._transport.call(
            "GetServerInfo", pb.GetServerInfoRequest(), pb.GetServerInfoResponse, timeout=timeout
        )
        return ServerInfo.from_proto(response)

    def close(self) -> None:
        """Closes the connection. Sessions stay in the server until they expire."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<attnd.Client of {self.address}>"
