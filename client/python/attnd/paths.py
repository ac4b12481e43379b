"""The ways in which tensors travel between a client and a server. All give the same bits."""

from __future__ import annotations

import os
from typing import Literal, TypeAlias, get_args

_ToServer: TypeAlias = Literal["inline", "striped", "local_socket", "shared_memory", "cuda_ipc"]
Path: TypeAlias = _ToServer | Literal["embedded", "compiled"]
"""The last is for a call inside a graph of torch.compile, which can't tell how it travelled."""

PATHS: tuple[Path, ...] = get_args(_ToServer)
"""The paths to a server, slowest first."""


def allowed(ceiling: Path | None) -> tuple[Path, ...]:
    """The paths that are no faster than `ceiling`, which defaults to $ATTND_PATH."""
    name = ceiling if ceiling is not None else os.environ.get("ATTND_PATH") or PATHS[-1]
    if name not in PATHS:
        source = "ATTND_PATH" if ceiling is None else "path"
        raise ValueError(f"{source} is {name!r}, but must be one of {', '.join(PATHS)}.")
    return PATHS[: PATHS.index(name) + 1]
