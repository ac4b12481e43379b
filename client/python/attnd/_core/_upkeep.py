"""The thread that renews the sessions and buffers that a client holds, and deletes those it drops.

Things are dropped by finalizers and by cancelled tasks, neither of which may wait for a server.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import queue
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from typing import NamedTuple, Protocol

from google.protobuf.message import Message

from attnd import errors
from attnd._core import _deadline, _threads
from attnd._core._executor import replica_of
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import buffer_pb2, session_pb2

_CALL_SECONDS = 5.0
_CHORE_SECONDS = 5.0
# So several renewals in a row can fail, and nothing is lost.
_RENEWALS_PER_TTL = 4
_IDS_PER_RENEWAL = 10_000

_running: set[Upkeep] = set()


class Caller(Protocol):
    """How the thread makes its calls. It blocks."""

    def call(self, method: str, request: bytes, replica: str) -> bytes: ...

    def close(self) -> None: ...


class _Held(NamedTuple):
    id: str
    field: str
    """The field of `RenewRequest` in which the id goes."""
    period: float


class Upkeep:
    """Thread-safe. `drop` and `stop` are safe in a finalizer too."""

    def __init__(self, caller: Caller, parent: Upkeep | None = None) -> None:
        """A forked process holds what its `parent` did, and renews it once it has `resume`d."""
        self.chore: Callable[[], None] = lambda: None
        """Is called every few seconds."""
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="attnd-upkeep", daemon=True)
        self._lock = threading.RLock()
        self._held: MutableMapping[object, _Held] = weakref.WeakKeyDictionary()
        self._held.update(parent._held if parent else {})
        self._next_renewal = 0.0 if self._held else math.inf
        # These are the thread's alone.
        self._caller = caller
        self._owned: set[str] = set()

    def hold_session(self, handle: object, session: session_pb2.Session) -> None:
        """Keeps a session that was given no `ttl` from expiring, for as long as `handle` lives."""
        if session.renewable:
            ttl, idle = (x.ToNanoseconds() / 1e9 for x in (session.ttl, session.idle))
            self._hold(handle, _Held(session.id, "session_ids", ttl / _RENEWALS_PER_TTL), idle)

    def hold_buffer(self, handle: object, buffer: buffer_pb2.Buffer) -> None:
        period = buffer.ttl.ToNanoseconds() / 1e9 / _RENEWALS_PER_TTL
        self._hold(handle, _Held(buffer.id, "buffer_ids", period), 0.0)

    def resume(self) -> None:
        """For each call. A forked child that makes none stays out of gRPC, which can hang."""
        if self._thread.ident is None and self._held:
            self._start()

    def own(self, buffer_id: str) -> None:
        """Deletes the buffer when it is dropped, or else in the end."""
        self._orders.put(functools.partial(self._owned.add, buffer_id))
        self._start()

    def tie(self, buffer: buffer_pb2.Buffer, owner: object | None) -> None:
        """Makes the buffer last for as long as `owner` does."""
        self.own(buffer.id)
        if owner is None:
            self.drop(buffer.id)
        else:
            self.hold_buffer(owner, buffer)
            weakref.finalize(owner, self.drop, buffer.id).atexit = False

    def drop(self, buffer_id: str) -> None:
        self._orders.put(functools.partial(self._delete, buffer_id))

    def drop_sessions(self, ids: Sequence[str]) -> None:
        request = pb.DeleteSessionRequest(session_ids=ids)
        self._orders.put(lambda: self._call("DeleteSession", request, replica_of(ids[0])))
        self._start()

    def flush(self) -> None:
        """Blocks until what was dropped has been deleted."""
        done: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._orders.put(lambda: done.put(None))
        while self._thread.is_alive():
            with contextlib.suppress(queue.Empty):
                return done.get(timeout=_deadline.for_wait(0.1))
        return None

    def stop(self) -> None:
        """Drops every buffer that it owns, and renews no more."""
        self._orders.put(None)

    def close(self) -> None:
        """Stops, and blocks until it has."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()

    def _hold(self, handle: object, held: _Held, idle: float) -> None:
        with self._lock:
            self._held[handle] = held
            if (due := time.monotonic() + held.period - idle) < self._next_renewal:
                self._next_renewal = due
                self._orders.put(lambda: None)  # The thread may be waiting for a later time.
        self._start()

    def _start(self) -> None:
        def start() -> None:
            with self._lock:
                if self._thread.ident is None:
                    _running.add(self)
                    self._thread.start()

        if self._thread.ident is None:
            _threads.shielded(start)

    def _run(self) -> None:
        while True:
            wait = min(_CHORE_SECONDS, max(0, self._next_renewal - time.monotonic()))
            with contextlib.suppress(queue.Empty):
                if (order := self._orders.get(timeout=wait)) is None:
                    break
                order()
            self.chore()
            if self._next_renewal <= time.monotonic():
                self._renew()
        unreachable = set()
        for buffer_id in list(self._owned):
            if replica_of(buffer_id) not in unreachable and not self._delete(buffer_id):
                unreachable.add(replica_of(buffer_id))  # Its buffers will expire.
        self._caller.close()
        _running.discard(self)

    def _renew(self) -> None:
        with self._lock:
            held = list(self._held.values())
            self._next_renewal = time.monotonic() + min((x.period for x in held), default=math.inf)
        groups = defaultdict(list)
        for x in held:
            groups[replica_of(x.id), x.field].append(x.id)
        for (replica, field), ids in groups.items():
            for start in range(0, len(ids), _IDS_PER_RENEWAL):
                request = pb.RenewRequest(**{field: ids[start : start + _IDS_PER_RENEWAL]})
                self._call("Renew", request, replica)

    def _delete(self, buffer_id: str) -> bool:
        if buffer_id not in self._owned:
            return True
        self._owned.remove(buffer_id)
        request = pb.DeleteBufferRequest(buffer_ids=[buffer_id])
        return self._call("DeleteBuffer", request, replica_of(buffer_id))

    def _call(self, method: str, request: Message, replica: str) -> bool:
        """Whether the server answered."""
        try:
            with _deadline.afresh(_CALL_SECONDS):
                self._caller.call(method, request.SerializeToString(), replica)
        except errors.AttndError as problem:
            return not isinstance(problem, errors.UnavailableError)
        return True


@atexit.register
def _close_all() -> None:
    for upkeep in list(_running):
        upkeep.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
