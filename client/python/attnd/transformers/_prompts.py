"""Takes a cache back to what it shares with the prompt that `generate` is given.

`generate` itself only skips as many of the prompt's tokens as the cache holds. These hooks run
before it does, while the whole prompt is at hand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnd.errors import AttndError, FailedPreconditionError
from attnd.transformers import _marks, _prefixes, _rotary
from attnd.transformers._binding import binding_of
from attnd.transformers._checksums import checksums
from attnd.transformers._identity import autocast_type
from attnd.transformers._marks import CONTENT, CONTEXT, PADDING, POSITION, TOKEN, TRUSTED, UNKNOWN
from attnd.transformers._pass import Arguments, cache_of, tokens_of
from attnd.transformers._rows import Rows
from attnd.transformers._store import StoreCache, store_of


class _Prompt:
    """The whole text, on the CPU. Each tensor is [rows, tokens, ...]."""

    def __init__(self, model: Any, arguments: Arguments, tokens: int, cached: int) -> None:
        given, mask = tokens_of(arguments), arguments.get("attention_mask")
        assert given is not None
        self.left_out = tokens - given.shape[1]
        """The caller may pass only the new ids, with the mask of the whole text."""
        if self.left_out not in (0, cached):
            raise ValueError(
                f"attention_mask has {tokens} columns, but must have one for each of the "
                f"{given.shape[1]} tokens, and may begin with one for each of the {cached} cached."
            )
        self.runs_whole = False
        """Whether `generate` will skip no cached token, as in some of transformers 5.17's ways."""
        marks = _marks.of_inputs(arguments, self.left_out, model.config).cpu()
        self.marks = torch.cat([_marks.filled(len(given), self.left_out, TRUSTED), marks], 1)
        self.real = torch.ones(self.marks.shape[:2], dtype=torch.bool, device="cpu")
        if mask is not None:
            self.real = mask.cpu().bool()
        positions = arguments.get("position_ids")
        self.positioned = self.real.clone()
        """The tokens whose positions must match."""
        if positions is not None and positions.shape[-1] == tokens:
            self.marks[..., POSITION] = _marks.position_marks(positions).cpu()
        else:
            self.positioned[:, : self.left_out] = False

        self.supplied, self.missing = torch.zeros_like(self.real), torch.zeros_like(self.real)
        """The placeholders whose images or sounds came with the prompt, and the others."""
        for kind, number in _marks.placeholder_ids(model.config).items():
            self._read_media(model, arguments, kind, self.marks[..., TOKEN] == number, cached)
        self.has_grid = positions is not None and positions.ndim == 3
        """Whether an image takes other positions than as many tokens of text would."""
        if self.has_grid:
            self.positioned &= (self.missing | (self.marks[..., TOKEN] == TRUSTED)).cumsum(1) == 0

    def _read_media(
        self, model: Any, arguments: Arguments, kind: str, places: Tensor, cached: int
    ) -> None:
        encoded = (arguments.get(_marks.ENCODED_MEDIA) or {}).get(kind)
        if encoded is None and not _marks.is_given(kind, arguments):
            self.missing |= places
            return
        features = getattr(encoded, "pooler_output", None)
        parts = [features] if isinstance(features, Tensor) else features or []
        dtype = model.get_input_embeddings().weight.dtype
        sums = [checksums(x.to(dtype)).flatten().cpu() for x in parts]
        count, later = sum(map(len, sums)), places.clone()
        later[:, :cached] = False
        if count and count == later.sum():  # Only the new images came.
            self.missing |= places & ~later
            places = later
        if count and count == places.sum():
            self.marks[..., CONTENT][places] = torch.cat(sums)
        else:  # There is nothing to compare, so they go through the model again.
            self.marks[..., TOKEN][places] = UNKNOWN
        self.supplied |= places

    def shared(self, rows: slice, marks: Tensor, real: Tensor) -> Tensor:
        """How many leading tokens these rows share with cached ones. Either may be a single row."""
        at = rows, slice(marks.shape[1])
        ours = self.marks[at]
        equal, trusted = ours == marks, marks[..., TOKEN] == TRUSTED
        same = equal[..., TOKEN] & equal[..., CONTEXT] & (equal[..., CONTENT] | self.missing[at])
        same |= trusted | (marks[..., TOKEN] == PADDING) | (ours[..., TOKEN] == TRUSTED)
        same &= equal[..., POSITION] | ~self.positioned[at] | trusted
        same &= (self.real[at] == real) & (ours[..., TOKEN] != UNKNOWN)
        return same.cumprod(1).sum(1)


