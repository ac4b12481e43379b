"""PyTorch keeps the GPU memory that its tensors have left, and the engine may need it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from attnd import errors

_T = TypeVar("_T")


def reclaim() -> bool:
    """Whether PyTorch could have had any."""
    if (torch := sys.modules.get("torch")) is None or not torch.cuda.is_initialized():
        return False
    torch.cuda.empty_cache()
    return True


def with_room(function: Callable[..., _T], *arguments: Any) -> _T:
    """Calls it again if it was short of memory, which must have changed nothing."""
    try:
        return function(*arguments)
    except errors.ResourceExhaustedError:
        if not reclaim():
            raise
    return function(*arguments)
