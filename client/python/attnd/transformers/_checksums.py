"""64-bit checksums of tensors, computed on their own device with no wait for it.

They tell honest inputs apart, and are no defence against crafted ones. Sessions' records hold them,
so their formulas must not change.
"""

from __future__ import annotations

import functools
import hashlib
import math

import numpy as np
import torch
from torch import Tensor

_BLOCK = 4096
_BLOCKS_AT_ONCE = 1024  # Bounds the memory for the products.
_WORDS = {1: torch.uint8, 2: torch.int16}


def checksums(x: Tensor) -> Tensor:
    """One for the bits of each [..., :]. It is int64, and never 0."""
    if not x.numel():
        return torch.ones(x.shape[:-1], dtype=torch.long, device=x.device)
    words = x.detach().reshape(-1).contiguous().view(_WORDS.get(x.element_size(), torch.int32))
    words = words.view(x.shape[:-1].numel(), -1)
    width = words.shape[1]
    if width > _BLOCK:
        blocks, rest = words.split([width - width % _BLOCK, width % _BLOCK], 1)
        sums = [checksums(blocks.unflatten(1, (-1, _BLOCK))), checksums(rest)[:, None]]
        return checksums(torch.cat(sums, 1)).view(x.shape[:-1])
    factors = _factors(x.device)[:width]
    sums = [(some * factors).sum(1) for some in words.split(_BLOCKS_AT_ONCE)]
    return (torch.cat(sums) | 1).view(x.shape[:-1])


def grid_sums(x: Tensor) -> list[Tensor]:
    """Flat int64 tensors that follow its bits, for two reads of it and no products.

    Its words are laid out in a square, and summed along each side. An edit would have to cancel
    out in every row and column that it touches.
    """
    data = x.detach().contiguous().view(-1)
    data = data.as_strided(data.shape, (1,)).view(torch.uint8)  # One element may have any stride.
    if data.storage_offset() % 8:
        data = data.clone()
    side = math.isqrt(len(data) // 8)
    width = len(data) // 8 // max(1, side)
    square, rest = data.split([8 * side * width, len(data) - 8 * side * width])
    sums = [rest.long()] if len(rest) else []
    if side:
        words = square.view(torch.int64).view(side, width)
        sums += [words.sum(0), words.sum(1)]
    return sums


@functools.cache
def _factors(device: torch.device) -> Tensor:
    stream = hashlib.shake_128(b"attnd").digest(8 * _BLOCK)
    return torch.from_numpy(np.frombuffer(stream, "<i8") | 1).to(device)
