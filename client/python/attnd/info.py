"""What a server says about itself and its sessions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from attnd.layer import Layer
from attnd.times import StageTimes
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
class Owner:
    """A token, and what it uses. A quota that it doesn't have is None. `max_ttl` is in seconds."""

    name: str
    admin: bool
    sessions: int
    bytes: int
    max_sessions: int | None
    max_bytes: int | None
    max_ttl: float | None

    @staticmethod
    def from_proto(message: session_pb2.Owner) -> Owner:
        fields = _fields(Owner, message)
        fields["max_ttl"] = message.max_ttl.ToNanoseconds() / 1e9
        for quota in ("max_sessions", "max_bytes", "max_ttl"):
            if not message.HasField(quota):
                fields[quota] = None
        return Owner(**fields)


@dataclass(frozen=True)
class Load:
    """Totals over the `seconds` since the start, but for the last three, which are of now.

    `times` adds up those of the `calls`, and has no `round_trip`.
    """

    seconds: float
    calls: int
    times: StageTimes
    paging_seconds: float
    launches: int
    refusals: int
    host_written_bytes: int
    host_read_bytes: int
    disk_written_bytes: int
    disk_read_bytes: int
    waiting_requests: int
    in_flight_bytes: int
    checkpoint_lag_seconds: float


@dataclass(frozen=True)
class ServerInfo:
    """`gpu_uuid`, and `local_socket`, which is a name, are empty if the server has none.

    `host_cache_bytes` and `state_bytes` are the sizes of the tiers below the pool, or 0. `owners`
    has the caller's token, or for an admin every token.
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
    owners: tuple[Owner, ...] = ()
    load: Load | None = dataclasses.field(default=None, compare=False)

    @staticmethod
    def from_proto(message: attention_service_pb2.GetServerInfoResponse) -> ServerInfo:
        fields = _fields(ServerInfo, message)
        fields["limits"] = Limits(**_fields(Limits, message.limits))
        fields["local_socket"] = message.local_socket.name
        fields["owners"] = tuple(map(Owner.from_proto, message.owners))
        load = _fields(Load, message.load)
        load["times"] = StageTimes.from_proto(message.load.times, round_trip=0)
        fields["load"] = Load(**load)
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
    the host's memory, `disk_bytes` only on disk, and `unshared_bytes` belong to no fork. `owner`
    names the token that made it, which is `revoked` if the server no longer has it.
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
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    owner: str = ""
    revoked: bool = False
    client_state_serial: int = dataclasses.field(default=0, compare=False)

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
            labels=dict(sorted(message.labels.items())),
            owner=message.owner,
            revoked=message.revoked,
            client_state_serial=message.client_state_serial,
        )


def _fields(
    cls: type[Limits | Load | Owner | ServerInfo | LayerInfo], message: object
) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in dataclasses.fields(cls)}
