"""The libraries that attnd's kernels are timed against."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Call = Callable[[], object]

DIM = 128


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, DIM, device="cuda", dtype=torch.bfloat16)


def cudnn(batch: int, queries: int, keys: int, heads: int, kv_heads: int, *, causal: bool) -> Call:
    """PyTorch's attention on cuDNN, with contiguous head-major tensors."""
    q = _normal(batch, heads, queries)
    k, v = _normal(batch, kv_heads, keys), _normal(batch, kv_heads, keys)

    def call() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=heads != kv_heads
            )

    return call


def _load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("light_forcing_kernel", path)
    if spec is None or spec.loader is None:
        raise SystemExit(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def light_forcing(kernel_file: Path, block: int) -> Call:
    """Light Forcing's selection and Triton attention, from its wan/modules/kernel.py."""
    upstream = _load(kernel_file)
    q, k, v = _normal(1, 4608, 12), _normal(1, 32256, 12), _normal(1, 32256, 12)

    def call() -> object:
        selection = upstream.get_sm_80_120_block_map(
            q, k, 0.12, block, block, keep_frames=6, keep_sink=1, keep_near=2
        )
        return upstream._attention.apply(q, k, v, *selection, block, block)

    return call