def _go_back(model: Any, store: Rows, arguments: dict[str, Any], prompt: _Prompt) -> None:
    """Changes nothing if it raises ValueError. `arguments` are those of `generate`'s passes."""
    past = store.past
    marks = past.marks.cpu()
    sources, kept = _best_rows(prompt, marks, past.real)
    reason = f"The prompt differs from the cached text at token {kept}"
    if past.is_outdated(autocast_type(store.model), thorough=True):
        kept, reason = (
            0,
            "The model, its adapter or autocast has changed since the cache was filled",
        )
    elif not prompt.left_out and binding_of(model).has_hooks():
        kept, reason = 0, "The model has a forward hook, which may change what it computes"
    elif prompt.runs_whole:
        kept, reason = 0, "This version of `generate` runs the whole prompt here"
    if (marks[sources, kept:, TOKEN] == TRUSTED).any():
        kept = 0  # The prompt doesn't go on from the trusted tokens, so it doesn't vouch for any.
    if prompt.supplied[:, kept:].any():  # The model takes all of the images it is given, or none.
        kept = min(kept, int(prompt.supplied.any(0).byte().argmax()))

    if _has_blocks(model, arguments, prompt.marks.shape[1] - kept):
        kept, reason = 0, "The tokens of an image see each other, and so are never reused"

    needed = prompt.left_out
    if prompt.missing.any() and marks[..., CONTENT].any():
        needed = int(prompt.missing.any(0).nonzero().max()) + 1 + prompt.has_grid
    config = model.config.get_text_config(decoder=True)
    stages = [_rotary.stage(config, int(x.real.sum(1).max())) for x in (past, prompt)]
    if stages[0] != stages[1] and (not needed or kept < store.length):
        kept, reason = 0, "The model rotates a text of this length otherwise than the cached one"
    if kept and not needed and not all(store.knows_padding(row, kept) for row in sources):
        kept = 0
    if kept < needed:
        _refuse(reason, prompt)
    if kept and not _take_back(store, store.length - kept):
        if needed:
            _refuse(f"{reason}, and a layer can't go back that far", prompt)
        kept = 0
    if not kept:
        store.reset()
        return

    if sources != list(range(len(marks))):
        store.select(sources)
    marks = marks[sources, :kept]
    if prompt.supplied.any() and not prompt.supplied[:, kept:].any():
        del arguments[_marks.ENCODED_MEDIA]
    if prompt.has_grid and needed:
        _continue_positions(model, arguments, prompt, marks)
    if not needed:  # From now on, what was taken on trust is known.
        store.past = replace(store.past, marks=prompt.marks[:, :kept].to(past.marks.device))


def _has_blocks(model: Any, arguments: Arguments, tokens: int) -> bool:
    """Whether some of the last tokens are an image's that see each other.

    After cached tokens, transformers 5.17 puts such a block in the wrong place.
    """
    config, types = model.config, arguments.get("token_type_ids")
    if getattr(config.get_text_config(decoder=True), "use_bidirectional_attention", None):
        types = arguments.get("mm_token_type_ids", types)
    return types is not None and bool(_marks.placeholder_ids(config) and types[:, -tokens:].any())


