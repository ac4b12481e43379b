"""A bias, ALiBi and dropout through the client: in calls, sessions, autograd and graphs."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnd
from agreement import assert_agree
from oracle import attention, causal, qkv

pytestmark = pytest.mark.also_embedded

CAUSAL = attnd.Dense(causal=True)
DROPPING = attnd.Dense(causal=True, dropout=0.3)
LAYER = attnd.Layer(CAUSAL, dtype="float32", query_heads=4, kv_heads=2, key_dim=8)


def named(queries=9, keys=70, batch=2):
    return dict(zip("qkv", qkv(queries, keys, batch=batch, dim=8), strict=True))


def penalty(slopes, queries, keys):
    distances = (torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)).abs()
    return -slopes[..., None, None] * distances


def assert_close(got, want):
    torch.testing.assert_close(got, want.float(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 9, 70), (1, 4, 9, 70), (2, 1, 1, 70)], ids=str)
def test_a_bias_has_a_gradient(client, shape, compiled):
    slopes = torch.rand(2, 4)

    def ours(**x):
        result = client.forward(CAUSAL, **x, alibi_slopes=slopes, return_lse=True)
        return result.out, result.lse

    def theirs(bias, **x):
        return attention(**x, bias=bias + penalty(slopes, 9, 70))

    torch.compiler.reset()
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_agree(function, theirs, named() | {"bias": torch.randn(shape)})


def test_the_gradient_of_a_bias_is_on_request(client):
    inputs = named() | {"bias": torch.randn(1, 4, 9, 70).half(), "d_out": torch.randn(2, 9, 4, 8)}
    assert client.backward(CAUSAL, **inputs).d_bias is None
    want = client.backward(CAUSAL, **inputs, return_d_bias=True).d_bias
    client.backward(CAUSAL, **inputs, into={"d_bias": (got := torch.empty_like(inputs["bias"]))})
    assert want.any()
    assert got.equal(want)


def test_packed_sequences_use_the_first_queries_and_keys(client):
    (q, k, v), bias = named(9, 9, 1).values(), torch.randn(3, 4, 6, 6)
    out = client.forward(CAUSAL, q, k, v, cu_seqlens=[0, 6, 6, 9], bias=bias).out
    assert_close(out[:, 6:], attention(q[:, 6:], k[:, 6:], v[:, 6:], bias=bias[2, :, :3, :3])[0])


def test_steps_with_a_bias_and_slopes_in_a_window(client):
    (q, k, v), slopes, bias = (
        named(200, 200, 1).values(),
        torch.rand(4),
        torch.randn(1, 4, 200, 200),
    )
    want = attention(q, k, v, causal(200, 200, 30, 2), bias=bias + penalty(slopes, 200, 200))[0]
    op = attnd.Dense(causal=True, window=30, sink_tokens=2)
    with client.create_session([dataclasses.replace(LAYER, op=op)]) as session:
        for start, end in (0, 190), (190, 199), (199, 200):
            terms = {"bias": bias[:, :, start:end, :end], "alibi_slopes": slopes}
            out = session.step(0, *(x[:, start:end] for x in (q, k, v)), **terms).out
            assert_close(out, want[:, start:end])
        assert_close(session.attend(0, q[:, -1:], **terms).out, want[:, -1:])
        with pytest.raises(attnd.InvalidArgumentError, match="must have 1 or 1, and 201"):
            session.step(0, q[:, :1], k[:, :1], v[:, :1], **terms)
        with pytest.raises(attnd.InvalidArgumentError, match="bias came without q"):
            session.store(0, k[:, :1], v[:, :1], **terms)
        assert session.info().tokens == 200


def test_each_entry_of_a_batch_has_its_own_row_even_after_an_empty_one(client):
    (q, k, v), slopes, bias = named(7, 7, 1).values(), torch.rand(3, 4), torch.randn(3, 1, 4, 4)
    sessions = [client.create_session([LAYER]) for _ in range(3)]
    batch = attnd.Batch(dict(zip(sessions, [4, 0, 3], strict=True)))
    out = batch.step(0, q, k, v, bias=bias, alibi_slopes=slopes).out
    terms = bias[2, :, :3, :3] + penalty(slopes[2], 3, 3)
    assert_close(out[:, 4:], attention(q[:, 4:], k[:, 4:], v[:, 4:], bias=terms)[0])
    for session in sessions:
        session.delete()


def test_steps_that_share_a_launch_keep_their_own_slopes(client):
    q, k, v = named(40, 40, 1).values()

    def decode(slopes):
        with client.create_session([LAYER]) as session:
            tokens = zip(*(x.split(1, 1) for x in (q, k, v)), strict=True)
            return torch.cat([session.step(0, *x, alibi_slopes=slopes).out for x in tokens], 1)

    with ThreadPoolExecutor(6) as pool:
        for slopes, out in zip(each := torch.rand(6, 4), pool.map(decode, each), strict=True):
            assert_close(out, attention(q, k, v, bias=penalty(slopes, 40, 40))[0])


@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
def test_the_backward_pass_drops_what_the_forward_one_did(client, how):
    def attend(q, k, v):
        return client.forward(DROPPING, q, k, v).out

    inputs, identity = named(), torch.eye(70)[None, :, None].expand(2, 70, 2, 70)
    torch.manual_seed(5)
    kept = attend(inputs["q"], inputs["k"], identity) != 0
    torch.compiler.reset()
    function = {
        "eager": attend,
        "checkpointed": lambda **x: checkpoint(attend, *x.values(), use_reentrant=False),
        "compiled": torch.compile(attend, fullgraph=True, backend="aot_eager"),
    }[how]

    def ours(**x):
        torch.manual_seed(5)
        return function(**x)

    def theirs(q, k, v):
        weights = attention(q, k, identity)[0] * kept / 0.7
        return torch.einsum("bqhk,bkhd->bqhd", weights, v.double().repeat_interleave(2, 2))

    assert_agree(ours, theirs, inputs)
    assert not function(**inputs).equal(function(**inputs))


def test_a_seed_of_the_callers_and_numpys_seed(client):
    inputs = {name: x.numpy() for name, x in named().items()}
    outs = [client.forward(DROPPING, **inputs, dropout_seed=[1, n]).out for n in (2, 2, 3)]
    assert np.array_equal(outs[0], outs[1])
    assert not np.array_equal(outs[0], outs[2])
    state = np.random.get_state()
    first = client.forward(DROPPING, **inputs).out
    np.random.set_state(state)
    assert np.array_equal(client.forward(DROPPING, **inputs).out, first)
    with pytest.raises(attnd.InvalidArgumentError, match="dropout_seed is missing"):
        client.backward(DROPPING, **inputs, d_out=first)


def test_one_wide_head(client):
    inputs = dict(zip("qkv", qkv(20, heads=1, kv_heads=1, dim=1024), strict=True))
    assert_agree(lambda **x: client.forward(CAUSAL, **x).out, lambda **x: attention(**x)[0], inputs)


@pytest.mark.parametrize(
    ("op", "inputs", "words"),
    [
        (CAUSAL, {"bias": torch.zeros(2, 9, 4, 70)}, "heads come before its queries"),
        (CAUSAL, {"bias": torch.zeros(4, 9, 70)}, r"bias is float32 \[4, 9, 70\]"),
        (CAUSAL, {"bias": torch.zeros(1, 1, 9, 70).bool()}, "bias is bool"),
        (CAUSAL, {"bias": torch.zeros(3, 1, 9, 70)}, "2 or 1, 4 or 1"),
        (CAUSAL, {"bias": torch.zeros(1, 1, 9, 69)}, "must have 9 or 1, and 70"),
        (CAUSAL, {"bias": torch.zeros(1, 1, 8, 70)}, "must have 9 or 1, and 70"),
        (CAUSAL, {"alibi_slopes": torch.zeros(2)}, r"float32 \[4\] or \[2, 4\]"),
        (CAUSAL, {"alibi_slopes": torch.zeros(4).half()}, "alibi_slopes is float16"),
        (DROPPING, {"dropout_seed": [1]}, r"must be int32 \[2\]"),
        (attnd.Dense(dropout=float("nan")), {}, "must be from 0 to 1"),
        (attnd.Moba(chunk_tokens=8, dropout=0.1), {}, "dropout is for dense"),
        (attnd.Moba(chunk_tokens=8), {"bias": torch.zeros(1, 1, 1, 70)}, "bias is for dense"),
    ],
)
def test_refusals(client, op, inputs, words):
    with pytest.raises(attnd.InvalidArgumentError, match=words):
        client.forward(op, **named(), **inputs)


def test_what_has_no_gradient_or_no_dropout_says_so(client):
    with pytest.raises(NotImplementedError, match="slopes are constants"):
        client.forward(CAUSAL, **named(), alibi_slopes=torch.ones(4, requires_grad=True))
    with pytest.raises(attnd.InvalidArgumentError, match="the call has no bias"):
        client.backward(CAUSAL, **named(), d_out=torch.ones(2, 9, 4, 8), return_d_bias=True)
    with pytest.raises(attnd.InvalidArgumentError, match="no dropout"):
        client.create_session([dataclasses.replace(LAYER, op=DROPPING)])
