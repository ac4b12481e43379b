"""The operators that see a window of a grid."""

import dataclasses

import pytest
import torch

import attnd
from oracle import check, qkv

pytestmark = pytest.mark.also_embedded

NEAR = attnd.Neighborhood(size=(9,), dilation=(2,))


def near(queries, keys):
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (distance % 2 == 0) & (distance.abs() <= 8)


@pytest.fixture
def session(client):
    layer = attnd.Layer(NEAR, dtype=torch.float32, query_heads=4, kv_heads=2, key_dim=64)
    with client.create_session([layer]) as session:
        yield session


def test_a_neighborhood_of_two_axes(client):
    q, k, v = qkv(35)
    token = torch.arange(35)
    rows, columns = ((x[:, None] - x).abs() for x in (token // 7, token % 7))
    result = client.forward(attnd.Neighborhood(grid=[5, 7], size=[3, 5]), q, k, v)
    check(result, q, k, v, visible=(rows <= 1) & (columns <= 2))


def test_sliding_tiles_with_text_and_padding(client):
    q, k, v = qkv(30)
    op = attnd.SlidingTile(tile_tokens=8, grid=[3], windows=[[1]], text_tokens=4)
    i, j = torch.arange(30)[:, None], torch.arange(30)
    visible = ((i // 8 == j // 8) | (i >= 24) | (j >= 24)) & (j < 28)
    check(client.forward(op, q, k, v), q, k, v, visible=visible)


def test_a_neighborhood_session_holds_only_its_window(session):
    q, k, v = qkv(660)
    held = []
    for end in range(30, 661, 30):
        step = [x[:, end - 30 : end] for x in (q, k, v)]
        session.step(0, *qkv(7))
        result = session.step(0, *step, replace=True)
        check(result, step[0], k[:, :end], v[:, :end], visible=near(30, end))
        held.append(session.info().pool_bytes)
    assert max(held) == 2 * held[0]
    assert session.info().layers[0].spec.op == NEAR


def test_a_step_cannot_widen_the_neighborhood(session):
    with pytest.raises(attnd.InvalidArgumentError, match="repeat the layer's neighborhood"):
        session.step(0, *qkv(3), op=dataclasses.replace(NEAR, size=(99,)))
    assert session.info().tokens == 0


def test_queries_need_a_place_among_the_keys(session):
    q, k, v = qkv(5, 3)
    session.store(0, k, v)
    with pytest.raises(attnd.InvalidArgumentError, match="5 queries and 3 keys"):
        session.attend(0, q)
