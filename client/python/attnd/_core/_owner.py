"""Makes and deletes the sessions of a model's caches, so that none outlasts their `with` block."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

from attnd._core import _prefixes
from attnd._core._executor import Call
from attnd._core._waiting import finish
from attnd.client import Client
from attnd.errors import AttndError, NotFoundError
from attnd.layer import Layer
from attnd.session import Session
from attnd.v1 import attention_service_pb2 as pb


class Owner:
    """Each session has a user. Once that is collected, a thread deletes the session."""

    def __init__(self, client: Client, ttl: float | None) -> None:
        self._client, self._ttl = client, ttl
        self._users: dict[Session, weakref.ref[object]] = {}
        # A collected user's reference puts itself here, since a finalizer mustn't call a server.
        self._collected: queue.SimpleQueue[object] | None = None
        self._starting = threading.Lock()

    def create(self, user: object, layers: Iterable[Layer], count: int) -> list[Session]:
        (first,) = self._own(user, lambda: [self._client.create_session(layers, ttl=self._ttl)])
        return [first, *self.fork(user, [first] * (count - 1))]

    def fork(self, user: object, sessions: Iterable[Session]) -> list[Session]:
        if not (originals := list(sessions)):
            return []
        return self._own(user, lambda: self._client.fork_sessions(originals, ttl=self._ttl))

    def find(self, user: object, hashes: bytes, beside: Session | None) -> Session | None:
        """As the client's `find_prefix`, but behind a proxy in the server that has that session."""
        call = _prefixes.find(hashes, self._ttl, beside._replica if beside else "")
        executor = self._client._executor

        def make() -> list[Session]:
            found = finish(executor.call(call))
            return [] if found is None else [Session(executor, found)]

        return next(iter(self._own(user, make)), None)

    def handing_over(self, sessions: Iterable[Session], user: object) -> Callable[[], None]:
        """What makes them that user's. It runs no Python, so it can't be interrupted."""
        return functools.partial(self._users.update, dict.fromkeys(sessions, self._watch(user)))

    def release(self, sessions: Iterable[Session]) -> None:
        """Leaves them to the caller."""
        for session in sessions:
            self._users.pop(session, None)

    def delete_unused(
        self, user: object, used: Sequence[Session], *, after_failure: bool = False
    ) -> None:
        """Deletes the user's other sessions, and those of collected users."""
        users = self._users.copy()  # Copies of a cache may be in other threads.
        unused = [x for x, ref in users.items() if ref() in (user, None) and x not in used]
        self._delete(unused, after_failure)

    def close(self, *, after_failure: bool = False) -> None:
        with self._starting:
            collected, self._collected = self._collected, None
        if collected:
            collected.put(None)
        sessions, self._users = list(self._users), {}
        self._delete(sessions, after_failure)

    def _own(self, user: object, make: Callable[[], list[Session]]) -> list[Session]:
        """Gives the user the sessions that `make` creates. No interrupt can come between."""
        executor = self._client._executor

        def make_and_record() -> list[Session]:
            self._users.update(dict.fromkeys(sessions := make(), watched))
            return sessions

        def undo(sessions: list[Session]) -> None:  # The `with` block may have ended by now.
            if sessions:
                self.release(sessions)
                executor.upkeep.drop_sessions([x.id for x in sessions])

        watched = self._watch(user)
        return finish(executor.waiter.create(make_and_record, undo))

    def _watch(self, user: object) -> weakref.ref[object]:
        with self._starting:
            if self._collected is None:
                self._collected = queue.SimpleQueue()
                threading.Thread(
                    target=self._sweep, args=[self._collected], name="attnd-owner", daemon=True
                ).start()
            return weakref.ref(user, self._collected.put)

    def _sweep(self, collected: queue.SimpleQueue[object]) -> None:
        while collected.get() is not None:
            # If the server is away or the client is closed, the next deletion tries again.
            with contextlib.suppress(AttndError, ValueError):
                self.delete_unused(None, [])

    def _delete(self, sessions: Sequence[Session], after_failure: bool) -> None:
        if sessions and not after_failure:
            self._send_deletion(sessions, retry=True)
        elif sessions:  # Don't hide or delay a first failure. What is left expires.
            with contextlib.suppress(AttndError):
                self._send_deletion(sessions, retry=False)

    def _send_deletion(self, sessions: Sequence[Session], retry: bool) -> None:
        request = pb.DeleteSessionRequest(session_ids=[session.id for session in sessions])
        replica = sessions[0]._replica
        call = Call("DeleteSession", request, pb.DeleteSessionResponse, lambda _: None, replica)
        try:
            finish(self._client._executor.call(call, retry=retry))
        except NotFoundError:  # One had expired, and the call deletes all or none.
            for session in sessions:
                session.delete()
        self.release(sessions)