def _best_rows(prompt: _Prompt, marks: Tensor, real: Tensor) -> tuple[list[int], int]:
    """The cached row that each of the prompt's goes on from, and the tokens that all can keep."""
    rows, most = len(prompt.marks), min(marks.shape[1], prompt.marks.shape[1] - 1)
    marks, real = marks[:, :most], real[:, :most]  # The last token must run, to give its logits.
    if rows % len(marks) == 0:
        sources = [row * len(marks) // rows for row in range(rows)]
        kept = int(prompt.shared(slice(None), marks[sources], real[sources]).min())
        if kept == most or prompt.left_out:
            return sources, kept
    if prompt.left_out or (marks[..., TOKEN] == TRUSTED).any():
        return [0] * rows, 0  # Without the ids, rows can't be told apart.
    best = [prompt.shared(slice(row, row + 1), marks, real).max(0) for row in range(rows)]
    return [int(x.indices) for x in best], min(int(x.values) for x in best)


def _take_back(store: Rows, tokens: int) -> bool:
    """Whether every layer could."""
    if tokens > store.reach:
        return False
    try:
        if tokens:
            store.take_back(tokens)
    except FailedPreconditionError as problem:
        if problem.reason != "CANNOT_TRUNCATE":
            raise
        return False
    return True


def _continue_positions(
    model: Any, arguments: dict[str, Any], prompt: _Prompt, marks: Tensor
) -> None:
    """`generate` numbered the cached images' tokens as text. Go on from their true positions."""
    kept, positions = marks.shape[1], arguments["position_ids"].clone()
    last = prompt.real[:, :kept].cumsum(1).argmax(1, keepdim=True)
    cached = marks.take_along_dim(last[..., None], 1)
    if cached[..., CONTENT][cached[..., TOKEN] != _marks.EMBEDDING].any():  # Trusted, or an image.
        _refuse("The position that follows the cached tokens is unknown", prompt)
    shift = (cached[..., POSITION] - prompt.marks[..., POSITION].gather(1, last)).to(positions)
    positions[-3:] += shift
    arguments["position_ids"] = positions
    for module in model.modules():  # Where such a model keeps it, for passes without position_ids.
        if (deltas := vars(module).get("rope_deltas")) is not None:
            module.rope_deltas = deltas + shift[:: len(shift) // len(deltas)].to(deltas)


def _refuse(reason: str, prompt: _Prompt) -> NoReturn:
    lacks = "ids of the cached tokens" if prompt.left_out else "cached images or sounds"
    raise ValueError(
        f"{reason}. The {lacks} must go through the model again, but weren't passed. Pass the "
        "whole prompt, with all of its inputs."
    )


def _store_of(arguments: Arguments) -> Rows | None:
    """The store of the arguments' cache, if that is a ServerCache that holds tokens."""
    store = store_of(cache_of(arguments))
    return store if isinstance(store, Rows) and store.length else None


def _prefill(
    model: PreTrainedModel,
    prefill: Callable[..., Any],
    input_ids: Tensor,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    **options: Any,
) -> Any:
    store = store_of(cache_of(model_kwargs))
    if isinstance(store, Rows) and generation_config.use_cache is False:
        raise ValueError(
            "use_cache is off, so each pass would add the whole text to the cache again. Give "
            "`generate` use_cache=True."
        )
    if not isinstance(store, Rows) or not (store.length or store.block.keeps_prefixes):
        return prefill(input_ids, generation_config, model_kwargs, **options)
    store.check_user(model)
    if model.config.is_encoder_decoder:
        store.reset()
    else:
        arguments = {**model_kwargs, "input_ids": input_ids}
        given, mask = tokens_of(arguments), arguments.get("attention_mask")
        assert given is not None
        # `generate` drops a mask that hides nothing, and then notes its length.
        tokens = getattr(generation_config, "_mask_length", given.shape[1])
        tokens = tokens if mask is None else mask.shape[1]
        prompt = _Prompt(model, arguments, tokens, store.length)
        is_chunked = generation_config.prefill_chunk_size and "past_key_values" in arguments
        prompt.runs_whole = not prompt.left_out and bool(is_chunked or "cache_params" in arguments)
        _reuse(model, store, model_kwargs, prompt)
        store.forget_encoder()
    output = prefill(input_ids, generation_config, model_kwargs, **options)
    _keep(store)
    return output


def _reuse(model: Any, store: Rows, arguments: dict[str, Any], prompt: _Prompt) -> None:
    """Leaves the longest beginning of the prompt that the cache has, or the server has kept."""
    given = dict(arguments)
    if store.length:
        _go_back(model, store, arguments, prompt)
    may_skip = not (prompt.left_out or prompt.runs_whole or prompt.missing.any())
    if store.block.keeps_prefixes and may_skip and _prefixes.find(store, prompt.marks, prompt.real):
        arguments |= given
        _go_back(model, store, arguments, prompt)  # It knows which images must run again.


def _keep(store: Rows) -> None:
    if store.block.keeps_prefixes and store.length:
        store.recovering(lambda: _prefixes.keep(store))


def after_generating(arguments: Arguments) -> None:
    """No decoded token has been recorded or kept yet."""
    if store := _store_of(arguments):
        store.record()
        with contextlib.suppress(AttndError):  # The text has been generated all the same.
            _keep(store)


def _positions(
    model: PreTrainedModel, positions: Callable[..., Any], inputs: Tensor, arguments: Arguments
) -> Any:
    """With a filled cache in sight, Qwen-VL would reuse what it computed for its last prompt."""
    if _store_of(arguments) and arguments.get("attention_mask") is not None:
        arguments = {name: x for name, x in arguments.items() if x is not cache_of(arguments)}
    return positions(inputs, arguments)


def _drafter(model: PreTrainedModel, drafter: Callable[..., Any], **arguments: Any) -> Any:
    """Assisted decoding feeds the model the whole prompt, whatever its cache holds."""
    given = {**arguments["model_kwargs"], "input_ids": arguments["input_ids"]}
    if store := _store_of(given):
        store.check_user(model)
        if not model.config.is_encoder_decoder:
            tokens = getattr(
                arguments["generation_config"], "_mask_length", given["input_ids"].shape[1]
            )
            prompt = _Prompt(model, given, tokens, store.length)
            if prompt.left_out or (prompt.missing.any() and store.past.marks[..., CONTENT].any()):
                _refuse("Assisted decoding starts from an empty cache", prompt)
        store.reset()
    return drafter(**arguments)


def keep_cache(
    model: PreTrainedModel, prepare: Callable[..., Any], *args: Any, **arguments: Any
) -> Any:
    """Where its frequencies change, Phi-3 drops its cache and runs the whole text into another."""
    inputs, cache = prepare(*args, **arguments), cache_of(arguments)
    if isinstance(cache, StoreCache) and isinstance(cache.store, Rows) and cache_of(inputs) is None:
        if "next_sequence_length" in arguments:  # transformers 5.17 would run just the last token.
            inputs = prepare(*args, **arguments | {"next_sequence_length": None})
        given, mask = tokens_of(inputs), arguments.get("attention_mask")
        assert given is not None
        if given.shape[1] < (cache.store.length + 1 if mask is None else mask.shape[1]):
            raise ValueError(
                "The model starts its cache again at this length, but wasn't given the whole text."
            )
        cache.store.reset()
        inputs |= cache.as_kwargs()
    return inputs


HOOKS: dict[str, Callable[..., Any]] = {
    "_prefill": _prefill,
    "_prepare_position_ids_for_generation": _positions,
    "_get_candidate_generator": _drafter,
}
"""By the method of `GenerationMixin` that each wraps."""
