"""The checks that the functions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import numpy.typing as npt
from torch import Tensor

from attnd._core._arrays import as_int32

TOKEN_MAJOR = ("batch", "tokens", "heads", "dim")
HEAD_MAJOR = ("batch", "heads", "tokens", "dim")
PACKED = ("tokens", "heads", "dim")


def refuse(what: str, way_out: str) -> NoReturn:
    raise NotImplementedError(f"attnd can't honour {what}. {way_out}")


def check_unused(**options: object) -> None:
    """Refuses options that attnd has nothing for, unless they are off."""
    for name, value in options.items():
        if value is not None and value is not False:
            refuse(name, "Leave it out, or call the original function here.")


def check_layout(axes: tuple[str, ...], **tensors: object) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a PyTorch tensor.")
        if x.ndim != len(axes):
            raise ValueError(f"{name} is {list(x.shape)}, but must be [{', '.join(axes)}].")


def unpack(name: str, x: Tensor, axes: int) -> tuple[Tensor, ...]:
    """The parts of "kv" or "qkv", which lie along the axis before the heads."""
    layout = (*TOKEN_MAJOR[5 - axes : 2], str(len(name)), *TOKEN_MAJOR[2:])
    check_layout(layout, **{name: x})
    if x.shape[-3] != len(name):
        raise ValueError(f"{name} is {list(x.shape)}, but must be [{', '.join(layout)}].")
    return x.unbind(-3)


def check_broadcasts(name: str, x: Tensor, shape: Sequence[int]) -> None:
    sizes = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"{name} is {list(x.shape)}, which doesn't broadcast to {list(shape)}.")


def broadcast(name: str, x: Tensor, *shape: int) -> Tensor:
    check_broadcasts(name, x, shape)
    return x.expand(shape)


def offsets(
    name: str, given: Tensor, tokens: int | None, longest: int | None = None
) -> npt.NDArray[np.int64]:
    """Checks that the sequences fit in `tokens` and none is over `longest`, if those are known.

    Any tokens after the last offset are padding.
    """
    cuts = as_int32(name, given).astype(np.int64)
    if cuts.ndim != 1 or not cuts.size or cuts[0] or (np.diff(cuts) < 0).any():
        raise ValueError(f"{name} is {cuts}, but must be a list of offsets that rise from 0.")
    if tokens is not None and cuts[-1] > tokens:
        raise ValueError(f"{name} ends at {cuts[-1]}, but there are {tokens} tokens.")
    check_longest(name, np.diff(cuts), longest)
    return cuts


def check_longest(name: str, lengths: npt.NDArray[np.int64], longest: int | None) -> None:
    if longest is not None and (length := lengths.max(initial=0)) > int(longest):
        raise ValueError(f"{name} has a sequence of {length}, but its max_seqlen is {longest}.")


def check_pair(k: Tensor, v: Tensor, axis: int) -> None:
    """A plan takes the same tokens of both, so the server would never see that they differ."""
    if k.shape[axis] != v.shape[axis]:
        raise ValueError(f"k has {k.shape[axis]} tokens, but v has {v.shape[axis]}.")
    if k.shape[:axis] != v.shape[:axis]:
        raise ValueError(f"k has a batch of {len(k)}, but v has one of {len(v)}.")
