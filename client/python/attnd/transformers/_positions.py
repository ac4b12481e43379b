"""The positions of rows that come and go, which each must have as it would alone."""

from __future__ import annotations

import inspect

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnd.transformers import _marks, _rotary
from attnd.transformers._past import Past
from attnd.transformers._refusal import refuse


class Positioning:
    """How a model numbers its tokens."""

    def __init__(self, model: PreTrainedModel, has_softmax: bool) -> None:
        self._model, self._config = model, model.config.get_text_config(decoder=True)
        modules = list(model.modules())
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        has_offset = any(hasattr(x, "create_position_ids_from_input_ids") for x in modules)
        self._is_free = not has_softmax or (takes_positions and not has_offset)
        self._is_free &= not model.config.is_encoder_decoder
        self.is_marked = not has_offset
        """Whether tokens with the same marks had the same positions, given or not."""
        self._has_grid = any(hasattr(x, "rope_deltas") for x in modules)

    def is_independent(self, columns: int) -> bool:
        """Whether a row of a batch that is so wide gets what it would alone."""
        config = self._config
        is_tuned = (
            getattr(config, "attn_temperature_tuning", False) and columns >= config.floor_scale
        )
        is_rotated_alike = _rotary.stage(config, columns) == _rotary.stage(config, 1)
        return self._is_free and is_rotated_alike and not is_tuned

    def check_independent(self, columns: int) -> None:
        name = type(self._model).__name__
        if not self._is_free:
            refuse(f"rows of their own lengths in {name}, which numbers its tokens by itself")
        if not self.is_independent(columns):
            raise ValueError(
                f"In a batch of {columns} tokens, what {name} computes for a row depends on the "
                "longest. Give so long a text a cache of its own, and use `generate`."
            )

    def following(self, past: Past, ids: Tensor) -> Tensor:
        """The positions of these [rows, tokens] ids, each row going on from its last real token."""
        placeholders = _marks.placeholder_ids(self._model.config).values()
        if self._has_grid and any((ids == x).any() for x in placeholders):
            refuse("inputs_for an image in this model", "Pass that prompt with as_kwargs().")
        steps = torch.arange(ids.shape[1], device=ids.device)
        if not past.real.shape[1]:
            return steps.expand(ids.shape)
        counts, last = (x[:, None].to(ids.device) for x in past.real.cumsum(1).max(1))
        marked = past.marks[..., _marks.POSITION].to(ids.device).gather(1, last)
        return torch.where((marked >= 0) & (counts > 0), marked + 1, counts) + steps
