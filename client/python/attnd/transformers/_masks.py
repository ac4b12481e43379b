"""Masks as the server takes them: with padding left out, each query sees one span of keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from attnd.transformers._pass import current_documents
from attnd.transformers._refusal import refuse

_QUERIES_AT_ONCE = 256  # Bounds the memory for spelling out a mask.
_REAL = torch.ones((), dtype=torch.bool, device="cpu")

REPEATS = (
    "A pass only appends to the cache: call its crop() or reset() first, or use `generate`, with "
    "use_cache=True."
)


@dataclass(frozen=True, eq=False)
class Mask:
    """What a model passes to its layers in place of a mask tensor. Its tensors are on the CPU."""

    real: Tensor
    """bool [rows, keys]: which keys are not padding."""
    queries: int
    past: int
    """The number of keys before the first query's own."""
    window: int
    """The size of the model's sliding window or chunk, or 0."""
    has_blind: bool = False
    """Whether some query sees no key, as padding on the left doesn't."""
    _spans: Tensor | None = None
    """None if each row has one real query, which sees all the real keys."""
    _irregular: dict[int, Tensor] = field(default_factory=dict)

    @property
    def spans(self) -> Tensor:
        """[rows, queries, 2]: the start and end of what a query sees, counting real keys only."""
        return _causal(self.real.sum(1, keepdim=True), 0) if self._spans is None else self._spans

    @property
    def new(self) -> Tensor:
        """bool [rows, queries]: which queries are not padding."""
        return self.real[:, self.past : self.past + self.queries]

    @property
    def blind(self) -> Tensor:
        """bool [rows, queries]: which queries see no key."""
        return self.spans[..., 0] == self.spans[..., 1]

    def irregular(self, window: int) -> Tensor:
        """bool [rows, queries]: which see other keys than a causal step would show them."""
        if window not in self._irregular:
            ends = self.real[:, : self.past].sum(1, keepdim=True) + self.new.cumsum(1)
            differ = (self.spans != _causal(ends, window)).any(2)
            self._irregular[window] = torch.where(self.new, differ, ~self.blind)
        return self._irregular[window]

    def only_appends(self, window: int) -> bool:
        """Whether every query is real, and sees just what a causal step would show it."""
        if self._spans is None and not window:
            return True
        has_no_others = self.real.shape[1] == self.past + self.queries
        return has_no_others and bool(self.new.all()) and not self.irregular(window).any()

    def looks_ahead(self) -> Tensor:
        """bool [rows, queries]: which see a later token, as those of an image may."""
        ends = self.real[:, : self.past].sum(1, keepdim=True) + self.new.cumsum(1)
        return self.spans[..., 1] > ends

    def is_causal(self) -> bool:
        return not self.irregular(self.window).any()

    def additive(self, device: torch.device) -> Tensor:
        """As eager attention has it, float32 [rows, 1, queries, keys]."""
        real, spans = self.real[:, None].to(device), self.spans.to(device)
        before = real.cumsum(2) - 1
        seen = real & (before >= spans[..., :1]) & (before < spans[..., 1:])
        return torch.where(seen, 0.0, torch.finfo(torch.float32).min)[:, None]

    def fill_blind(self, out: Tensor, mean: Tensor) -> Tensor:
        """In eager attention, a query that sees no key weighs them all equally, masked ones too.

        `mean` is that of the values, [rows, kv heads, dim].
        """
        mean = mean.repeat_interleave(out.shape[2] // mean.shape[1], 1)[:, None].to(out.dtype)
        return torch.where(self.blind.to(out.device)[..., None, None], mean, out)

    def __getitem__(self, index: Any) -> Mask | LastQueries:
        """Only `[:, :, -n:, :]`, as Gemma 4 has for layers whose other results aren't needed."""
        every = slice(None)
        start = (
            getattr(index[2], "start", None) if type(index) is tuple and len(index) == 4 else None
        )
        if (
            type(start) is not int
            or start > 0
            or index != (every, every, slice(start, None), every)
        ):
            self.__add__(index)
        return LastQueries(self, -start) if 0 < -start < self.queries else self

    def __add__(self, other: object) -> NoReturn:
        refuse("a model that reads its mask's elements")

    __radd__ = __add__

    def __getattr__(self, name: str) -> NoReturn:
        way_out = " If that is for a static cache, pass cache_implementation=None."
        raise _NotATensorError(
            f"attnd.transformers doesn't support a model that reads its mask's `{name}`."
            + (way_out if name == "ndim" else "")
        )


class LastQueries(NamedTuple):
    """A mask for only so many of its last queries."""

    mask: Mask
    queries: int


class _NotATensorError(NotImplementedError, AttributeError):
    """A refusal, to which `hasattr` still answers no."""


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **options: Any,
) -> Mask:
    """Takes what transformers gives to any mask function."""
    q_offset, window = int(q_offset), local_size or 0
    keys = kv_offset + kv_length
    real = real_keys(attention_mask, batch_size, keys, q_offset + q_length)[:, kv_offset:]
    past, documents = q_offset - kv_offset, current_documents()
    is_decoding = q_length == kv_length - past == 1 and mask_function is causal_mask_function
    if (
        is_decoding
        and not window
        and documents is None
        and (_has_no_padding(real) or real[:, past].all())
    ):
        return Mask(real, 1, past, 0)
    real_before = torch.nn.functional.pad(real.cumsum(1), (1, 0))
    positions = torch.arange(q_offset, q_offset + q_length, device="cpu")
    columns = _causal(positions + 1, window)

    # The flag promises a causal mask, a window or chunks. Only chunks hide a window's start.
    device = options.get("device", "cpu")
    if allow_is_causal_skip and _sees(mask_function, batch_size, positions, columns[:, 0], device):
        spans = real_before[:, (columns - kv_offset).clamp(min=0)]
    else:
        options |= {"mask_function": mask_function, "attention_mask": attention_mask}
        options |= {"batch_size": batch_size, "kv_length": kv_length, "kv_offset": kv_offset}
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        pieces: Any = (
            sdpa_mask(q_length=len(some), q_offset=int(some[0]), **options)
            for some in positions.split(_QUERIES_AT_ONCE)
        )
        spans = torch.cat([_spans(piece[:, 0], real_before) for piece in pieces], 1)
    if documents is not None:
        spans = _within(documents, spans, real_before)
    return Mask(real, q_length, past, window, bool((spans.diff() == 0).any()), spans)


