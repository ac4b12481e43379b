"""A client of a server or of an embedded engine, and the calls that need no session."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from typing_extensions import Self, Unpack

from attnd._core import (
    _allocation,
    _arrays,
    _branches,
    _calls,
    _prefixes,
    _pytorch,
    _snapshots,
    _writers,
)
from attnd._core._arrays import AnyArray, Array, Device, DType
from attnd._core._calls import Bytes, Labels
from attnd._core._executor import Executor, new_key
from attnd._core._snapshots import File, FilePath
from attnd._core._waiting import Waiter, finish
from attnd._embedded._executor import ADDRESS as EMBEDDED
from attnd._embedded._executor import EmbeddedExecutor
from attnd._remote._dialer import Dialer, resolve
from attnd._remote._executor import RemoteExecutor
from attnd._remote._link import BlockingLink
from attnd.buffer import Buffer, BufferTensor, Location
from attnd.info import ServerInfo, SessionInfo
from attnd.inputs import BackwardInputs, Inputs, Into, Tensor
from attnd.layer import Layer
from attnd.operators import Operator
from attnd.paths import Path
from attnd.result import Gradients, Result
from attnd.session import Session
from attnd.settings import EngineSettings, as_flags


def connect(
    address: str | None = None,
    *,
    timeout: float = 10.0,
    path: Path | None = None,
    retry: float = 60.0,
    call_timeout: float | None = None,
    token: str | None = None,
    tls_ca: FilePath | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
) -> Client:
    """Connects to HOST:PORT or unix:PATH, by default $ATTND_ADDRESS or else 127.0.0.1:8471.

    The address "embedded" gives `embed()`, to which the other arguments don't apply.

    Raises UnavailableError if the connection is refused, or unanswered for `timeout` seconds.

    Args:
        path: The fastest of `attnd.PATHS` that the client may take, by default $ATTND_PATH or any.
        retry: The seconds for which a later call is made again while the server is away.
        call_timeout: The seconds that each later call may take, with its retries. `attnd.timeout`
            limits some calls alone.
        token: A bearer token, by default $ATTND_TOKEN.
        tls_ca: Turns TLS on, except at a unix: address. It is a PEM file of the authorities to
            trust, or "system", and by default $ATTND_TLS_CA.
        tls_cert: The client's PEM certificate file, for mutual TLS, by default $ATTND_CLIENT_CERT.
        tls_key: That certificate's PEM key file, by default $ATTND_CLIENT_KEY.
    """
    if resolve(address) == EMBEDDED:
        return embed()
    dialer = Dialer(address, token, tls_ca, tls_cert, tls_key)
    return Client(
        finish(RemoteExecutor(dialer, path, retry, call_timeout, BlockingLink).open(timeout))
    )


def embed(**settings: Unpack[EngineSettings]) -> Client:
    """A client of an engine in this process, which computes on the caller's tensors and stream.

    Clients with the same settings share an engine. What is left out comes from the server's ATTND_*
    variables, or else has the server's default.
    """
    return Client(EmbeddedExecutor(as_flags(settings), Waiter()))


class Client:
    """What `connect` returns. Any number of threads may share one."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._key = executor, new_key(executor)

    @property
    def address(self) -> str:
        return self._executor.address

    @property
    def path(self) -> Path:
        """The fastest that is available. A call with small tensors needs no such path."""
        return self._executor.path

    def forward(
        self,
        op: Operator,
        q: Array | BufferTensor[Array],
        k: Tensor,
        v: Tensor,
        *,
        into: Into = None,
        return_lse: bool = False,
        return_state: bool = False,
        **inputs: Unpack[Inputs],
    ) -> Result[Array]:
        """Attention over these tensors alone. q, k and v are [batch, tokens, heads, dim].

        PyTorch's autograd follows it, from `out`, `lse` and `state` to every float input.

        Args:
            into: Where `out` goes, or a dict of where `out`, `lse` and `state` go.
            return_lse: Also return the natural log of each softmax's denominator.
            return_state: Also return a recurrent operator's state after each sequence.
            inputs: Such as `cu_seqlens`, `block_map` or `g`. `attnd.inputs` describes them.
        """
        if into is None and _pytorch.is_compiling():
            from attnd._core import _compiled  # It imports PyTorch.

            runner, given = [_compiled.Runner, self._key], _calls.forward_tensors(q, k, v, inputs)
            result = _compiled.forward(runner, op, given, return_lse, return_state)
            if result is not None:
                return result
        return self._forward_now(op, (q, k, v), inputs, into, return_lse, return_state)

    @_pytorch.untraced
    def _forward_now(
        self,
        op: Operator,
        qkv: tuple[Tensor, Tensor, Tensor],
        inputs: Inputs,
        into: Into,
        return_lse: bool,
        return_state: bool,
    ) -> Result[Any]:
        tensors = _calls.forward_tensors(*qkv, inputs)
        if _pytorch.needs_autograd(tensors.values()):
            from attnd._core import _autograd  # It imports PyTorch.

            return _autograd.forward(self._executor, op, tensors, into, return_lse, return_state)
        return finish(_calls.forward(self._executor, op, tensors, into, return_lse, return_state))

    def backward(
        self,
        op: Operator,
        q: Array | BufferTensor[Array],
        k: Tensor,
        v: Tensor,
        d_out: Tensor,
        *,
        into: Into = None,
        return_d_bias: bool = False,
        **inputs: Unpack[BackwardInputs],
    ) -> Gradients[Array]:
        """The gradients of `forward`'s inputs, given that of its `out`.

        Args:
            into: A dict of where gradients go, such as `d_q`.
            return_d_bias: Also return the gradient of `bias`, which takes a pass of its own.
            inputs: Those of `forward`; `d_lse` and `d_state`; and `out` and `lse`, to save time.
        """
        tensors = _calls.backward_tensors(q, k, v, d_out, inputs)
        if into is None and _pytorch.is_compiling():
            from attnd._core import _compiled  # It imports PyTorch.

            gradients = _compiled.backward(
                [_compiled.Runner, self._key], op, tensors, return_d_bias
            )
            if gradients is not None:
                return gradients
        return self._backward_now(op, tensors, into, return_d_bias)

    @_pytorch.untraced
    def _backward_now(
        self, op: Operator, tensors: dict[str, Any], into: Into, d_bias: bool
    ) -> Gradients[Any]:
        return finish(_calls.backward(self._executor, op, tensors, into, d_bias))

    def create_session(
        self,
        layers: Iterable[Layer],
        *,
        ttl: float | None = None,
        client_state: Bytes = b"",
        labels: Labels = None,
    ) -> Session:
        """Opens an empty session. It lasts while its handle is held, or else `ttl` idle seconds."""
        call = _calls.create_session(layers, ttl, client_state, labels)
        return Session._of_new(self._executor, [finish(self._executor.call(call))])[0]

    def resume_session(self, session_id: str) -> Session:
        """Takes up a session where its last user, perhaps another process, left it."""
        return Session(self._executor, finish(self._executor.call(_calls.get_session(session_id))))

    def fork_sessions(
        self, sessions: Iterable[Session], *, ttl: float | None = None, labels: Labels = None
    ) -> list[Session]:
        """A fork of each session, all or none. One that is named twice is forked twice."""
        forks = finish(_branches.fork(self._executor, sessions, ttl, labels))
        return Session._of_new(self._executor, forks)

    @_writers.operation
    def truncate_sessions(
        self, lengths: Mapping[Session, int], layers: Iterable[int] | None = None
    ) -> None:
        """Truncates each session to its length, all or none."""
        finish(_branches.truncate(self._executor, lengths, layers))

    def find_prefix(self, hashes: Bytes, *, ttl: float | None = None) -> Session | None:
        """A new session of the longest beginning of a text that `keep_prefix` has kept, if any."""
        found = finish(self._executor.call(_prefixes.find(hashes, ttl)))
        return None if found is None else Session._of_new(self._executor, [found])[0]

    def forget_prefixes(self) -> None:
        """Drops all the prefixes that have been kept with this client's token."""
        finish(self._executor.call(_prefixes.forget()))

    def import_session(self, source: File) -> Session:
        """A new session of a snapshot: a path, or a binary file that is read to its end."""
        message = finish(_snapshots.import_(self._executor, source))
        return Session._of_new(self._executor, [message])[0]

    def list_sessions(
        self, *, labels: Labels = None, limit: int | None = None, after: str = ""
    ) -> list[SessionInfo]:
        """The sessions that have all these labels, in the order of their ids, without their layers.

        For a page, give a `limit`, and as `after` the last id of the page before.
        """
        return finish(_calls.list_sessions(self._executor, labels, limit, after))

    def create_buffer(
        self, size: int, *, location: Location = "device", ttl: float | None = None
    ) -> Buffer:
        """`size` bytes in the server, which last as a session does."""
        return finish(_allocation.create_buffer(self._executor, Buffer, size, location, ttl))

    def upload(
        self, x: Array, *, location: Location = "device", into: BufferTensor[Any] | None = None
    ) -> BufferTensor[Array]:
        """Copies `x` to the server: into that tensor, or else into one as `allocate` makes."""
        return finish(_allocation.upload(self._executor, Buffer, x, location, into))

    def allocate(
        self, shape: int | Sequence[int], dtype: DType, *, location: Location = "device"
    ) -> BufferTensor[Any]:
        """Zeros in the server. They last until the tensor is collected or the client is closed."""
        kind = _arrays.kind_for(dtype)
        return finish(_allocation.allocate(self._executor, Buffer, shape, dtype, location, kind))

    def download(self, tensor: BufferTensor[Array], *, into: Array | None = None) -> Array:
        """Copies a tensor from the server, into that array or else a new one."""
        return cast(Array, finish(_allocation.download(tensor, into)))

    def empty(
        self, shape: int | Sequence[int], dtype: DType, *, device: Device | None = None
    ) -> Any:
        """An array in memory that the server shares, so that no call copies it.

        It is a PyTorch tensor if `dtype` is PyTorch's or there is a `device`, and else NumPy's. If
        the server can't share that memory, or has no room, the array is an ordinary one.
        """
        return finish(_allocation.empty(self._executor, shape, dtype, device))

    def empty_like(self, x: Array) -> Array:
        """As `empty`, with the kind, device, type and shape of `x`. It is contiguous."""
        return cast(Array, finish(_allocation.empty_like(self._executor, x)))

    def is_mapped(self, x: AnyArray) -> bool:
        """Whether `x` is a contiguous part of an array that `empty` shares with the server."""
        return self._executor.is_mapped(x)

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, device, limits and free memory."""
        return finish(self._executor.call(_calls.server_info(timeout)))

    def close(self) -> None:
        """Sessions, and what `create_buffer` made, stay in the server until they expire."""
        finish(self._executor.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<attnd.Client of {self.address}>"
