import pytest
import torch

import attnd
from oracle import TOLERANCE, check, error, qkv, scan

pytestmark = pytest.mark.also_embedded

DELTA = attnd.DeltaRule()
LAYER = attnd.Layer(DELTA, dtype="float32", query_heads=2, key_dim=16, value_heads=4, value_dim=8)
LIMIT = TOLERANCE[torch.float32]


def tokens(count, batch=1):
    q, k = torch.randn(2, batch, count, 2, 16) / 4
    v, g, beta = torch.randn(batch, count, 4, 8), *torch.rand(2, batch, count, 4)
    return {"q": q, "k": k, "v": v, "g": -g / 20, "beta": beta}


def cut(tensors, start, end):
    return {name: x[:, start:end] for name, x in tensors.items()}


def test_forward_takes_and_returns_a_state(client):
    inputs = tokens(70, batch=2) | {"initial_state": torch.randn(2, 4, 16, 8)}
    out, state = scan(**inputs)
    result = client.forward(DELTA, **inputs, return_state=True)
    assert error(result.out, out) <= LIMIT
    assert error(result.state, state) <= LIMIT
    assert client.forward(DELTA, **inputs).state is None


def test_a_positive_g_grows_the_state(client):
    inputs = tokens(70)
    inputs["g"] = -inputs["g"]
    assert error(client.forward(DELTA, **inputs).out, scan(**inputs)[0]) <= LIMIT


def test_backward_gives_every_gradient(client):
    inputs = tokens(70) | {"initial_state": torch.randn(1, 4, 16, 8)}
    d_out, d_state = torch.randn(1, 70, 4, 8), torch.randn(1, 4, 16, 8)
    got = client.backward(DELTA, **inputs, d_out=d_out, d_state=d_state)
    leaves = {name: x.double().requires_grad_() for name, x in inputs.items()}
    torch.autograd.backward(scan(**leaves), [d_out.double(), d_state.double()])
    for name, leaf in leaves.items():
        assert error(getattr(got, f"d_{name}"), leaf.grad) <= 2 * LIMIT, name
    assert got.d_gate is None


def test_a_hybrid_session(client):
    dense = attnd.Layer(
        attnd.Dense(causal=True), dtype="float32", query_heads=4, kv_heads=2, key_dim=64
    )
    inputs, start = tokens(80), torch.randn(1, 4, 16, 8)
    out, state = scan(**inputs, initial_state=start)
    with client.create_session([LAYER, dense]) as session:
        first = cut(inputs, 0, 70)
        del first["q"]
        session.store(0, **first, initial_state=start)
        keys = qkv(5)
        check(session.step(1, *keys), *keys)
        session.step(0, **tokens(3))
        result = session.step(0, **cut(inputs, 70, 80), replace=True)
        assert error(result.out, out[:, 70:]) <= LIMIT
        nothing = tokens(0)
        assert error(session.step(0, **nothing, return_state=True).state, state) <= LIMIT
        ungated = (nothing[name] for name in "qkv")
        assert error(session.step(0, *ungated, return_state=True).state, state) <= LIMIT
        assert session.info().layers[0].spec.value_heads == 4
        with pytest.raises(attnd.InvalidArgumentError, match="cannot attend only"):
            session.attend(0, inputs["q"])


def test_a_misspelt_tensor_is_a_type_error(client):
    with pytest.raises(TypeError, match="'betas'"):
        client.forward(DELTA, *qkv(1), betas=None)
    with client.create_session([LAYER]) as session, pytest.raises(TypeError, match="'gate'"):
        session.step(0, **tokens(1), gate=None)
