"""The settings of an embedded engine, which `attnd.embed` takes as keyword arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Literal, TypedDict

from attnd._core._arrays import Device


class EngineSettings(TypedDict, total=False):
    """Each is the server's flag of that name. A size is in bytes, or a text like "8GiB"."""

    device: Device | None
    """By default PyTorch's current GPU, or else the first, or else the CPU."""
    pool_bytes: int | str | None
    """The most that sessions may grow to: by default all of a GPU, or a quarter of the host."""
    host_cache_bytes: int | str | None
    """Host memory for the layers that the pool can't hold: by default a quarter of what is free."""
    scratch_bytes: int | str | None
    code_path: Literal["auto", "portable", "plain"] | None
    session_ttl: float | str | None
    """Seconds, or a text like "10m"."""
    max_sessions: int | None
    session_host_bytes: int | str | None
    device_buffer_bytes: int | str | None
    host_buffer_bytes: int | str | None
    max_call_work: float | None
    state_dir: str | os.PathLike[str] | None
    """A folder in which sessions are parked, and in which they outlast the process."""
    state_bytes: int | str | None
    unclaimed_ttl: float | str | None
    prefix_bytes: int | str | None
    """What kept prefixes may take: by default a quarter of `pool_bytes`."""
    prefix_ttl: float | str | None


def as_flags(settings: Mapping[str, object]) -> dict[str, str]:
    """By the flags' names, less those that are None."""
    flags = {}
    for name, value in settings.items():
        if name not in EngineSettings.__annotations__:
            known = ", ".join(EngineSettings.__annotations__)
            raise TypeError(f"Unexpected keyword argument {name!r}. The settings are {known}.")
        if value is not None:
            unit = "s" if name.endswith("_ttl") and not isinstance(value, str) else ""
            text = os.fsdecode(value) if isinstance(value, os.PathLike) else f"{value}{unit}"
            flags[f"--{name.replace('_', '-')}"] = text
    return flags


def flags_from_environment() -> dict[str, str]:
    """The settings that ATTND_* variables give, less those that are empty."""
    names = EngineSettings.__annotations__
    return as_flags({name: os.environ.get(f"ATTND_{name.upper()}") or None for name in names})
