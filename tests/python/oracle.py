"""Attention in float64, and how far from it a result may be."""

import math

import torch

TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
LSE_SHARE = 0.1


def qkv(queries, keys=None, *, batch=1, heads=4, kv_heads=2, dim=64, dtype=torch.float32):
    shapes = [(queries, heads)] + 2 * [(queries if keys is None else keys, kv_heads)]
    return [torch.randn(batch, *shape, dim).to(dtype) for shape in shapes]


def causal(queries, keys, window=0, sinks=0):
    """Which keys each query sees, when the queries are the last tokens."""
    key = torch.arange(keys)
    age = torch.arange(keys - queries, keys)[:, None] - key
    return (age >= 0) & ((age < (window or keys)) | (key < sinks))


def attention(q, k, v, visible=None, *, scale=None, softcap=0, bias=0):
    """out and lse. `visible` broadcasts to [batch, heads, queries, keys]; None is causal."""
    if visible is None:
        visible = causal(q.shape[1], k.shape[1])
    source = torch.arange(q.shape[2]) * k.shape[2] // q.shape[2]
    q, k, v = (x.double().transpose(1, 2) for x in (q, k[:, :, source], v[:, :, source]))
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = torch.where(visible, scores + bias, -math.inf)
    return (scores.softmax(3) @ v).transpose(1, 2), scores.logsumexp(3).transpose(1, 2)


def scan(q, k, v, g=None, beta=None, initial_state=None):
    """out and state of GatedLinear, or with `beta` of DeltaRule."""
    q, k = (x.double().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state = 0 * k[:, 0, :, :, None] * v[:, 0, :, None] if initial_state is None else initial_state
    rows = []
    for t in range(v.shape[1]):
        key, value = k[:, t, :, :, None], v[:, t, :, None].double()
        if g is not None:
            state = state * g[:, t].double().exp().view(*key.shape[:2], -1, 1)
        if beta is not None:
            value = beta[:, t, :, None, None] * (value - (key * state).sum(2, keepdim=True))
        state = state + key * value
        rows.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(rows, 1) * q.shape[3] ** -0.5, state


def error(got, want):
    """The larger of the relative RMS error, and half the worst error over the largest value."""
    assert got.shape == want.shape
    assert got.isfinite().all()
    difference = got.double() - want
    return max(
        difference.norm() / want.norm(), difference.abs().max() / want.abs().max() / 2
    ).item()


def check(result, q, k, v, visible=None, **options):
    out, lse = attention(q, k, v, visible, **options)
    assert result.out.dtype == q.dtype
    assert error(result.out, out) <= TOLERANCE[q.dtype]
    if result.lse is not None:
        assert result.lse.dtype == torch.float32
        assert error(result.lse, lse) <= TOLERANCE[q.dtype] * LSE_SHARE
