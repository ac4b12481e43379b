"""Stateless calls inside the graphs of torch.compile."""

import pytest
import torch
from torch.autograd import forward_ad

import attnd
from oracle import qkv

pytestmark = pytest.mark.also_embedded

CAUSAL = attnd.Dense(causal=True)


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def whole(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def assert_agree(compiled, function, tensors, *more):
    """Results and gradients."""
    both = []
    for call in (compiled, function):
        leaves = [x.clone().requires_grad_() for x in tensors]
        results = call(*leaves, *more)
        loss = sum(x.float().sin().sum() for x in results)
        both.append((results, torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(*both)


def test_softmax_with_offsets_and_lse(client, device):
    def block(q, k, v):
        result = client.forward(CAUSAL, q * 2, k, v, cu_seqlens=[0, 3, 8], return_lse=True)
        return result.out.tanh(), result.lse

    assert_agree(whole(block), block, [x.to(device) for x in qkv(8)])


def test_a_scan_with_gates_and_its_state(client, device):
    def block(q, k, v, g, beta):
        op, inputs = attnd.DeltaRule(normalize_qk=True), {"g": -g, "beta": beta}
        result = client.forward(op, q, k, v, return_state=True, **inputs)
        return result.out, result.state

    tensors = [*qkv(9, batch=2, heads=2), *torch.rand(2, 2, 9, 2)]
    assert_agree(whole(block), block, [x.to(device) for x in tensors])


def test_one_function_follows_other_operators_sizes_and_clients(client):
    def block(q, k, v, op, client):
        return [client.forward(op, q, k, v).out]

    compiled = whole(block)
    for tokens, window, scale in (8, 3, 0.5), (12, 4, 0.25), (16, 5, 0.125):
        op = attnd.Dense(causal=True, window=window, scale=scale)
        assert_agree(compiled, block, qkv(tokens), op, client)
    tiles = attnd.SlidingTile(tile_tokens=4, grid=(1, 1, 3), windows=[(1, 1, 1)])
    with attnd.connect(client.address) as other:
        assert_agree(compiled, block, qkv(12), tiles, other)
    with pytest.raises(ValueError, match="closed"):
        compiled(*qkv(12), tiles, other)


def test_gradients_that_the_caller_asks_for(client, device):
    def block(q, k, v, g):
        found = client.backward(
            attnd.GatedLinear(), q, k, v, v * 2, g=-g, cu_seqlens=[0, len(q[0])]
        )
        return found.d_q + 1, found.d_k, found.d_v, found.d_g, found.d_beta

    compiled = whole(block, dynamic=True)
    for tokens in 5, 9:
        tensors = [x.to(device) for x in (*qkv(tokens, heads=2), torch.rand(1, tokens, 2))]
        torch.testing.assert_close(compiled(*tensors), block(*tensors))
    tensors[0].requires_grad_()
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        whole(lambda *x: client.backward(CAUSAL, *x).d_q, fullgraph=False)(*tensors[:3], tensors[2])


def test_autocast_narrows_the_inputs(client):
    def block(q, k, v):
        with torch.autocast("cpu"):
            return [client.forward(CAUSAL, q, k, v).out]

    assert whole(block)(*qkv(8))[0].dtype == torch.bfloat16
    assert_agree(whole(block), block, qkv(8))


def test_cuda_graphs_leave_the_call_out(client, device):
    if device != "cuda":
        pytest.skip("it is about CUDA graphs")

    def block(q, k, v):
        return client.forward(CAUSAL, q * 2, k, v).out * 2

    compiled = whole(block, backend="inductor", mode="reduce-overhead")
    for _ in range(4):
        tensors = [x.cuda() for x in qkv(8)]
        assert compiled(*tensors).equal(block(*tensors))


def test_what_cannot_be_an_operator_still_runs_or_says_why(client):
    q, k, v = qkv(8)
    want, into = client.forward(CAUSAL, q, k, v).out, torch.empty_like(q)
    compiled = torch.compile(lambda *x, **y: client.forward(*x, **y).out * 1, backend="eager")
    assert compiled(CAUSAL, q, k, v, into=into).equal(want)
    assert compiled(CAUSAL, q, client.upload(k), v).equal(want)
    with pytest.raises(attnd.InvalidArgumentError, match="q"):
        compiled(CAUSAL, q[0], k, v)
    with pytest.raises(TypeError, match="mask"):
        compiled(CAUSAL, q, k, v, mask=q)

    def tangent(q):
        return torch.func.jvp(lambda q: client.forward(CAUSAL, q, k, v).out, (q,), (q,))

    with pytest.raises(RuntimeError):
        torch.compile(tangent, backend="eager")(q)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        compiled(CAUSAL, forward_ad.make_dual(q, q), k, v)
