"""The libraries that attnd's kernels are timed against.

Each function makes a peer's inputs and returns what calls it once: its forward pass, or its
backward pass alone, from a forward pass that is not timed.
"""

from __future__ import annotations

import importlib.util
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Call = Callable[[], object]
Shape = tuple[int, int, int, int]


def median_ms(call: Call) -> float:
    """As do_bench, but a short call's time leaves out Python's, even on a slow host."""
    from triton.testing import do_bench

    median: float = do_bench(call, return_mode="median")
    if median > 0.5:
        return median
    flushed = torch.empty(256_000_000, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(30)]
    for start, end in events:
        for _ in range(10):  # Keeps the GPU busy until the call has been queued.
            flushed.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return min(median, statistics.median(start.elapsed_time(end) for start, end in events))


def _call(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    q: Shape,
    kv: Shape,
    backward: bool,
    device: str = "cuda",
    dtype: torch.dtype | None = None,
    value_dim: int | None = None,
) -> Call:
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    shapes = q, kv, (*kv[:3], value_dim or kv[3])
    inputs = [torch.randn(s, device=device, dtype=dtype, requires_grad=backward) for s in shapes]
    if not backward:
        return lambda: attend(*inputs)
    out = attend(*inputs)
    d_out = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, inputs, d_out, retain_graph=True)


def sdpa(
    backend: SDPBackend,
    q: Shape,
    kv: Shape,
    causal: bool,
    *,
    backward: bool,
    device: str = "cuda",
    dtype: torch.dtype | None = None,
    value_dim: int | None = None,
) -> Call:
    """PyTorch's attention on one of its backends, with contiguous head-major tensors."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            grouped = q.shape[1] != k.shape[1]
            return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)

    return _call(attend, q, kv, backward, device, dtype, value_dim)


def flex_neighborhood(shape: Shape, size: int, *, backward: bool) -> Call:
    """FlexAttention, compiled, with its block mask made beforehand."""
    import torch._functorch.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._functorch.config.donated_buffer = False  # Or its backward pass can run only once.

    def near(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query - key).abs() <= size // 2

    mask = create_block_mask(near, None, None, shape[2], shape[2], device="cuda")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = flex_attention(q, k, v, block_mask=mask)
        assert isinstance(out, Tensor)
        return out

    return _call(torch.compile(attend), shape, shape, backward)


def _load(path: Path) -> ModuleType:
    name = f"peer_{path.stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError(f"{path} is not a Python file.")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]


def light_forcing(kernel_file: Path, block: int, *, backward: bool) -> Call:
    """Light Forcing's selection and Triton attention, from its wan/modules/kernel.py."""
    upstream = _load(kernel_file)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        selection = upstream.get_sm_80_120_block_map(
            q.detach(), k.detach(), 0.12, block, block, keep_frames=6, keep_sink=1, keep_near=2
        )
        out: Tensor = upstream._attention.apply(q, k, v, *selection, block, block)
        return out

    return _call(attend, (1, 4608, 12, 128), (1, 32256, 12, 128), backward)


def fast_attn_kernels(bind_file: Path, shape: Shape, *, backward: bool) -> Call:
    """The Triton linear attention of fast-attn-kernels, from its attns/linear_bind.py."""
    return _call(_load(bind_file).linear_attention, shape, shape, backward)
