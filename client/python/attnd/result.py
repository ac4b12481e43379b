"""What an attention call returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

from attnd._core._arrays import Array
from attnd.paths import Path
from attnd.times import StageTimes


@dataclass(frozen=True, eq=False)
class Result(Generic[Array]):
    """Each tensor is the one that `into` named, or else of `q`'s kind and on its device."""

    out: Array
    """[batch, queries, heads, value dim], of q's type. A recurrent one has v's heads."""
    lse: Array | None
    """float32 [batch, queries, heads], with `return_lse=True`."""
    state: Array | None
    """float32 [sequences, value heads, dim, value dim], with `return_state=True`."""
    times: StageTimes
    path: Path
    """How the tensors travelled."""


@dataclass(frozen=True, eq=False)
class Gradients(Generic[Array]):
    """One for each such input of the call, of its type and shape, and otherwise as in `Result`."""

    d_q: Array
    d_k: Array
    d_v: Array
    d_gate: Array | None
    d_g: Array | None
    d_beta: Array | None
    d_initial_state: Array | None
    d_bias: Array | None
    """With `return_d_bias=True`."""
    times: StageTimes
    path: Path
    """How the tensors travelled."""
