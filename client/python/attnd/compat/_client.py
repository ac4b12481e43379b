"""The client that the functions call, since their signatures have no room for one.

It belongs to the process and not to a thread: autograd recomputes checkpoints in its own threads.
"""

from __future__ import annotations

import os
import threading

from attnd.client import Client, connect

_chosen: Client | None = None
_default: Client | None = None
_connecting = threading.Lock()


def get_client() -> Client:
    """The one given to `set_client`, or else `attnd.connect()`'s, which the first call makes."""
    global _default
    if (chosen := _chosen) is not None:
        return chosen
    with _connecting:
        if _default is None or _default._executor.closed:
            _default = connect()
        return _default


def set_client(client: Client | None) -> None:
    """Sends every thread's calls to `client`, or with None to the default one again."""
    global _chosen
    if not isinstance(client, Client | None):
        raise TypeError(f"client is {client!r}, but must be what attnd.connect returns, or None.")
    _chosen = client


def _after_fork() -> None:
    """A thread that held the lock is gone, as is an embedded engine. Other clients reconnect."""
    global _connecting, _default
    _connecting = threading.Lock()
    if _default is not None and _default.address == "embedded":
        _default = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
