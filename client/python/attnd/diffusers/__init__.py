"""Moves the attention of a Hugging Face diffusers pipeline to attnd.

    with ServerAttention(attnd.connect(), pipeline):
        images = pipeline("a lighthouse").images

Projections, norms and rotation run where they did, and so do the text encoders and the autoencoder.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName
from typing_extensions import Self

from attnd.client import Client
from attnd.diffusers._layer import Choice, Layer, check_operator
from attnd.operators import Operator
from attnd.paths import Path

__all__ = ["ServerAttention"]


class ServerAttention:
    """Takes over the attention layers until `close`, or the end of a `with` block.

    A block raises RuntimeError as it ends if no layer reached attnd, or none used a given `op`.

    Args:
        pipeline: A `DiffusionPipeline`, or one of its models.
        op: The operator of self-attention, by default dense. A function may choose it for each
            call, from the layer's name and its number of tokens. None leaves that call dense.
    """

    def __init__(self, client: Client, pipeline: Any, op: Choice = None) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client is {client!r}, not what attnd.connect returns.")
        if isinstance(op, type) or not callable(op):
            check_operator(op)
        self.paths: Counter[Path] = Counter()
        """How many calls took each path, outside compiled graphs."""
        self._op = op
        self._layers = [Layer(*x, client, op, self.paths) for x in _find_attention(pipeline)]
        if not self._layers:
            raise TypeError(
                f"The {type(pipeline).__name__} has no attention layer with a processor. Pass a "
                "pipeline of diffusers, or its transformer or UNet."
            )
        # Any other backend of diffusers, such as FlashAttention's, would pass attnd by.
        processors = (layer.module.processor for layer in self._layers)
        self._backends = [
            (x, x._attention_backend) for x in processors if hasattr(x, "_attention_backend")
        ]
        for processor, _ in self._backends:
            processor._attention_backend = AttentionBackendName.NATIVE
        for layer in self._layers:
            layer.take_over()

    @property
    def operators(self) -> dict[str, Operator]:
        """Each layer that has reached attnd, with the last operator that it was given, or Dense."""
        return {x.name: x.operator for x in self._layers if x.has_reached}

    def close(self) -> None:
        """Gives the layers their own attention back."""
        for layer in self._layers:
            layer.give_back()
        while self._backends:
            processor, backend = self._backends.pop()
            processor._attention_backend = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self.close()
        if exception is not None:
            return
        if not self.operators:
            raise RuntimeError(
                "No layer reached attnd in this block. Run the pipeline inside it, with attention "
                "processors that call PyTorch's scaled_dot_product_attention, as the default ones "
                "do, and not xFormers' or sliced ones."
            )
        if isinstance(self._op, Operator) and not any(x.chosen for x in self._layers):
            raise RuntimeError(
                f"No layer used {self._op} in this block: only cross-attention reached attnd."
            )


def _find_attention(pipeline: Any) -> Iterator[tuple[str, Any]]:
    """A model that two components share comes once."""
    models = {"": pipeline} if isinstance(pipeline, torch.nn.Module) else _denoisers(pipeline)
    seen: set[torch.nn.Module] = set()
    for prefix, model in models.items():
        for name, module in model.named_modules(seen, prefix):
            # The wrapper that torch.compile makes lends its module's attributes, but has none.
            if "processor" in vars(module) or "processor" in module._modules:
                yield name.replace("_orig_mod.", ""), module


def _denoisers(pipeline: Any) -> dict[str, torch.nn.Module]:
    return {
        name: x
        for name, x in getattr(pipeline, "components", {}).items()
        if isinstance(x, torch.nn.Module) and not (hasattr(x, "encode") and hasattr(x, "decode"))
    }
