"""A client's streams of steps. Each step has one to itself, so that none waits for another."""

from __future__ import annotations

from collections import defaultdict
from typing import Generic, TypeVar

from attnd import errors
from attnd._remote import _channel, _native

_S = TypeVar("_S", bound=_channel.Stream | _native.Stream)


class Streams(Generic[_S]):
    """Thread-safe. A step calls `begin`, and then `end` whatever happens."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._idle: dict[str, list[_S]] = defaultdict(list)  # By replica.
        self._busy: set[_S] = set()
        self._closed = False

    def take_idle(self, replica: str) -> _S | None:
        idle = self._idle[replica]
        try:
            while not (stream := idle.pop()).is_open():
                stream.close()
        except IndexError:
            return None
        return stream

    def begin(self, stream: _S) -> None:
        self._busy.add(stream)
        if self._closed:
            raise errors.closed(self._address)

    def end(self, stream: _S, replica: str, *, answered: bool) -> None:
        """Unless it was `answered`, the reply is still to come, and the next step would take it."""
        if answered:
            self._idle[replica].append(stream)
        if self._closed or not answered:
            stream.close()
        self._busy.discard(stream)

    def close(self) -> None:
        """Makes the steps that are under way fail."""
        self._closed = True
        for streams in [self._busy, *self._idle.values()]:
            for stream in list(streams):
                stream.close()
        self._idle.clear()
