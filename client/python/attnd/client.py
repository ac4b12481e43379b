"""A connection to a server, and the calls that need no session."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self, Unpack

from attnd import _calls
from attnd._arrays import AnyArray, Array
from attnd._transport import Transport
from attnd.info import ServerInfo, SessionInfo
from attnd.inputs import BackwardInputs, Inputs
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.result import Gradients, Result
from attnd.session import Session


def connect(address: str | None = None, *, timeout: float = 10.0) -> Client:
    """Connects to HOST:PORT or unix:PATH, by default $ATTND_ADDRESS or else 127.0.0.1:8471.

    Raises UnavailableError if the connection is refused, or unanswered for `timeout` seconds.
    """
    client = Client(Transport(address))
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
        return_lse: bool = False,
        return_state: bool = False,
        **inputs: Unpack[Inputs],
    ) -> Result[Array]:
        """Attention over these tensors alone. q, k and v are [batch, tokens, heads, dim].

        Args:
            return_lse: Also return the natural log of each softmax's denominator.
            return_state: Also return a recurrent operator's state after each sequence.
            inputs: Such as `cu_seqlens`, `block_map` or `g`. `attnd.inputs` describes them.
        """
        return self._transport.run(_calls.forward(op, q, k, v, inputs, return_lse, return_state))

    def backward(
        self,
        op: Operator,
        q: Array,
        k: AnyArray,
        v: AnyArray,
        d_out: AnyArray,
        **inputs: Unpack[BackwardInputs],
    ) -> Gradients[Array]:
        """The gradients of `forward`'s inputs, given that of its `out`.

        Args:
            inputs: Those of `forward`; `d_lse` and `d_state`; and `out` and `lse`, to save time.
        """
        return self._transport.run(_calls.backward(op, q, k, v, d_out, inputs))

    def create_session(self, layers: Iterable[Layer], *, ttl: float | None = None) -> Session:
        """Opens an empty session. `ttl` is the idle seconds it lasts, by default the server's."""
        return Session(self._transport, self._transport.run(_calls.create_session(layers, ttl)))

    def resume_session(self, session_id: str) -> Session:
        """Takes up a session where its last user, perhaps another process, left it."""
        return Session(self._transport, self._transport.run(_calls.get_session(session_id)))

    def list_sessions(self) -> list[SessionInfo]:
        """Every session in the server, without its layers."""
        sessions: list[SessionInfo] = []
        token = ""
        while token := self._transport.run(_calls.list_page(sessions, token)):
            pass
        return sessions

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, device, limits and free memory."""
        return self._transport.run(_calls.server_info(timeout))

    def close(self) -> None:
        """Closes the connection. Sessions stay in the server until they expire."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<attnd.Client of {self.address}>"
