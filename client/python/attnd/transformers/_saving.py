"""Puts the local part of a row's past in its session's `client_state`, and reads it back.

The state is a safetensors file. It has `real`, a `conv.N` for each recurrent layer, and two zlib
streams: `marks`, the differences from token to token of each kind of mark in turn, and `model`, the
JSON of the model's fingerprint. `rotary` has the model's distinct rotary frequencies. A softmax
layer whose next pass may need the mean of its masked tokens' values has that as `masked.N`, and a
row whose padding has changed has `unscanned`, as in `Past`. A file from attnd 0.1.0 has only `real`
and `conv.N`.

A session that was not saved has `running_model` in place of `model`, and may lack `conv.N`. That
record is of the beginning of what the session holds.
"""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnd.info import LayerInfo, SessionInfo
from attnd.operators import Dense
from attnd.transformers import _marks, _rotary
from attnd.transformers._identity import ModelState, autocast_type, differences, fingerprint
from attnd.transformers._layout import Layout
from attnd.transformers._masked_values import MaskedValues, held_columns
from attnd.transformers._past import Past

MOST_STATE_BYTES = 4 << 20
"""The server's limit on a `client_state`."""


def encode(past: Past, layout: Layout, model: PreTrainedModel) -> list[bytes]:
    """Each row's state, for a fork that is to stay as it is."""
    if past.is_outdated(past.autocast, thorough=True):
        raise ValueError(
            "The model's weights, adapter or config have changed since the cache was filled, so "
            "there is no model to load it into. Save it before such a change."
        )
    record = _record("model", fingerprint(model), past)
    return [safetensors.torch.save(row | record) for row in _rows_of(past, layout, model)]


def encode_running(
    past: Past, layout: Layout, model: PreTrainedModel, with_conv: bool
) -> list[bytes]:
    """Each row's state, for a session that goes on. It leaves out what there is no room for."""
    assert past.state is not None
    try:
        record = _record("running_model", past.state.fingerprint(), past)
    except ValueError:  # Some weights can't be read, which mustn't stop the model.
        return [b""] * len(past.real)
    conv_bytes = sum(x[0].nbytes for x in past.conv.values())
    if not with_conv or conv_bytes > MOST_STATE_BYTES * 3 // 4:
        past = replace(past, conv={})
    states = (safetensors.torch.save(row | record) for row in _rows_of(past, layout, model))
    return [x if len(x) <= MOST_STATE_BYTES else b"" for x in states]


def _record(name: str, model: dict[str, str], past: Past) -> dict[str, Tensor]:
    record = {name: _compress(json.dumps(model | {"autocast": past.autocast}).encode())}
    return record | ({"rotary": past.state.frequencies()} if past.state else {})


def _rows_of(past: Past, layout: Layout, model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    config, past = model.config.get_text_config(decoder=True), replace(past, marks=past.marks.cpu())
    tensors = {"real": past.real} | {f"conv.{index}": x.cpu() for index, x in past.conv.items()}
    marks, rows = past.marks, range(len(past.real))
    if _rotary.follows_length(config):
        marks = torch.cat([past.select([row]).cut_from(past, config).marks for row in rows])
    steps = np.diff(marks.mT.numpy(), prepend=0).astype("<i8")
    for row in rows:
        yield (
            {name: x[row].contiguous() for name, x in tensors.items()}
            | {"marks": _compress(steps[row].tobytes())}
            | ({"unscanned": torch.tensor(past.unscanned[row])} if past.unscanned[row] else {})
            | _masked_means(past.masked[row], past.real[row], layout)
        )


def decode(
    infos: Sequence[SessionInfo],
    layout: Layout,
    model: PreTrainedModel,
    has_state: bool,
    trust: bool,
) -> tuple[Past, bool]:
    """The past, and whether every session holds it or can be truncated to it."""
    rows = [_read(info, layout) for info in infos]
    if not rows:
        raise ValueError("A cache needs at least one session.")
    state, autocast = ModelState(model), autocast_type(model)
    is_held = all(_is_held(*x, has_state) for x in zip(infos, rows, strict=True))
    fingerprints: dict[str, Callable[[], dict[str, str]]] = {
        "model": functools.cache(lambda: fingerprint(model)),
        "running_model": state.fingerprint,
    }
    for info, row in zip(infos, rows, strict=True):
        if name := next((x for x in fingerprints if x in row), None):
            ours = fingerprints[name]() | {"autocast": autocast}
            theirs = json.loads(_decompress(row.pop(name)))
            _check_model(info, theirs, ours, row.pop("rotary", None), state)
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
    past = Past.joined([x if is_held else replace(x, conv={}) for x in pasts], keeps_padding=True)
    return replace(past, state=state, autocast=autocast), is_held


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


def _check_model(
    info: SessionInfo,
    theirs: dict[str, str],
    ours: dict[str, str],
    frequencies: Tensor | None,
    state: ModelState,
) -> None:
    differ = differences(theirs, ours)
    if frequencies is not None and not _rotary.are_alike(frequencies, state.frequencies()):
        differ.append("rotary frequencies")
    if differ:
        raise ValueError(
            f"Session {info.id} was filled by another model, which differs in: "
            f"{', '.join(differ)}. Load it into that one, or run its prompt through this one."
        )


def _compress(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(zlib.compress(data, 1)), dtype=torch.uint8)


def _decompress(x: Tensor) -> bytes:
    return zlib.decompress(x.numpy().tobytes())


def _read(info: SessionInfo, layout: Layout) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(info.client_state)
        real = tensors["real"]
    except (safetensors.SafetensorError, KeyError):
        raise ValueError(f"Session {info.id} has no record from a ServerCache.") from None
    theirs = [x.spec for x in info.layers]
    if (kinds := {x.cache_dtype for x in theirs} - {None}) != {
        x.cache_dtype for x in layout.values()
    } - {None}:
        raise ValueError(
            f"Session {info.id} needs a ServerCache with cache_dtype={next(iter(kinds), None)!r}."
        )
    if len(theirs) != len(layout) or any(
        replace(ours, dtype=spec.dtype, rollback_tokens=spec.rollback_tokens) != spec
        for ours, spec in zip(layout.values(), theirs, strict=True)
    ):
        raise ValueError(f"Session {info.id} has the layers of another model.")
    if "running_model" not in tensors and any(
        length not in (layer.length, layer.previous_start)  # A failed pass may have stepped.
        for layer, length in _recorded_lengths(info, real, tensors)
    ):
        raise ValueError(f"Session {info.id} has changed since a ServerCache saved it.")
    return tensors


def _is_held(info: SessionInfo, row: dict[str, Tensor], has_state: bool) -> bool:
    if has_state and not any(name.startswith("conv.") for name in row):
        return False
    return all(
        x.earliest <= n <= x.length if isinstance(x.spec.op, Dense) else n in (x.earliest, x.length)
        for x, n in _recorded_lengths(info, row["real"], row)
    )


def _recorded_lengths(
    info: SessionInfo, real: Tensor, row: dict[str, Tensor]
) -> list[tuple[LayerInfo, int]]:
    stored, scanned = int(real.sum()), len(real) - int(row.get("unscanned", 0))
    return [(x, stored if isinstance(x.spec.op, Dense) else scanned) for x in info.layers]
