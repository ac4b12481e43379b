"""Finds the documents that are packed into a row, by their positions or their offsets."""

from __future__ import annotations

import torch
from torch import Tensor

from attnd.transformers._pass import Arguments, tokens_of
from attnd.transformers._refusal import refuse

OFFSETS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"})
"""What a collator may add to describe its documents. No layer needs them once they are read."""


def find_documents(arguments: Arguments) -> Tensor | None:
    """[rows, tokens]: each token's document, from 0 in each row. None if no row has a second."""
    given, mask = tokens_of(arguments), arguments.get("attention_mask")
    positions, numbers = arguments.get("position_ids"), arguments.get("seq_idx")
    offsets = _offsets(arguments)
    if given is None or (offsets is None and given.shape[1] == 1):
        return None
    if positions is None and numbers is None and offsets is None:
        return None
    rows, tokens = given.shape[:2]
    real = torch.ones(rows, tokens, dtype=torch.bool, device="cpu")
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask[:, -tokens:].shape != real.shape:
            return None  # An outer model has made masks of it, or else it will be refused.
        real = mask[:, -tokens:].cpu().bool()

    begins = torch.zeros_like(real)
    if isinstance(positions, Tensor):
        begins |= _restarts(positions.cpu(), real, has_mask=mask is not None)
    if isinstance(numbers, Tensor):
        begins[:, 1:] |= numbers.cpu().diff() != 0
    if offsets is not None:
        _check_offsets(offsets, real)
        # What follows the last offset is padding, which is kept apart like one more document.
        begins.view(-1)[offsets[offsets < real.numel()]] = True
    begins[:, 0] = False
    return begins.cumsum(1) if begins.any() else None


def _restarts(positions: Tensor, real: Tensor, has_mask: bool) -> Tensor:
    """The tokens at which the positions start again. Those of padding mean nothing."""
    if positions.ndim == 3 and len(positions) == 3:
        # Time, row and column. Within an image they go back and forth, but never all to 0.
        return (positions == 0).all(0) & real & (real.cumsum(1) > 1)
    if positions.ndim == 3:  # The text's own positions come first.
        positions = positions[0]
    positions = torch.atleast_2d(positions)
    if positions.shape not in (real.shape, (1, real.shape[1])):
        return torch.zeros_like(real)
    least = positions.where(real, positions.max()).amin(1, keepdim=True)
    restarts = (positions == least) & real & (real.cumsum(1) > 1)
    if not has_mask:
        restarts[:, 1:] |= positions.diff() < 0
    return restarts


def _offsets(arguments: Arguments) -> Tensor | None:
    given = (arguments.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    both = [torch.as_tensor(x, device="cpu").long() for x in given if x is not None]
    if both and not both[0].equal(both[-1]):
        refuse("a cu_seq_lens_k that differs from cu_seq_lens_q")
    return both[0].flatten() if both else None


def _check_offsets(offsets: Tensor, real: Tensor) -> None:
    if not len(offsets) or offsets[0] or (offsets.diff() < 0).any() or offsets[-1] > real.numel():
        raise ValueError(
            f"cu_seq_lens_q is {offsets.tolist()}, but must rise from 0 to at most the batch's "
            f"{real.numel()} tokens."
        )
    if offsets[-1] == real.sum() and not real.flatten()[: offsets[-1]].all():
        raise ValueError(
            "cu_seq_lens_q seems to leave out the tokens that attention_mask hides. Count them "
            "too, or take them out of the batch."
        )
