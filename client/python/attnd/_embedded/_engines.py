"""This process's engines. Clients with the same settings share one, as they would a server.

An engine outlives its clients for as long as it holds a session or a buffer, unless it has a state
folder to save them in.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from attnd import errors
from attnd._embedded import _memory
from attnd._embedded._library import Engine
from attnd.settings import flags_from_environment
from attnd.v1 import attention_service_pb2 as pb

_SWEEP_SECONDS = 2.0

Flags: TypeAlias = Mapping[str, str]


class SharedEngine:
    def __init__(self, flags: tuple[str, ...], has_state_dir: bool) -> None:
        self.engine, self.flags, self.has_state_dir = Engine(flags), flags, has_state_dir
        self.clients: weakref.WeakSet[object] = weakref.WeakSet()
        kind, _, index = self.info().device.partition(":")
        self.gpu = int(index) if kind == "cuda" else -1

    def info(self) -> pb.GetServerInfoResponse:
        """Like any call, it makes the engine free what has expired."""
        return pb.GetServerInfoResponse.FromString(self.engine.call("GetServerInfo", b""))


_lock = threading.RLock()
_engines: dict[tuple[str, ...], SharedEngine] = {}


def join(client: object, settings: Flags) -> SharedEngine:
    given = {**flags_from_environment(), **settings}
    if "--device" not in given:
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized() and torch.cuda.current_device():
            given["--device"] = f"cuda:{torch.cuda.current_device()}"
    if has_state_dir := given.get("--state-dir", "off") not in ("off", ""):
        given["--state-dir"] = str(Path(given["--state-dir"]).absolute())
    flags = tuple(f"{name}={x}" for name, x in sorted(given.items()))
    with _lock:
        if (shared := _engines.get(flags)) is None:
            shared = _engines[flags] = _memory.with_room(SharedEngine, flags, has_state_dir)
            threading.Thread(target=_sweep, args=[shared], name="attnd-sweep", daemon=True).start()
            if has_state_dir:  # A worker of multiprocessing exits without atexit.
                multiprocessing.util.Finalize(None, _save_all, exitpriority=0)
        shared.clients.add(client)
    return shared


def leave(client: object, shared: SharedEngine) -> None:
    with _lock:
        shared.clients.discard(client)
        _retire_if_unused(shared)


def save_on_signals() -> None:
    """Where they would just end the process. Only the main thread can see to that."""

    def save_and_end(number: int, frame: object) -> None:
        try:
            _save_all()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, save_and_end)


def _retire_if_unused(shared: SharedEngine) -> None:
    """The caller holds the lock, so no client can come and leave a session meanwhile."""
    if shared.clients or _engines.get(shared.flags) is not shared:
        return
    info = shared.info()
    if shared.has_state_dir or not (info.sessions or info.buffers):
        _engines.pop(shared.flags).engine.close()


def _sweep(shared: SharedEngine) -> None:
    with contextlib.suppress(errors.AttndError, ValueError):  # It is closed, or has logged a loss.
        while True:
            time.sleep(_SWEEP_SECONDS)
            shared.info()
            with _lock:
                _retire_if_unused(shared)


@atexit.register
def _save_all() -> None:
    with _lock, contextlib.ExitStack() as each:
        for flags in [flags for flags, x in _engines.items() if x.has_state_dir]:
            each.callback(_engines.pop(flags).engine.close)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _engines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
