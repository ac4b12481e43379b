"""Puts the local part of a row's past in its session's `client_state`, and reads it back.

The state is a safetensors file. It has `real`, a `conv.N` for each recurrent layer, and two zlib
streams: `marks`, the differences from token to token of each kind of mark in turn, and `model`, the
JSON of the model's fingerprint. A softmax layer whose next pass may need the mean of its masked
tokens' values has that as `masked.N`, and a row whose padding has changed has `unscanned`, as in
`Past`. A file from attnd 0.1.0 has only `real` and `conv.N`.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnd.info import SessionInfo
from attnd.operators import Dense
from attnd.transformers import _marks
from attnd.transformers._identity import ModelState, autocast_type, fingerprint
from attnd.transformers._layout import Layout
from attnd.transformers._masked_values import MaskedValues, held_columns
from attnd.transformers._past import Past


def encode(past: Past, layout: Layout, model: PreTrainedModel) -> list[bytes]:
    """Each row's state."""
    if past.is_outdated(past.autocast, thorough=True):
        raise ValueError(
            "The model's weights, adapter or config have changed since the cache was filled, so "
            "there is no model to load it into. Save it before such a change."
        )
    record = _compress(json.dumps(fingerprint(model) | {"autocast": past.autocast}).encode())
    tensors = {"real": past.real} | {f"conv.{index}": x for index, x in past.conv.items()}
    config = model.config.get_text_config(decoder=True)
    marks = torch.cat(
        [past.select([row]).cut_from(past, config).marks for row in range(len(past.real))]
    )
    steps = np.diff(marks.mT.cpu().numpy(), prepend=0).astype("<i8")
    return [
        safetensors.torch.save(
            {name: x[row].contiguous() for name, x in tensors.items()}
            | {"marks": _compress(steps[row].tobytes()), "model": record}
            | ({"unscanned": torch.tensor(past.unscanned[row])} if past.unscanned[row] else {})
            | _masked_means(past.masked[row], past.real[row], layout)
        )
        for row in range(len(steps))
    ]


def decode(
    infos: Sequence[SessionInfo], layout: Layout, model: PreTrainedModel, trust: bool
) -> Past:
    rows = [_read(info, layout) for info in infos]
    if not rows:
        raise ValueError("A cache needs at least one session.")
    autocast = autocast_type(model)
    ours = fingerprint(model) | {"autocast": autocast}
    for info, row in zip(infos, rows, strict=True):
        if "model" in row:
            _check_model(info, json.loads(_decompress(row.pop("model"))), ours)
            steps = np.frombuffer(_decompress(row["marks"]), "<i8").reshape(4, -1)
            row["marks"] = torch.from_numpy(steps.cumsum(1)).T
        else:
            row["marks"] = _marks.filled(1, len(row["real"]), _marks.TRUSTED)[0]
        if not trust and (row["marks"][:, _marks.TOKEN] == _marks.TRUSTED).any():
            raise ValueError(
                f"Session {info.id} has no record of the model and the tokens that filled it. If "
                "it was this model, with the beginning of your next prompt, pass trust=True."
            )
    pasts = [_past_of(row, layout) for row in rows]
    return replace(
        Past.joined(pasts, keeps_padding=True), state=ModelState(model), autocast=autocast
    )


def _past_of(row: dict[str, Tensor], layout: Layout) -> Past:
    masked, unscanned = _take_masked_means(row, layout), int(row.pop("unscanned", 0))
    real, marks = row.pop("real"), row.pop("marks")
    conv = {int(name.removeprefix("conv.")): x[None] for name, x in row.items()}
    return Past(real[None], marks[None], (masked,), (unscanned,), conv=conv)


def _masked_means(masked: MaskedValues, real: Tensor, layout: Layout) -> dict[str, Tensor]:
    means = {}
    for index in masked.layers:
        window = cast(Dense, layout[index].op).window
        columns = held_columns(real, window)
        is_needed = len(columns) and (window or not real.any())
        if is_needed and (total := masked.total(index, columns)) is not None:
            means[f"masked.{index}"] = total / len(columns)
    return means


def _take_masked_means(row: dict[str, Tensor], layout: Layout) -> MaskedValues:
    masked = MaskedValues()
    for index, layer in layout.items():
        if (mean := row.pop(f"masked.{index}", None)) is not None:
            columns = held_columns(row["real"], cast(Dense, layer.op).window)
            masked = masked.adding_mean(index, columns, mean)
    return masked


def _check_model(info: SessionInfo, theirs: dict[str, str], ours: dict[str, str]) -> None:
    if differ := sorted(x for x in theirs.keys() | ours.keys() if theirs.get(x) != ours.get(x)):
        raise ValueError(
            f"Session {info.id} was saved from another model, which differs in: "
            f"{', '.join(differ)}. Load it into that one, or run its prompt through this one."
        )


def _compress(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(zlib.compress(data)), dtype=torch.uint8)


def _decompress(x: Tensor) -> bytes:
    return zlib.decompress(x.numpy().tobytes())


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
    scanned = len(real) - int(tensors.get("unscanned", 0))
    for layer in info.layers:
        length = int(real.sum()) if isinstance(layer.spec.op, Dense) else scanned
        if length not in (layer.length, layer.previous_start):  # A failed pass may have stepped.
            raise ValueError(f"Session {info.id} has changed since a ServerCache saved it.")
    return tensors
