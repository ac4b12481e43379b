"""What a server says about itself and its sessions."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from attnd.layer import Layer
from attnd.v1 import attention_service_pb2, session_pb2


@dataclass(frozen=True)
class Limits:
    """Requests beyond these are refused."""

    max_message_bytes: int
    max_call_bytes: int
    max_tokens: int
    max_heads: int
    max_dim: int
    max_layers: int
    max_sessions: int
    max_bytes_in_flight: int
    max_recurrent_dim: int
    max_buffers: int
    max_device_buffer_bytes: int
    max_host_buffer_bytes: int
    max_client_state_bytes: int
    max_forks: int
    max_call_work: float
    max_session_host_bytes: int


@dataclass(frozen=True)
class ServerInfo:
    """`gpu_uuid`, and `local_socket`, which is a name, are empty if the server has none.

    `host_cache_bytes` and `state_bytes` are the sizes of the tiers below the pool, or 0.
    """

    version: str
    replica: str
    device: str
    device_name: str
    code_path: str
    pool_bytes: int
    pool_free_bytes: int
    sessions: int
    limits: Limits
    buffers: int
    device_buffer_bytes: int
    host_buffer_bytes: int
    gpu_uuid: str
    local_socket: str
    host_cache_bytes: int = 0
    host_cache_used_bytes: int = 0
    state_bytes: int = 0
    state_used_bytes: int = 0
    prefixes: int = 0
    prefix_used_bytes: int = 0

    @staticmethod
    def from_proto(message: attention_service_pb2.GetServerInfoResponse) -> ServerInfo:
        fields = _fields(ServerInfo, message)
        fields["limits"] = Limits(**_fields(Limits, message.limits))
        fields["local_socket"] = message.local_socket.name
        return ServerInfo(**fields)


@dataclass(frozen=True)
class LayerInfo:
    """A step at `length` appends, and one at `previous_start` replaces the last.

    `earliest` is the least length to which the layer can be truncated. The last four tell one
    change from another, as session.proto says, and are left out of comparisons. A `recovered` layer
    came back from a checkpoint after a crash.
    """

    spec: Layer
    length: int
    previous_start: int
    serial: int
    earliest: int
    version: int = dataclasses.field(default=0, compare=False)
    writer: int = dataclasses.field(default=0, compare=False)
    sink_stamp: int = dataclasses.field(default=0, compare=False)
    recovered: bool = dataclasses.field(default=False, compare=False)


@dataclass(frozen=True)
class SessionInfo:
    """`layers` and `client_state` are empty in a listing. `ttl` and `idle` are in seconds.

    A `renewable` session was given no `ttl`, and so lasts while a client holds its handle. Once its
    time is up it is `unclaimed`, and waits on disk. Of its `pool_bytes`, `host_bytes` are parked in
    the host's memory, `disk_bytes` only on disk, and `unshared_bytes` belong to no fork.
    """

    id: str
    layers: tuple[LayerInfo, ...]
    layer_count: int
    tokens: int
    pool_bytes: int
    ttl: float
    idle: float
    client_state: bytes = dataclasses.field(repr=False)
    renewable: bool = False
    unclaimed: bool = False
    host_bytes: int = 0
    disk_bytes: int = 0
    unshared_bytes: int = 0

    @staticmethod
    def from_proto(message: session_pb2.Session) -> SessionInfo:
        layers = tuple(
            dataclasses.replace(LayerInfo(**_fields(LayerInfo, x)), spec=Layer.from_proto(x.spec))
            for x in message.layers
        )
        return SessionInfo(
            id=message.id,
            layers=layers,
            layer_count=message.layer_count,
            tokens=message.tokens,
            pool_bytes=message.pool_bytes,
            ttl=message.ttl.ToNanoseconds() / 1e9,
            idle=message.idle.ToNanoseconds() / 1e9,
            client_state=message.client_state,
            renewable=message.renewable,
            unclaimed=message.unclaimed,
            host_bytes=message.host_bytes,
            disk_bytes=message.disk_bytes,
            unshared_bytes=message.unshared_bytes,
        )


def _fields(cls: type[Limits | ServerInfo | LayerInfo], message: object) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in dataclasses.fields(cls)}
