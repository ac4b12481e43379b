"""The products and the attention of Wan-1.3B, for a video of seven chunks at one pass each."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

import attnd

LAYERS, CHUNKS, FRAME_TOKENS, CHUNK_FRAMES, PROMPT_TOKENS = 30, 7, 1536, 3, 512
TOKENS, HEADS, DIM, MLP_WIDTH = CHUNK_FRAMES * FRAME_TOKENS, 12, 128, 8960
WIDTH = HEADS * DIM

Attend = Callable[[int, int, Tensor, Tensor, Tensor], Tensor]
"""Takes the layer, the chunk, q, k and v."""


def light_forcing() -> list[attnd.Operator]:
    """Its schedule, as examples/video.py explains it: a dense chunk, and then 12% of the blocks."""
    frames = [CHUNK_FRAMES * chunk for chunk in range(2, CHUNKS + 1)]
    slope = (0.12 - 0.02) * sum(frames) / sum(map(math.sqrt, frames))
    dense = attnd.Hierarchical(keep_ratio=1, sink_frames=1, near_frames=2)
    ratios = [0.02 + slope / math.sqrt(x) for x in frames]
    return [dense, *(dataclasses.replace(dense, keep_ratio=x) for x in ratios)]


class Wan:
    """One layer's weights serve all."""

    def __init__(self) -> None:
        def linear(inputs: int = WIDTH, outputs: int = WIDTH) -> nn.Linear:
            return nn.Linear(inputs, outputs, device="cuda", dtype=torch.bfloat16)

        self._qkv, self._out = linear(outputs=3 * WIDTH), linear()
        self._cross_q, self._cross_out = linear(), linear()
        self._up, self._down = linear(outputs=MLP_WIDTH), linear(inputs=MLP_WIDTH)
        self._prompt = _random(1, HEADS, PROMPT_TOKENS, DIM)

    def seconds(self, client: attnd.Client | None, *, sparse: bool) -> float:
        """Without a client, attention is cuDNN's, dense, over a cache that was made beforehand."""
        if client is None:
            return self._run(_local_attention())
        ops = light_forcing() if sparse else [attnd.Dense()] * CHUNKS
        spec = attnd.Layer(ops[0], dtype=torch.bfloat16, query_heads=HEADS, key_dim=DIM)
        with client.create_session([spec] * LAYERS) as session:
            return self._run(
                lambda layer, chunk, q, k, v: session.step(layer, q, k, v, op=ops[chunk]).out
            )

    def _run(self, attend: Attend) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for chunk in range(CHUNKS):
            x = _random(1, TOKENS, WIDTH)
            for layer in range(LAYERS):
                q, k, v = self._qkv(_norm(x)).view(1, TOKENS, 3, HEADS, DIM).unbind(2)
                x = x + self._out(attend(layer, chunk, q, k, v).reshape(x.shape))
                q = self._cross_q(_norm(x)).view(1, TOKENS, HEADS, DIM).transpose(1, 2)
                crossed = scaled_dot_product_attention(q, self._prompt, self._prompt)
                x = x + self._cross_out(crossed.transpose(1, 2).reshape(x.shape))
                x = x + self._down(gelu(self._up(_norm(x)), approximate="tanh"))
        torch.cuda.synchronize()
        return time.perf_counter() - start


def _local_attention() -> Attend:
    shape = (LAYERS, 2, 1, CHUNKS * TOKENS, HEADS, DIM)
    cache = torch.empty(shape, device="cuda", dtype=torch.bfloat16)

    def attend(layer: int, chunk: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = cache[layer, :, :, : (chunk + 1) * TOKENS]
        keys[:, -TOKENS:], values[:, -TOKENS:] = k, v
        q, k, v = (x.transpose(1, 2) for x in (q, keys, values))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v).transpose(1, 2)

    return attend


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _norm(x: Tensor) -> Tensor:
    return layer_norm(x, (WIDTH,))
