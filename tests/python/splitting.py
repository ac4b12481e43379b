"""Servers to split a session over, and an ordinary session to compare it with."""

import contextlib
import copy
import dataclasses

import pytest
import torch

import attnd
import attnd.split
from oracle import TOLERANCE, error
from servers import serve


def _layer(op, **heads):
    return attnd.Layer(op, dtype="float32", key_dim=64, **heads)


DENSE = _layer(attnd.Dense(causal=True), query_heads=12, kv_heads=6)
DELTA = _layer(attnd.DeltaRule(normalize_qk=True), query_heads=3, kv_heads=6, value_heads=12)
LAYERS = [
    DENSE,
    _layer(attnd.Dense(causal=True, window=70, sink_tokens=3), query_heads=5, value_dim=32),
    _layer(attnd.Neighborhood(size=[9]), query_heads=4),
    _layer(
        attnd.Hierarchical(keep_ratio=0.5, frame_tokens=64, keep_frames=2),
        query_heads=8,
        kv_heads=4,
    ),
    _layer(attnd.Linear(), query_heads=4, kv_heads=2),
    _layer(attnd.GatedLinear(), query_heads=3, value_dim=128),
    DELTA,
]
# Several servers share the GPU.
FLAGS = ("--max-call-bytes", "256MiB", "--device-buffer-bytes", "256MiB")


@pytest.fixture(scope="module")
def addresses(device):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serve(*FLAGS, device=device)) for _ in range(3)]


@pytest.fixture
def clients(addresses):
    with contextlib.ExitStack() as stack:
        three = [stack.enter_context(attnd.connect(address)) for address in addresses]
        yield three
        assert [x.list_sessions() for x in three] == [[]] * 3, "the test left parts behind"


def is_recurrent(layer):
    return isinstance(layer.op, attnd.Linear | attnd.GatedLinear | attnd.DeltaRule)


def tensors(layer, tokens):
    """A step's, by name."""
    q, k = layer.query_heads, layer.kv_heads or layer.query_heads
    v = layer.value_heads or (max(q, k) if is_recurrent(layer) else k)
    shapes = {"q": (q, 64), "k": (k, 64), "v": (v, layer.value_dim or 64)}
    dtype = getattr(torch, layer.dtype)
    given = {name: torch.randn(1, tokens, *shape).to(dtype) for name, shape in shapes.items()}
    if isinstance(layer.op, attnd.GatedLinear):
        given["g"] = -torch.rand(1, tokens, v, 64) / 20
    if isinstance(layer.op, attnd.DeltaRule):
        given |= {"g": -torch.rand(1, tokens, v) / 20, "beta": torch.rand(1, tokens, v)}
    return given


def assert_same(got, want, client):
    """A GPU may divide its work by the number of heads, and so sum in another order."""
    exact, tolerance = client.info().device == "cpu", TOLERANCE[torch.as_tensor(want.out).dtype]
    for name in ("out", "lse", "state"):
        ours, theirs = getattr(got, name), getattr(want, name)
        assert type(ours) is type(theirs)
        if theirs is not None:
            ours, theirs = torch.as_tensor(ours), torch.as_tensor(theirs)
            assert ours.dtype == theirs.dtype
            assert ours.equal(theirs) or (not exact and error(ours, theirs) <= tolerance)


class Pair:
    """Makes each call of a split session and of an ordinary one, and compares their results."""

    def __init__(self, client, clients, layers, **options):
        self.client, self.layers = client, layers
        self.split = attnd.split.create_session(clients, layers, **options)
        self.whole = client.create_session(layers, **options)

    def call(self, method, *arguments, **options):
        got, want = (getattr(x, method)(*arguments, **options) for x in (self.split, self.whole))
        if want is not None:
            assert_same(got, want, self.client)
        return got

    def step(self, layer, tokens, **options):
        options["return_state" if is_recurrent(self.layers[layer]) else "return_lse"] = True
        self.call("step", layer, **tensors(self.layers[layer], tokens), **options)

    def fork(self):
        fork = copy.copy(self)
        fork.split, fork.whole = self.split.fork(), self.whole.fork()
        return fork

    def assert_same_info(self):
        def summary(session):
            info = session.info()
            layers = [dataclasses.replace(x, serial=0) for x in info.layers]
            lengths = [session.length(i) for i in range(info.layer_count)]
            return layers, lengths, info.tokens, info.ttl, info.client_state

        assert summary(self.split) == summary(self.whole)

    def __enter__(self):
        return self

    def __exit__(self, *problem):
        self.split.__exit__(*problem)
        self.whole.__exit__(*problem)
