import asyncio
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import attnd
from oracle import TOLERANCE, attention, error, qkv, scan

pytestmark = pytest.mark.also_embedded

CAUSAL = attnd.Dense(causal=True)
CLOSE = 2 * TOLERANCE[torch.float32]


def leaves(tensors):
    return [x.detach().clone().requires_grad_() for x in tensors]


def assert_close(got, want, tolerance=CLOSE):
    for x, y in zip(got, want, strict=True):
        assert error(x, y) <= tolerance


def scan_inputs():
    q, k, v = qkv(20, heads=2, dim=16)
    gates = {"g": -torch.rand(1, 20, 2), "beta": torch.rand(1, 20, 2)}
    return {"q": q, "k": k / 4, "v": v, **gates, "initial_state": torch.randn(1, 2, 16, 16)}


@pytest.mark.parametrize(
    ("op", "more"),
    [
        (CAUSAL, {"cu_seqlens": torch.tensor([0, 5, 32])}),
        (attnd.Neighborhood(grid=(4, 8), size=(3, 3)), {}),
        (attnd.SlidingTile(tile_tokens=4, grid=(8,), windows=[(3,)]), {}),
        (attnd.BlockSparse(block_size=8), {"block_map": torch.ones(4, 4, 4).tril().bool()}),
        (attnd.Hierarchical(keep_ratio=0.5, block_size=4, frame_tokens=8), {}),
        (attnd.VideoSparse(top_k=2, block_size=8), {"gate": torch.rand(1, 32, 4, 16)}),
        (attnd.Moba(chunk_tokens=8, top_k=2), {}),
        (attnd.Linear(), {"initial_state": torch.rand(1, 4, 16, 17)}),
        (attnd.GatedLinear(), {"g": -torch.rand(1, 32, 4, 16)}),
        (attnd.DeltaRule(normalize_qk=True), {"beta": torch.rand(1, 32, 4).bfloat16()}),
    ],
    ids=lambda x: getattr(x, "kind", ""),
)
def test_every_operator_gives_the_gradients_of_backward(client, op, more):
    inputs = dict(zip("qkv", qkv(32, kv_heads=4, dim=16), strict=True)) | more
    d_out = torch.randn_like(inputs["q"])
    want = client.backward(op, d_out=d_out, **inputs)
    floats = {n: x.clone().requires_grad_() for n, x in inputs.items() if x.is_floating_point()}
    result = client.forward(op, **inputs | floats)
    assert result.out.equal(client.forward(op, **inputs).out)
    assert (result.lse, result.state) == (None, None)
    assert result.times.round_trip > 0
    result.out.backward(d_out)
    for name, x in floats.items():
        torch.testing.assert_close(x.grad, getattr(want, f"d_{name}"))


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["out", "other", "both"])
@pytest.mark.parametrize("recurrent", [False, True], ids=["lse", "state"])
def test_gradients_flow_from_any_of_the_results(client, recurrent, used):
    inputs = scan_inputs() if recurrent else dict(zip("qkv", qkv(9, 20), strict=True))
    inputs = {name: x.requires_grad_() for name, x in inputs.items()}
    if recurrent:
        result = client.forward(attnd.DeltaRule(), **inputs, return_state=True)
        pairs = (result.out, result.state), scan(**inputs)
    else:
        result = client.forward(CAUSAL, **inputs, return_lse=True)
        pairs = (result.out, result.lse), attention(**inputs)
    losses = [sum(results[i].sin().sum() for i in used) for results in pairs]
    got, want = (torch.autograd.grad(x, [*inputs.values()], materialize_grads=True) for x in losses)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


def test_only_what_requires_a_gradient_gets_one(client):
    q, k, v = qkv(8)
    k.requires_grad_()
    out = client.forward(CAUSAL, q, k, client.upload(v)).out
    want = torch.autograd.grad(attention(q, k, v)[0].sum(), k)
    assert_close(torch.autograd.grad(out.sum(), k), want)


def test_the_backward_pass_is_sent_out_and_lse(client, monkeypatch):
    sent, backward = {}, attnd._core._calls.backward
    monkeypatch.setattr(
        attnd._core._calls, "backward", lambda *a: sent.update(a[2]) or backward(*a)
    )
    result = client.forward(CAUSAL, *leaves(qkv(8)), return_lse=True)
    result.out.sum().backward()
    assert sent["out"].equal(result.out)
    assert sent["lse"].equal(result.lse)


