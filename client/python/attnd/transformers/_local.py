"""The part of a model's past that attnd has no layer for, such as Mamba-1's state or an indexer's.

It stays in a cache of transformers' own, which layers change in place. So it can follow the rows
as they are picked and copied, but it can't go back, and a pass that fails leaves it unusable.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from attnd.transformers._pass import PASS

METHODS = frozenset(
    {"has_previous_state", "get_conv_state", "update_conv_state", "increase_count"}
    | {"get_recurrent_state", "update_recurrent_state"}
    | {"get_compression_tail", "update_compressed_states"}
)
"""The methods of a cache by which layers reach a past that stays in this process."""


class LocalPast:
    def __init__(self, config: Any) -> None:
        self._config, self.cache = config, DynamicCache(config=config)
        self._open_pass: object = None

    def enter(self, is_empty: bool) -> None:
        """Before each use of either part of the past, by the pass under way."""
        this = current.outer if (current := PASS.get()) else None
        if self._open_pass is not None and self._open_pass is not this:
            if not is_empty:
                raise ValueError(
                    "A pass failed half way, and the layers whose past stays with this model "
                    "can't go back. Call the cache's reset(), and pass the whole text."
                )
            self.cache = DynamicCache(config=self._config)
        self._open_pass = this

    def finish(self) -> None:
        self._open_pass = None

    def select(self, rows: Sequence[int]) -> None:
        self.cache.reorder_cache(torch.tensor(rows))  # type: ignore[arg-type]
