"""Rotary embeddings whose frequencies follow the text's length, as in Phi-3's `longrope`."""

from __future__ import annotations

from typing import Any


def follows_length(config: Any) -> bool:
    return bool(_varying(config))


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
