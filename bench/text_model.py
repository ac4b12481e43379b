"""Llama-8B in transformers, which generates with its default cache and SDPA, or through attnd."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

import attnd
from attnd.transformers import ServerCache

WARMUP_TOKENS, TIMED_TOKENS = 4, 12
MOST_MLP_TOKENS = 32768


class Generation(NamedTuple):
    rate: float
    """Tokens a second, over all rows, at the median time from one token to the next."""
    first_token_seconds: float


class Llama:
    def __init__(self) -> None:
        sizes: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336}
        sizes |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
        config = LlamaConfig(vocab_size=32000, max_position_embeddings=65536, **sizes)
        with torch.device("cuda"):
            self._model: Any = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).eval()
        for layer in self._model.model.layers:
            layer.mlp.forward = _in_pieces(layer.mlp.forward)

    def generate(self, client: attnd.Client | None, rows: int, prompt: int) -> Generation:
        ids, stamps = torch.randint(3, 32000, (rows, prompt), device="cuda"), []

        def stamp(_: Tensor, scores: Tensor) -> Tensor:
            torch.cuda.synchronize()
            stamps.append(time.perf_counter())
            return scores

        tokens = WARMUP_TOKENS + TIMED_TOKENS
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "logits_processor": [stamp]}
        with contextlib.ExitStack() as stack:
            if client:
                options |= stack.enter_context(ServerCache(client, self._model)).as_kwargs()
            else:  # The fastest here, since cuDNN plans again for each new length.
                stack.enter_context(sdpa_kernel(SDPBackend.FLASH_ATTENTION))
            mask = torch.ones_like(ids)
            torch.cuda.synchronize()
            start = time.perf_counter()
            self._model.generate(ids, attention_mask=mask, pad_token_id=0, **options)
        gaps = [end - begin for begin, end in itertools.pairwise(stamps[WARMUP_TOKENS - 1 :])]
        return Generation(rows / statistics.median(gaps), stamps[0] - start)


def _in_pieces(mlp: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """So that the longest prompts' activations fit an 80 GB card beside their cache."""

    def forward(x: Tensor) -> Tensor:
        if x.numel() <= MOST_MLP_TOKENS * x.shape[-1]:
            return mlp(x)
        return torch.stack([mlp(row) for row in x])

    return forward
