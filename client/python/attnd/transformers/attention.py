"""A model's attention as stateless calls, for training and other passes that keep nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from torch.nn import Module
from typing_extensions import Self

from attnd.client import Client
from attnd.times import StageTimes
from attnd.transformers._binding import bind, unwrap
from attnd.transformers._patches import patches
from attnd.transformers._remote import Remote


class ServerAttention:
    """Inside its `with` block the model attends through the server, forward and backward.

    `paths` counts the forward calls that took each path.

    Args:
        on_step: Is called with the times of every forward call.
    """

    def __init__(
        self,
        client: Client,
        model: Module,
        *,
        on_step: Callable[[StageTimes], object] | None = None,
    ) -> None:
        self._model, self._remote = unwrap(model), Remote(client, on_step, has_cache=False)
        self._blocks: list[contextlib.AbstractContextManager[None]] = []
        self.paths = self._remote.paths

    def __enter__(self) -> Self:
        block = bind(self._model, self._remote, patches)
        block.__enter__()
        self._blocks.append(block)
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().__exit__(None, None, None)
