"""Rotary embeddings whose frequencies follow the text's length, as in Phi-3's `longrope`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def follows_length(config: Any) -> bool:
    return bool(_varying(config))


def frequencies(model: Any) -> list[Tensor]:
    """The buffers that hold them, but for those that a pass rewrites."""
    is_rewritten = follows_length(model.config.get_text_config(decoder=True))
    ending = "original_inv_freq" if is_rewritten else "inv_freq"
    return [x for name, x in model.named_buffers(remove_duplicate=False) if name.endswith(ending)]


def distinct(buffers: list[Tensor]) -> Tensor:
    """Their values on the CPU, each once. Versions of transformers differ in how they hold them."""
    values = [x.cpu().float().flatten() for x in buffers]
    return torch.cat(values).unique() if values else torch.zeros(0, device="cpu").float()


def are_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two results of `distinct` differ by no more than two machines' float32 does."""
    is_close = torch.isclose(ours[:, None], theirs, rtol=1e-5, atol=0)
    return bool(is_close.any(0).all() and is_close.any(1).all())


def stage(config: Any, tokens: int) -> list[int]:
    """Passes that end at two lengths rotate a token alike if this is equal for both."""
    longest = getattr(config, "max_position_embeddings", 0)
    return [
        tokens > x["original_max_position_embeddings"]
        if x["rope_type"] == "longrope"
        else max(tokens, longest)
        for x in _varying(config)
    ]


def _varying(config: Any) -> list[dict[str, Any]]:
    """A config has one set of parameters, or one for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    sets = (x for x in (given, *given.values()) if isinstance(x, dict))
    return [x for x in sets if x.get("rope_type") in ("dynamic", "longrope")]