@pytest.mark.parametrize("name", ["k", "block_map", "out"])
def test_a_saved_tensor_may_not_be_changed(client, name):
    q, k, v = qkv(8)
    block_map = torch.ones(4, 1, 1, dtype=torch.bool)
    out = client.forward(attnd.BlockSparse(), q.requires_grad_(), k, v, block_map=block_map).out
    {"k": k, "block_map": block_map, "out": out}[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_offsets_and_arrays_may_be_reused_before_the_backward_pass(client, kind):
    q, k, v = qkv(8)
    want = client.backward(CAUSAL, q, k, v, torch.ones_like(q), cu_seqlens=[0, 3, 8]).d_q
    offsets, values = kind([0, 3, 8]), v.numpy()
    out = client.forward(CAUSAL, q.requires_grad_(), k, values, cu_seqlens=offsets).out
    offsets[1], values[:] = 6, 0
    assert_close(torch.autograd.grad(out.sum(), q), [want])


def test_autocast_casts_q_k_and_v_alone(client):
    inputs = {name: x.requires_grad_() for name, x in scan_inputs().items()}
    narrow = {name: inputs[name].bfloat16() for name in "qkv"}
    want = client.forward(attnd.DeltaRule(), **inputs | narrow).out
    with torch.autocast("cpu"):
        out = client.forward(attnd.DeltaRule(), **inputs | {"v": narrow["v"]}).out
        with torch.no_grad():
            assert client.forward(attnd.DeltaRule(), **inputs).out.equal(want)
    assert out.dtype == torch.bfloat16
    assert out.equal(want)
    out.sum().backward()
    assert {x.grad.dtype for x in inputs.values()} == {torch.float32}


def test_a_penalty_on_the_gradients_is_refused(client):
    q, k, v = leaves(qkv(8))
    out = client.forward(CAUSAL, q, k, v).out
    (d_q,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no double backward"):
        (q.sum() + d_q.square().sum()).backward()


@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_a_learned_field_of_an_operator_is_refused(name):
    learned = {name: torch.tensor(0.5, requires_grad=True)}
    with pytest.raises(NotImplementedError, match=f"{name} requires a gradient"):
        attnd.Dense(**learned)
    with torch.no_grad():
        assert attnd.Dense(**learned).to_proto() == attnd.Dense(**{name: 0.5}).to_proto()


@pytest.mark.filterwarnings("ignore:.*jit.trace")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_a_tracer_that_would_miss_the_call_is_refused(client, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this version of PyTorch has no torch.jit.trace")
    trace = torch.jit.trace if tracer == "jit" else lambda f, inputs: make_fx(f)(*inputs)
    with pytest.raises(NotImplementedError, match="can't be recorded"):
        trace(lambda q, k, v: client.forward(CAUSAL, q, k, v).out, tuple(qkv(8)))


def test_a_forward_mode_tangent_is_refused(client):
    q, k, v = qkv(8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        client.forward(CAUSAL, forward_ad.make_dual(q, q), k, v)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: torch.compile(f, backend="aot_eager"),
        lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False),
        lambda f: lambda *x: checkpoint(f, *x, use_reentrant=True),
    ],
    ids=["compile", "checkpoint", "reentrant"],
)
def test_a_wrapped_caller(client, wrap):
    def block(q, k, v):
        return client.forward(CAUSAL, q * 2, k, v, cu_seqlens=[0, 8]).out.tanh()

    got = leaves(qkv(8))
    want = leaves(got)
    wrap(block)(*got).sum().backward()
    attention(want[0] * 2, *want[1:])[0].tanh().sum().backward()
    assert_close([x.grad for x in got], [x.grad for x in want])


def test_a_compiled_caller_may_step_a_session(client):
    q, k, v = qkv(8)
    layer = attnd.Layer(CAUSAL, dtype=q.dtype, query_heads=4, kv_heads=2, key_dim=64)
    with client.create_session([layer]) as session:
        step = torch.compile(lambda *x: session.step(0, *x).out + 1, backend="eager")
        outs = [step(*(x[:, t : t + 1] for x in (q, k, v))) for t in range(8)]
    assert_close([torch.cat(outs, 1)], [attention(q, k, v)[0] + 1])


def test_the_calls_that_autograd_cannot_follow_say_so(client):
    q, k, v = leaves(qkv(8))

    async def forward():
        async with await attnd.aio.connect(client.address) as awaited:
            await awaited.forward(CAUSAL, q, k, v)

    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        asyncio.run(forward())
    layer = attnd.Layer(CAUSAL, dtype=q.dtype, query_heads=4, kv_heads=2, key_dim=64)
    with client.create_session([layer]) as session:
        with pytest.raises(NotImplementedError, match="q requires a gradient"):
            session.step(0, q, k, v)
        assert session.length(0) == 0
    with pytest.raises(ValueError, match="into can't take"):
        client.forward(CAUSAL, q, k, v, into=torch.empty(q.shape))
    with pytest.raises(TypeError, match="q is a ndarray"):
        client.forward(CAUSAL, q.detach().numpy(), k, v)


def test_numpy_callers_never_import_pytorch(address):
    program = f"""if True:
        import sys, attnd, numpy
        x = numpy.ones((1, 2, 1, 4), "float32")
        assert attnd.connect({address!r}).forward(attnd.Dense(), x, x, x).out.sum() == 8
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("write", ["upload", "write", "into"])
def test_a_buffer_tensor_that_is_overwritten_before_the_backward_pass(client, write):
    q, k, v = qkv(9, heads=2)
    op, leaf = attnd.Dense(), q.clone().requires_grad_()
    (want,) = torch.autograd.grad(client.forward(op, leaf, k, v).out.sum(), leaf)
    with client.create_buffer(2 * k.nbytes) as buffer:
        keys, beside = (buffer.tensor(k.shape, k.dtype, offset) for offset in (0, k.nbytes))
        overwrite = {
            "upload": lambda x: client.upload(-k, into=x),
            "write": lambda x: buffer.write(bytes(64), x.offset + 4),
            "into": lambda x: client.forward(op, q, k, v, into=x),
        }[write]
        client.upload(k, into=keys)
        early, late = (client.forward(op, leaf, keys, v).out.sum() for _ in range(2))
        for _ in range(2):
            (got,) = torch.autograd.grad(early, leaf, retain_graph=True)
            torch.testing.assert_close(got, want)
            overwrite(beside)
        overwrite(keys)
        torch.testing.assert_close(torch.autograd.grad(late, leaf)[0], want)
        with pytest.raises(RuntimeError, match="k, a BufferTensor, has been overwritten"):
            torch.autograd.grad(early, leaf)
