"""The thread that renews and deletes the buffers that a client made for itself.

Buffers are dropped by finalizers and by cancelled tasks, neither of which may wait for a server.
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
from collections.abc import Callable

from attnd import errors
from attnd._channel import Channel, replica_of
from attnd._dialer import Dialer
from attnd.v1 import attention_service_pb2 as pb

_CALL_SECONDS = 5.0
_CHORE_SECONDS = 5.0
_RENEWALS_PER_TTL = 4

_running: set[Keeper] = set()


class Keeper:
    """Thread-safe. `drop` and `stop` are safe in a finalizer too."""

    def __init__(self, dialer: Dialer) -> None:
        self.chore: Callable[[], None] = lambda: None
        """Is called every few seconds."""
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="attnd-keeper", daemon=True)
        self._starting = threading.Lock()
        # These are the thread's alone.
        self._channel = Channel(dialer)
        self._renewals: dict[str, tuple[float, float]] = {}  # The next one's time, and the period.

    def keep(self, buffer_id: str, ttl: float = math.inf) -> None:
        """Deletes the buffer in the end, and with a `ttl` keeps it from expiring until then."""
        self._orders.put(functools.partial(self._schedule, buffer_id, ttl / _RENEWALS_PER_TTL))
        with self._starting:
            if self._thread.ident is None:
                _running.add(self)
                self._thread.start()

    def drop(self, buffer_id: str) -> None:
        self._orders.put(functools.partial(self._delete, buffer_id))

    def flush(self) -> None:
        """Blocks until what was dropped has been deleted."""
        done = threading.Event()
        self._orders.put(done.set)
        while self._thread.is_alive() and not done.wait(0.1):
            pass

    def stop(self) -> None:
        """Drops everything."""
        self._orders.put(None)

    def close(self) -> None:
        """Stops, and blocks until it has."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        due = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if (order := self._orders.get(timeout=max(0, due - time.monotonic()))) is None:
                    break
                order()
            self.chore()
            due = min([time.monotonic() + _CHORE_SECONDS, *self._renew()])
        unreachable = set()
        for buffer_id in list(self._renewals):
            if replica_of(buffer_id) not in unreachable and not self._delete(buffer_id):
                unreachable.add(replica_of(buffer_id))  # Its buffers will expire.
        self._channel.close()
        _running.discard(self)

    def _schedule(self, buffer_id: str, period: float) -> None:
        self._renewals[buffer_id] = (time.monotonic() + period, period)

    def _renew(self) -> list[float]:
        """Renews those that are due, and says when each is due next."""
        now = time.monotonic()
        for buffer_id, (due, period) in list(self._renewals.items()):
            if due <= now:
                self._schedule(buffer_id, period)
                self._call("WriteBuffer", pb.WriteBufferRequest(buffer_id=buffer_id), buffer_id)
        return [due for due, _ in self._renewals.values()]

    def _delete(self, buffer_id: str) -> bool:
        if self._renewals.pop(buffer_id, None) is None:
            return True
        return self._call("DeleteBuffer", pb.DeleteBufferRequest(buffer_ids=[buffer_id]), buffer_id)

    def _call(
        self, method: str, request: pb.WriteBufferRequest | pb.DeleteBufferRequest, buffer_id: str
    ) -> bool:
        """Whether the server answered."""
        try:
            data = request.SerializeToString()
            self._channel.call(method, data, replica_of(buffer_id), _CALL_SECONDS)
        except errors.NotFoundError:
            self._renewals.pop(buffer_id, None)
        except errors.AttndError as problem:
            return not isinstance(problem, errors.UnavailableError)
        return True


@atexit.register
def _close_all() -> None:
    for keeper in list(_running):
        keeper.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