def begins_with(mask: Mask, real: Tensor) -> bool:
    """Whether the keys before the mask's queries have this padding."""
    if _has_no_padding(mask.real) and _has_no_padding(real):
        return real.shape == (len(mask.real), mask.past)
    return np.array_equal(mask.real.numpy()[:, : mask.past], real.numpy())  # On one thread.


def _has_no_padding(real: Tensor) -> bool:
    """True only if `real_keys` has found so already. It reads no element."""
    return real.data_ptr() == _REAL.data_ptr()


def _within(documents: Tensor, spans: Tensor, real_before: Tensor) -> Tensor:
    """Cuts each query's span down to its own document."""
    if documents.shape != spans.shape[:2] or documents.shape != real_before[:, 1:].shape:
        refuse("packed documents in a model that attends over other tokens than it is given")
    bounds = (torch.searchsorted(documents, documents, right=x) for x in (False, True))
    first, end = (real_before.gather(1, x)[..., None] for x in bounds)
    return spans.clamp(first, end)


def _sees(
    mask_function: Callable[..., Any], rows: int, queries: Tensor, keys: Tensor, device: Any
) -> bool:
    """Whether each query sees its key, in every row. The function may hold tensors on `device`."""
    if mask_function is causal_mask_function:
        return True
    each = torch.arange(rows, device=device)[:, None]
    return bool(mask_function(each, each[0], queries.to(device), keys.to(device)).all())


def real_keys(attention_mask: Tensor | None, rows: int, keys: int, tokens: int) -> Tensor:
    """A static cache has more `keys` than there are `tokens` so far."""
    if attention_mask is None or (attention_mask.shape == (rows, keys) and attention_mask.all()):
        return _REAL.expand(rows, keys)
    needed = min(keys, tokens)
    if attention_mask[:, :needed].shape != (rows, needed):
        raise ValueError(
            f"attention_mask is {list(attention_mask.shape)}, but must be [{rows}, {needed}]: "
            f"a column for each cached token, and then for each new one. {REPEATS}"
        )
    # PyTorch would wake all its threads to narrow a large mask on the CPU, and they slow this one.
    real = attention_mask[:, :keys].bool().to("cpu", copy=True)
    return real if (lack := keys - real.shape[1]) == 0 else torch.nn.functional.pad(real, (0, lack))


def _causal(ends: Tensor, window: int) -> Tensor:
    starts = (ends - window).clamp(min=0) if window else torch.zeros_like(ends)
    return torch.stack([starts, ends], -1)


def _spans(seen: Tensor, real_before: Tensor) -> Tensor:
    """Each query's span of keys in a bool [rows, queries, keys] mask, which must hide padding."""
    seen, counts = seen.byte(), seen.sum(2).cpu()
    starts = real_before.gather(1, seen.argmax(2).cpu())
    ends = real_before.gather(1, seen.shape[2] - seen.flip(2).argmax(2).cpu())
    if ((ends - starts != counts) & (counts > 0)).any():
        refuse("a mask under which a token sees several separate spans of tokens")
    return torch.stack([starts, starts + counts], 2)
