"""How a call meets PyTorch's modes: autograd, autocast and torch.compile.

As in `_arrays`, PyTorch is never imported here.
"""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from attnd._core._arrays import is_torch

_P = ParamSpec("_P")
_T = TypeVar("_T")

# The inputs that share a type. Gates and states keep theirs, which is often wider on purpose.
_CAST = ("q", "k", "v", "gate", "d_out")

STREAM_ORDERED = contextvars.ContextVar("attnd_stream_ordered", default=False)
"""Whether a call may return once its results' copies are queued on the current CUDA stream."""


def stream_ordered(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a model's layer, which uses its calls' results on the stream that it made them on."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        context = contextvars.copy_context()
        context.run(STREAM_ORDERED.set, True)
        return context.run(function, *args, **kwargs)

    return call


def untraced(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes it a graph break, so that torch.compile doesn't follow it into sockets and NumPy."""
    disabled: Callable[_P, _T] | None = None

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        _check_not_recorded()
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        nonlocal disabled
        if disabled is None:
            # The compiler takes a second to import, and until then nothing is being compiled.
            if "torch._dynamo" not in sys.modules:
                return checked(*args, **kwargs)
            disabled = sys.modules["torch"].compiler.disable(checked)
        return disabled(*args, **kwargs)

    return call


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller, and can keep a call out of its CUDA graphs."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and torch.compiler.is_dynamo_compiling()
        and hasattr(torch.Tag, "cudagraph_unsafe")
    )


def _check_not_recorded() -> None:
    """These tracers have no graph breaks. Their graph would return unwritten memory."""
    jit, fx = sys.modules.get("torch.jit"), sys.modules.get("torch.fx.experimental.proxy_tensor")
    # Another thread may be half way through importing either.
    is_tracing = getattr(jit, "is_tracing", None)
    proxy_mode = getattr(fx, "get_innermost_proxy_mode", None)
    if (is_tracing and is_tracing()) or (proxy_mode and proxy_mode()):
        raise NotImplementedError(
            "A call to attnd can't be recorded by torch.jit.trace, make_fx or torch.export. Trace "
            "the parts around it, or use torch.compile."
        )


def needs_autograd(inputs: Iterable[object]) -> bool:
    """Also for a forward-mode tangent, so that autograd refuses it and it isn't lost."""
    if not (tensors := [x for x in inputs if is_torch(x)]):
        return False
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    return any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def autocast(inputs: dict[str, Any]) -> dict[str, Any]:
    """Under autocast, a call's inputs as PyTorch's own attention would cast them."""
    if not all(is_torch(inputs[name]) for name in "qkv"):
        return inputs
    torch, device = sys.modules["torch"], inputs["q"].device.type
    # torch.compile may not be able to trace the question.
    is_available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    if not (is_available and torch.is_autocast_enabled(device)):
        return inputs
    dtype, floats = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
    return {
        name: x.to(dtype) if name in _CAST and is_torch(x) and x.dtype in floats else x
        for name, x in inputs.items()
    }
