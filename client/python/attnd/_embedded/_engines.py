"""This process's engines. Clients with the same settings share one, as they would a server.

An engine outlives its clients for as long as it holds a session or a buffer, unless it has a state
folder to save them in.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from typing import TypeAlias

from attnd import errors
from attnd._embedded._library import Engine
from attnd.v1 import attention_service_pb2 as pb

_SWEEP_SECONDS = 2.0

Flags: TypeAlias = Mapping[str, str]


class SharedEngine:
    def __init__(self, flags: list[str], has_state_dir: bool) -> None:
        self.engine, self.has_state_dir = Engine(flags), has_state_dir
        self.clients: weakref.WeakSet[object] = weakref.WeakSet()
        kind, _, index = self.info().device.partition(":")
        self.gpu = int(index) if kind == "cuda" else -1

    def info(self) -> pb.GetServerInfoResponse:
        """Like any call, it makes the engine free what has expired."""
        return pb.GetServerInfoResponse.FromString(self.engine.call("GetServerInfo", b""))


_lock = threading.RLock()
_engines: dict[object, SharedEngine] = {}


def join(client: object, settings: Flags) -> SharedEngine:
    given = dict(settings)
    if "--device" not in given and not os.environ.get("ATTND_DEVICE"):
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized() and torch.cuda.current_device():
            given["--device"] = f"cuda:{torch.cuda.current_device()}"
    flags = [f"{name}={x}" for name, x in sorted(given.items())]
    key = (*flags, *sorted(x for x in os.environ.items() if x[0].startswith("ATTND_")))
    state_dir = given.get("--state-dir") or os.environ.get("ATTND_STATE_DIR") or "off"
    with _lock:
        if (shared := _engines.get(key)) is None:
            shared = _engines[key] = SharedEngine(flags, state_dir != "off")
            threading.Thread(target=_sweep, args=[key], name="attnd-sweep", daemon=True).start()
        shared.clients.add(client)
    return shared


def leave(client: object, shared: SharedEngine) -> None:
    with _lock:
        shared.clients.discard(client)
        for key in [key for key, x in _engines.items() if x is shared]:
            _retire_if_unused(key)


def _retire_if_unused(key: object) -> bool:
    """Whether the engine is gone."""
    if (shared := _engines.get(key)) is None:
        return True
    info = shared.info()
    with _lock:
        if shared.clients or ((info.sessions or info.buffers) and not shared.has_state_dir):
            return False
        if _engines.get(key) is shared:
            _engines.pop(key).engine.close()
    return True


def _sweep(key: object) -> None:
    with contextlib.suppress(errors.AttndError, ValueError):  # It is closed, or has logged a loss.
        while True:
            time.sleep(_SWEEP_SECONDS)
            if _retire_if_unused(key):
                return


@atexit.register
def _save_all() -> None:
    with _lock, contextlib.ExitStack() as each:
        for key in [key for key, x in _engines.items() if x.has_state_dir]:
            each.callback(_engines.pop(key).engine.close)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _engines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
