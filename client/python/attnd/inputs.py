"""The optional tensors of a call, which it takes as keyword arguments. None is as absent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from attnd._core._arrays import AnyArray
from attnd.buffer import BufferTensor

Tensor: TypeAlias = "AnyArray | BufferTensor[Any]"
Indices: TypeAlias = "Tensor | Sequence[Any]"
Into: TypeAlias = "Tensor | Mapping[str, Tensor | None] | None"
"""Where results go: one tensor for `out`, or some by the names of the result's fields."""


class RecurrentInputs(TypedDict, total=False):
    g: Tensor | None
    """The log of each token's decay: [batch, tokens, value heads], or with a last axis of dim."""
    beta: Tensor | None
    """For DeltaRule: [batch, tokens, value heads]."""
    initial_state: Tensor | None
    """As `Result.state`, by default zeros. In a session, only for a layer's first step."""


class ScoreInputs(TypedDict, total=False):
    """What Dense, Neighborhood, SlidingTile and BlockSparse add to their scaled scores."""

    bias: Tensor | None
    """[batch, heads, queries, keys] in any float type. Any of the first three may be 1.

    In a step the batch is the sessions, and the keys are all the layer's, with the step's own.
    """
    alibi_slopes: Tensor | None
    """float32 [heads] or [batch, heads]. A score loses that times the distance to its key."""


class Inputs(RecurrentInputs, ScoreInputs, total=False):
    """The optional inputs of `Client.forward` and `Client.backward`."""

    cu_seqlens: Indices | None
    """[sequences + 1] offsets, which pack sequences into a batch of 1."""
    cu_seqlens_k: Indices | None
    """The offsets of the keys, where they differ from `cu_seqlens`."""
    key_ranges: Indices | None
    """For Dense, [batch, queries, 1 or 2, 2]: the spans of keys that a query may see."""
    block_map: Tensor | None
    """For BlockSparse, bool [batch, heads, query blocks, key blocks], or without batch."""
    block_sizes: Indices | None
    """For BlockSparse and VideoSparse, how many keys each block holds at its front."""
    query_block_sizes: Indices | None
    """For VideoSparse, the same for queries."""
    gate: Tensor | None
    """For VideoSparse, like `out`: multiplies the attention among means."""
    dropout_seed: Indices | None
    """Two int32s that fix what `dropout` zeroes. `backward` needs those that `forward` had.

    By default `forward` draws them from PyTorch's generator for the CPU, or else from NumPy's.
    """


class BackwardInputs(Inputs, total=False):
    d_lse: Tensor | None
    d_state: Tensor | None
    """The gradients of those outputs, by default zeros."""
    out: Tensor | None
    lse: Tensor | None
    """What `forward` returned. With both, the server needn't compute them again."""


class StepInputs(RecurrentInputs, ScoreInputs, total=False):
    """The optional inputs of a session's `step` and `store`."""

    sink_k: Tensor | None
    """[sessions, sink_tokens, kv heads, dim]: new keys for the sinks."""


def check_names(given: Mapping[str, Any], kind: Any) -> None:
    """Raises what Python would, had the keys of the TypedDict `kind` been parameters."""
    for name in given:
        if name not in kind.__annotations__:
            known = ", ".join(kind.__annotations__)
            raise TypeError(f"Unexpected keyword argument {name!r}. The tensors are {known}.")
