"""What each cached token was made from, in a form that a later prompt can be compared with.

Marks are int64 [rows, tokens, 4]. They stay on the model's device, so that noting them never waits.
"""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attnd.transformers._checksums import checksums
from attnd.transformers._documents import OFFSETS
from attnd.transformers._pass import Arguments, Pass, tokens_of

TOKEN, CONTENT, POSITION, CONTEXT = range(4)
"""A token's id; its embedding's checksum, if the id doesn't give that, or else 0; its position; and
a checksum of its type and of the pass's other inputs, such as an encoder's states."""

EMBEDDING, UNKNOWN, TRUSTED, PADDING = -1, -2, -3, -4
"""Stand in for an id. An unknown token matches none, and a trusted one matches any. Padding that
the model never saw matches any masked token."""

MEDIA = {
    "image": re.compile("pixel_values(?!_video)|image_patches|image_embeds|image_hidden|flattened"),
    "video": re.compile("pixel_values_video|video_embeds"),
    "audio": re.compile("input_features|input_values|audio_(embeds|values|input)"),
}
"""The kinds of placeholder token, and the names of the arguments that fill them."""

ENCODED_MEDIA = "mm_encoder_outputs"
"""The argument in which `generate` passes images and videos that it has encoded already."""

_ABOUT_MEDIA = re.compile("pixel|image|video|audio|patch|grid|feature|input_values|mm_encoder")
_NO_CONTEXT = frozenset(
    {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"}
    | {"token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids", "rope_deltas"}
    | {"labels", "shift_labels", "logits_to_keep", "num_items_in_batch", *OFFSETS}
)
_PLAIN = frozenset({"input_ids", "attention_mask", "position_ids", "cache_position"})


def filled(rows: int, tokens: int, value: int) -> Tensor:
    return torch.full((rows, tokens, 4), value, device="cpu")


def placeholder_ids(config: Any) -> dict[str, int]:
    """The ids of the tokens that stand for an image, a video or a sound, by kind."""
    ids = {kind: getattr(config, f"{kind}_token_id", None) for kind in MEDIA}
    return {kind: x for kind, x in ids.items() if isinstance(x, int)}


def of_pass(current: Pass | None, past: int, rows: int, tokens: int) -> Tensor:
    """The marks of the tokens that a pass adds to `past` cached ones."""
    given = None if current is None else tokens_of(current.outer)
    if current is None or given is None or given.shape[:2] != (rows, tokens):
        return filled(rows, tokens, UNKNOWN)
    config, embeddings = current.model.config, current.inner.get("inputs_embeds")
    if config.is_encoder_decoder:  # Its keys follow from the encoder's input too.
        return filled(rows, tokens, UNKNOWN)
    positions = current.inner.get("position_ids")
    if positions is not None and _are_plain(
        given, positions, current.outer
    ):  # A token of decoding is one launch.
        zeros = _zeros(given.shape, given.device)
        return torch.stack([given, zeros, positions, zeros], 2)
    marks = of_inputs({**current.outer, "position_ids": positions}, past, config)
    if embeddings is not None and any(_has_tensors(current.outer, _ABOUT_MEDIA)):
        for number in placeholder_ids(config).values():
            sums = checksums(embeddings).to(marks.device)
            marks[..., CONTENT] += sums * (marks[..., TOKEN] == number)
    return marks


def of_inputs(arguments: Arguments, past: int, config: Any) -> Tensor:
    """As `of_pass`, from a model's arguments alone, and so with no CONTENT for placeholders."""
    given = tokens_of(arguments)
    assert given is not None
    (rows, tokens), has_ids = given.shape[:2], given is arguments.get("input_ids")
    marks = given.new_zeros(rows, tokens, 4, dtype=torch.long)
    if has_ids and given.ndim == 2:
        marks[..., TOKEN] = given
    else:
        marks[..., TOKEN], marks[..., CONTENT] = EMBEDDING, checksums(given.flatten(2))

    if (positions := arguments.get("position_ids")) is None:
        positions = torch.arange(past, past + tokens, device=given.device)
    marks[..., POSITION] = position_marks(positions[..., -tokens:])

    if (types := arguments.get("token_type_ids")) is not None:
        marks[..., CONTEXT] = types[:, -tokens:] + 1
    for name, argument in arguments.items():
        if name in _NO_CONTEXT or not (tensors := list(_tensors(argument))):
            continue
        if not (has_ids and _ABOUT_MEDIA.search(name) and placeholder_ids(config)):
            for place, x in enumerate(tensors):
                sums = checksums(x.reshape(rows if x.shape[:1] == (rows,) else 1, 1, -1))
                marks[..., CONTEXT] += sums.to(given.device) * _odd_number(f"{name} {place}")
    return marks


def position_marks(positions: Tensor) -> Tensor:
    """[rows, tokens]. For a token of text it is the position, however many axes the model has."""
    if positions.is_floating_point():
        positions = positions.long() + (positions.frac().float().view(torch.int32).long() << 31)
    if positions.ndim < 3:
        return positions
    first, *others = positions[-3:].long()  # A fourth axis before these only shapes the mask.
    marks: Tensor = first + sum((x - first) << 21 * n for n, x in enumerate(others, 1))
    return marks


def is_given(kind: str, arguments: Arguments) -> bool:
    """Whether the arguments have pixels or samples of this kind, yet to be encoded."""
    return any(_has_tensors(arguments, MEDIA[kind]))


def _are_plain(ids: Tensor, positions: Tensor, arguments: Arguments) -> bool:
    """Whether a pass has one token for each row, of which there is only an id and a position."""
    others = (x for name, x in arguments.items() if name not in _PLAIN)
    return (
        ids.shape == positions.shape == (len(ids), 1)
        and ids.dtype == positions.dtype == torch.long
        and ids.device == positions.device
        and not any(isinstance(x, Tensor | dict | list | tuple) for x in others)
    )


@functools.lru_cache(maxsize=64)
def _zeros(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=torch.long, device="cpu").to(device)


def _has_tensors(arguments: Arguments, names: re.Pattern[str]) -> Iterator[bool]:
    return (True for name, x in arguments.items() for _ in _tensors(x) if names.search(name))


def _tensors(x: object) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, dict | list | tuple):
        for part in x.values() if isinstance(x, Mapping) else x:
            yield from _tensors(part)


def _odd_number(text: str) -> int:
    return zlib.crc32(text.encode()) | 1
