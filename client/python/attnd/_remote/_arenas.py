"""The temporary buffers through which a client sends large tensors and gets large results."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attnd._core import _arrays
from attnd._core._upkeep import Upkeep
from attnd._remote._mapping import Mapped
from attnd.paths import Path
from attnd.v1 import buffer_pb2

TTL_SECONDS = 60.0
MAX_KEPT_BYTES = 1 << 30
ALIGNMENT = 256

_MIN_BYTES = 1 << 20
_GROWTH_BYTES = 16 << 20
_MOST_VIEWS = 64


class Route(NamedTuple):
    """A path, with the sort of arena that it needs."""

    path: Path
    location: buffer_pb2.Location
    gpu: int = -1


@dataclass(slots=True)
class Arena:
    id: str
    size: int
    route: Route
    mapped: Mapped | None
    idle_since: float = 0.0
    stream: Any = None
    """In GPU memory, the CUDA stream on which its last call's results may still be copied out."""
    _views: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def view(self, offset: int, like: Any) -> Any:
        """The tensor at that offset of its mapping. A model's calls use the same few."""
        key = (offset, like.dtype, like.shape)
        if (view := self._views.get(key)) is None:
            assert self.mapped
            if len(self._views) == _MOST_VIEWS:
                self._views.clear()
            memory = self.mapped.array[offset : offset + like.nbytes]
            view = self._views[key] = _arrays.view(memory, like, like.shape)
        return view

    def unmap(self) -> None:
        self.mapped = None
        self._views.clear()


def capacity_for(size: int) -> int:
    """With room to spare, so that slowly growing calls don't each need a new arena."""
    if size <= _GROWTH_BYTES:
        return max(_MIN_BYTES, 1 << (size - 1).bit_length())
    return size if size > MAX_KEPT_BYTES else size + -size % _GROWTH_BYTES


class Arenas:
    """One server's arenas that no call is using. Thread-safe."""

    def __init__(self, upkeep: Upkeep) -> None:
        self._upkeep = upkeep
        self._lock = threading.Lock()
        self._idle: list[Arena] = []
        self.full_until = 0.0
        """Once the server has had no room for an arena, small calls ask for none until then."""

    def take(self, route: Route, size: int) -> Arena | None:
        """If no arena fits, this drops one that is too small, for the caller to replace."""
        with self._lock:
            if (idle := self._idle) and idle[-1].route == route and idle[-1].size >= size:
                return idle.pop()
            alike = [x for x in reversed(self._idle) if x.route == route]
            if not alike:
                return None
            arena = next((x for x in alike if x.size >= size), alike[-1])
            self._idle = [x for x in self._idle if x is not arena]
        if arena.size >= size:
            return arena
        self.discard(arena)
        return None

    def give_back(self, arena: Arena) -> None:
        """The server must be done with the arena."""
        if arena.size > MAX_KEPT_BYTES:
            self.discard(arena)
            return
        arena.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(arena)

    def discard(self, arena: Arena) -> None:
        arena.unmap()
        self._upkeep.drop(arena.id)

    def sweep(self, idle_seconds: float = 0.0) -> None:
        """Discards arenas that are idle this long: a mapping holds an expired buffer's memory."""
        with self._lock:
            limit = time.monotonic() - idle_seconds
            old = [x for x in self._idle if x.idle_since <= limit]
            self._idle = [x for x in self._idle if x.idle_since > limit]
        for arena in old:
            self.discard(arena)
