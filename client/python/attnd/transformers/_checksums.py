"""64-bit checksums of tensors, computed on their own device with no wait for it.

They tell honest inputs apart, and are no defence against crafted ones. Saved caches hold them, so
the formula must not change.
"""

from __future__ import annotations

import functools
import hashlib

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


@functools.cache
def _factors(device: torch.device) -> Tensor:
    stream = hashlib.shake_128(b"attnd").digest(8 * _BLOCK)
    return torch.from_numpy(np.frombuffer(stream, "<i8") | 1).to(device)
