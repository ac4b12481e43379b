"""What a client knows of one server process, and what it holds there."""

from __future__ import annotations

import threading
import time
import weakref

from attnd._core import _wire
from attnd._core._upkeep import Upkeep
from attnd._remote import _cuda, _local
from attnd._remote._arenas import Arenas
from attnd._remote._link import Link
from attnd._remote._mapping import Regions
from attnd.paths import Path
from attnd.v1 import attention_service_pb2 as pb

# An idle connection keeps a place on the local socket from other clients.
_MOST_IDLE_CONNECTIONS = 64
_BUSY_SECONDS = 1.0


class Peer:
    """Thread-safe. A server that restarts is another peer."""

    def __init__(self, info: pb.GetServerInfoResponse, upkeep: Upkeep) -> None:
        self.replica = info.replica
        self.key = info.local_socket.key
        self.gpu_uuid = info.gpu_uuid
        self.lingers = bool(info.gpu_uuid)
        """Whether to poll briefly for a step's reply. A server with no GPU needs the cores."""
        self.max_call_bytes = info.limits.max_call_bytes
        self.max_message_bytes = info.limits.max_message_bytes
        self.arenas = Arenas(upkeep)
        self.regions = Regions()
        self.paths: set[Path] = set()
        """The paths that the client may take, less any that are known not to work."""
        self.endpoint: _local.Endpoint | None = None
        self.stale = False
        """Whether to greet it again before the next call."""
        self._gpu = -1  # PyTorch's index of the server's GPU, once a call has found it.
        self._busy_until = 0.0
        self._lock = threading.Lock()
        self._idle: list[_local.Connection] = []
        self._connections: weakref.WeakSet[_local.Connection] = weakref.WeakSet()

    def greeted(self, endpoint: _local.Endpoint | None, allowed: tuple[Path, ...]) -> None:
        self._idle = []
        self.endpoint = endpoint
        self.paths = {x for x in allowed if endpoint or x in ("inline", "striped")}
        self.stale = False

    def shared_gpu(self) -> int:
        """PyTorch's index of the GPU on which its device buffers can be mapped, or -1."""
        if "cuda_ipc" not in self.paths:
            return -1
        if self._gpu < 0:
            self._gpu = _cuda.find_gpu(self.gpu_uuid)
        return self._gpu

    def shares_gpu(self, gpu: int) -> bool:
        return gpu >= 0 and gpu == self.shared_gpu()

    async def step(
        self, link: Link, endpoint: _local.Endpoint, request: _wire.Parts
    ) -> bytes | None:
        """Sends a step on a local connection of its own. None if the socket has no room."""
        try:
            connection = self._idle.pop()
        except IndexError:
            if time.monotonic() < self._busy_until:
                return None
            try:
                connection = await link.block(endpoint.connect)
            except _local.BusyError:
                self._busy_until = time.monotonic() + _BUSY_SECONDS
                return None
            with self._lock:
                self._connections.add(connection)
        try:
            reply = await connection.exchange(link, request, linger=self.lingers)
        except BaseException:
            # After an interrupt the reply is still to come, and the next step would take it.
            connection.close()
            raise
        if len(self._idle) < _MOST_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()
        return reply

    def close(self) -> None:
        with self._lock:
            for connection in self._connections:
                connection.interrupt()
        self._idle = []
        self.arenas.sweep()
