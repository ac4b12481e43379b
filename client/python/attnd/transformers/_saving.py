"""Puts the local part of a row's past in its session's `client_state`, and reads it back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import safetensors.torch
import torch
from torch import Tensor

from attnd.info import SessionInfo
from attnd.operators import Dense
from attnd.transformers._layout import Layout
from attnd.transformers._rows import Past


def encode(past: Past, row: int) -> bytes:
    tensors = {"real": past.real} | {f"conv.{index}": x for index, x in past.conv.items()}
    return safetensors.torch.save({name: x[row].contiguous() for name, x in tensors.items()})


def decode(infos: Sequence[SessionInfo], layout: Layout) -> Past:
    rows = [_read(info, layout) for info in infos]
    if len(lengths := {len(row["real"]) for row in rows}) != 1:
        raise ValueError(
            f"A cache needs sessions of one padded length, but these have {sorted(lengths)}."
        )
    tensors = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    real = tensors.pop("real")
    return Past(real, {int(name.removeprefix("conv.")): x for name, x in tensors.items()})


def _read(info: SessionInfo, layout: Layout) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(info.client_state)
        real = tensors["real"]
    except (safetensors.SafetensorError, KeyError):
        raise ValueError(f"Session {info.id} didn't come from a ServerCache's save().") from None
    theirs = [x.spec for x in info.layers]
    if len(theirs) != len(layout) or any(
        replace(ours, dtype=spec.dtype, rollback_tokens=spec.rollback_tokens) != spec
        for ours, spec in zip(layout.values(), theirs, strict=True)
    ):
        raise ValueError(f"Session {info.id} has the layers of another model.")
    for layer in info.layers:
        length = int(real.sum()) if isinstance(layer.spec.op, Dense) else len(real)
        if length not in (layer.length, layer.previous_start):  # A failed pass may have stepped.
            raise ValueError(f"Session {info.id} has changed since a ServerCache saved it.")
    return tensors
