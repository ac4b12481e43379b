"""Views of q, k and v give the bits of contiguous tensors, and the usual ones are not copied."""

from dataclasses import replace

import pytest
import torch

import attnd
from attnd._core import _arrays
from attnd._embedded import _strides
from loads import same, tensors_of


def _within(x, shape, part):
    """`x` as a part of a larger tensor, whose other elements would spoil any result."""
    view = part(x.new_full(shape, torch.nan))
    return view.copy_(x)


def fused(x):
    rows, tokens, heads, dim = x.shape
    return _within(x, (rows, tokens, heads + 3, dim), lambda y: y[:, :, 1:-2])


def part_of_each_head(x):
    return _within(x, (*x.shape[:3], x.shape[3] + 24), lambda y: y[..., 8:-16])


def head_major(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def start_of_a_cache(x):
    rows, tokens, heads, dim = x.shape
    return _within(x, (rows, heads, tokens + 37, dim), lambda y: y.transpose(1, 2)[:, :tokens])


LAYOUTS = [
    (fused, fused, fused),
    (head_major, start_of_a_cache, part_of_each_head),
    (start_of_a_cache, torch.clone, head_major),
]
# Each with its number of tokens.
OPERATORS = {
    "dense": (attnd.Dense(causal=True), 150),
    "decode": (attnd.Dense(), 1),
    "hierarchical": (attnd.Hierarchical(keep_ratio=0.5, frame_tokens=64), 256),
    "video_sparse": (attnd.VideoSparse(top_k=2), 256),
    "tiles": (attnd.SlidingTile(tile_tokens=64, grid=[4], windows=[[3]]), 256),
    "moba": (attnd.Moba(chunk_tokens=128, top_k=2), 600),
}


@pytest.fixture(params=["best", "portable", "plain"])
def engine(request, device):
    if device == "cpu" and request.param != "best":
        pytest.skip("the CPU has one path")
    options = {} if request.param == "best" else {"code_path": request.param}
    with attnd.embed(device=device, scratch_bytes="64MiB", **options) as client:
        yield client


@pytest.fixture
def copies(monkeypatch):
    made, copy = [], _arrays.copy
    monkeypatch.setattr(_arrays, "copy", lambda *pair: (made.append(pair), copy(*pair)))
    return made


def inputs_for(name, rows, tokens, dim, dtype, device):
    keys = 512 if name in ("hierarchical", "decode") else tokens
    q = torch.randn(rows, tokens, 4, dim, device=device).to(dtype)
    return q, *(torch.randn(rows, keys, 2, dim, device=device).to(dtype) for _ in "kv")


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float32, 40)], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_views_are_read_where_they_lie(engine, device, copies, name, dtype, dim):
    op, tokens = OPERATORS[name]
    tensors = inputs_for(name, 3, tokens, dim, dtype, device)
    want = engine.forward(op, *tensors).out
    d_out = torch.randn_like(want)
    gradients = tensors_of(engine.backward(op, *tensors, d_out))
    for layouts in LAYOUTS:
        views = [layout(x) for layout, x in zip(layouts, tensors, strict=True)]
        assert same(engine.forward(op, *views).out, want)
        # A GPU sums gradients in any order, which may move one by its last bit.
        got = tensors_of(engine.backward(op, *views, d_out))
        torch.testing.assert_close(got, gradients, rtol=1e-2 if dim == 128 else 1e-4, atol=1e-4)
    assert not copies


def test_a_batch_may_share_its_keys(engine, device, copies):
    q, k, v = inputs_for("dense", 3, 100, 64, torch.bfloat16, device)
    k, v = k[:1].expand_as(k), v[:1].expand_as(v)
    want = engine.forward(attnd.Dense(), q, k.contiguous(), v.contiguous()).out
    assert same(engine.forward(attnd.Dense(), q, k, v).out, want)
    assert not copies


@pytest.mark.parametrize("name", ["dense", "hierarchical"])
def test_steps_read_views(engine, device, copies, name):
    op = OPERATORS[name][0]
    layer = attnd.Layer(op, dtype=torch.bfloat16, query_heads=4, kv_heads=2, key_dim=64)
    for layouts in LAYOUTS:
        with engine.create_session([layer, layer]) as session:
            for tokens in (128, 64) if name == "hierarchical" else (130, 3, 1):
                tensors = inputs_for("dense", 1, tokens, 64, torch.bfloat16, device)
                views = [layout(x) for layout, x in zip(layouts, tensors, strict=True)]
                want = session.step(0, *tensors).out
                assert same(session.step(1, *views).out, want)
    assert not copies


def test_a_result_may_lie_among_a_views_rows(engine, device):
    q, k, v = inputs_for("dense", 1, 200, 64, torch.bfloat16, device)
    want = engine.forward(attnd.Dense(), q, k, v).out
    memory = q.new_zeros(1, 200, 4, 256)
    q = memory[..., :64].copy_(q)
    into = memory.view(-1)[-want.numel() :].view_as(want)
    assert same(engine.forward(attnd.Dense(), q, k, v, into=into).out, want)


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: _within(x, (*x.shape[:3], 65), lambda y: y[..., :64]),
        lambda x: _within(x, (*x.shape[:3], 72), lambda y: y[..., 1:65]),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    ],
    ids=["dim", "stride", "address", "batch"],
)
def test_other_views_are_copied(engine, device, copies, layout):
    tensors = inputs_for("dense", 3, 70, 64, torch.bfloat16, device)
    want = engine.forward(attnd.Dense(), *tensors).out
    assert same(engine.forward(attnd.Dense(), *map(layout, tensors)).out, want)
    assert len(copies) == 3


@pytest.mark.parametrize("op", [attnd.Linear(), attnd.Neighborhood(size=[7])], ids=lambda x: x.kind)
def test_other_operators_never_read_a_view_as_if_packed(engine, device, copies, monkeypatch, op):
    tensors = torch.randn(3, 2, 70, 4, 64, device=device, dtype=torch.bfloat16)
    want = engine.forward(op, *tensors).out
    assert same(engine.forward(op, *map(fused, tensors)).out, want)
    assert len(copies) == 3
    locate = _strides.locate
    monkeypatch.setattr(
        _strides, "locate", lambda work, *rest: locate(replace(work, kind_of_op="dense"), *rest)
    )
    with pytest.raises(attnd.InvalidArgumentError, match="dense and row-major"):
        engine.forward(op, *map(fused, tensors))
