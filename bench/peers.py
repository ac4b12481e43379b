"""The libraries that attnd's kernels are timed against.

Each function makes a peer's inputs and returns what calls it once: its forward pass, or its
backward pass alone, from a forward pass that is not timed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Call = Callable[[], object]
Shape = tuple[int, int, int, int]

BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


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
    learned: Sequence[Tensor] = (),
) -> Call:
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    shapes = q, kv, (*kv[:3], value_dim or kv[3])
    inputs = [torch.randn(s, device=device, dtype=dtype, requires_grad=backward) for s in shapes]
    if not backward:
        return lambda: attend(*inputs)
    out = attend(*inputs)
    d_out = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, [*inputs, *learned], d_out, retain_graph=True)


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


@functools.cache
def _bias(heads: int, tokens: int) -> Tensor:
    return torch.randn(1, heads, tokens, tokens, device="cuda", dtype=torch.bfloat16)


def every_sdpa(
    q: Shape,
    kv: Shape,
    causal: bool,
    *,
    backward: bool,
    bias: bool = False,
    learned: bool = False,
    dropout_p: float = 0.0,
) -> list[Call]:
    """Each of PyTorch's backends that takes a bias for each head, or dropout."""
    mask = _bias(q[1], q[2]).detach().requires_grad_(learned and backward) if bias else None

    def on(backend: SDPBackend) -> Call:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                grouped = q.shape[1] != k.shape[1]
                return scaled_dot_product_attention(
                    q, k, v, mask, dropout_p, causal, enable_gqa=grouped
                )

        # This one takes no grouped heads.
        own_kv = (kv[0], q[1], *kv[2:]) if backend == SDPBackend.EFFICIENT_ATTENTION else kv
        call = _call(
            attend, q, own_kv, backward, learned=[mask] if learned and mask is not None else []
        )
        call()
        return call

    calls = []
    for backend in BACKENDS.values():
        with contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A backend that refuses warns too.
            calls.append(on(backend))
    if not calls:
        raise RuntimeError("None of PyTorch's backends takes this call.")
    return calls


def flex_alibi(q: Shape, kv: Shape, *, backward: bool) -> Call:
    """Causal FlexAttention with ALiBi, which no other backend has but as a whole bias."""
    slopes = torch.exp2(-8 * torch.arange(1, q[1] + 1, device="cuda") / q[1])

    def earlier(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query >= key

    def alibi(score: Tensor, _batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + slopes[head] * (key - query)

    return _flex(q, kv, earlier, alibi, backward)


def flex_neighborhood(shape: Shape, size: int, *, backward: bool) -> Call:
    def near(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query - key).abs() <= size // 2

    return _flex(shape, shape, near, None, backward)


def _flex(
    q: Shape,
    kv: Shape,
    sees: Callable[..., Tensor],
    score_mod: Callable[..., Tensor] | None,
    backward: bool,
) -> Call:
    """FlexAttention, compiled, with its block mask made beforehand."""
    import torch._functorch.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._functorch.config.donated_buffer = False  # Or its backward pass can run only once.
    mask = create_block_mask(sees, None, None, q[2], kv[2], device="cuda")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = flex_attention(q, k, v, score_mod, mask, enable_gqa=q.shape[1] != k.shape[1])
        assert isinstance(out, Tensor)
        return out

    return _call(torch.compile(attend, dynamic=False), q, kv, backward)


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
