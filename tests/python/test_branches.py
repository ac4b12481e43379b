"""Forks, truncation and the state that a client keeps with a session."""

import asyncio
import dataclasses

import pytest
import torch

import attnd
from loads import assert_same
from oracle import causal, check, qkv
from test_session import joined, layer

pytestmark = pytest.mark.also_embedded

WINDOWED = layer(attnd.Dense(causal=True, window=8))


def first(tokens, tensors):
    return [x[:, :tokens] for x in tensors]


def positions(session):
    """The server's, once it is checked that the client's are the same."""
    theirs = [(x.previous_start, x.length) for x in session.info().layers]
    assert [(x.progress.previous_start, x.progress.length) for x in session._cursors] == theirs
    return theirs


def test_a_fork_shares_the_past_and_not_the_future(client):
    prompt, last, left, right = qkv(200), qkv(3), qkv(2), qkv(5)
    with client.create_session([layer()], ttl=90) as session:
        session.step(0, *prompt)
        session.step(0, *last)
        free = client.info().pool_free_bytes
        with session.fork() as fork, session.fork(ttl=30) as brief:
            assert client.info().pool_free_bytes == free
            assert (fork.info().ttl, brief.info().ttl) == (90, 30)
            check(fork.step(0, *left, replace=True), *joined(prompt, left))
            check(session.step(0, *right), *joined(prompt, last, right))
            check(brief.step(0, *left), *joined(prompt, last, left))


def test_beams_are_reordered_in_one_call(client):
    prompts, step = [qkv(4), qkv(9)], qkv(1)
    with client.create_session([layer()]) as a, client.create_session([layer()]) as b:
        a.step(0, *prompts[0])
        b.step(0, *prompts[1])
        beams = client.fork_sessions([b, a, b])
    assert len({beam.id for beam in beams}) == 3
    for beam, origin in zip(beams, [1, 0, 1], strict=True):
        with beam:
            check(beam.step(0, *step), *joined(prompts[origin], step))
    assert client.fork_sessions([]) == []


def test_a_refused_fork_makes_no_session(client):
    with client.create_session([layer()]) as gone:
        pass
    with client.create_session([layer()]) as session:
        with pytest.raises(attnd.NotFoundError, match=gone.id):
            client.fork_sessions([session, gone])
        with pytest.raises(attnd.AttndError, match=str(most := client.info().limits.max_forks)):
            client.fork_sessions([session] * (most + 1))
        with pytest.raises(TypeError, match="resume_session"):
            client.fork_sessions([session.id])
        assert len(client.list_sessions()) == 1


def test_the_client_follows_a_truncation(client):
    prompt, draft, step = qkv(100), qkv(5), qkv(1)
    with client.create_session([layer(), layer()]) as session:
        for index in (0, 1):
            session.step(index, *prompt)
            session.step(index, *draft)
        for _ in range(3):  # So that the layers' serials differ.
            session.step(1, *draft, replace=True)
        session.truncate(102)
        assert positions(session) == [(100, 102), (100, 102)]
        check(session.step(0, *step), *joined(prompt, first(2, draft), step))
        check(session.step(1, *step, replace=True), *joined(prompt, step))
        session.truncate(30, layers=[1])
        assert positions(session) == [(102, 103), (30, 30)]
        check(session.step(1, *step), *joined(first(30, prompt), step))


def test_a_window_can_go_back_by_its_rollback_tokens(client):
    steps, step = [qkv(100) for _ in range(4)], qkv(1)
    with client.create_session([WINDOWED, dataclasses.replace(WINDOWED, rollback_tokens=150)]) as s:
        for tensors in steps:
            s.step(0, *tensors)
            s.step(1, *tensors)
        layers = s.info().layers
        assert [(x.spec.rollback_tokens, x.earliest) for x in layers] == [(0, 300), (150, 250)]
        with pytest.raises(attnd.FailedPreconditionError) as refusal:
            s.truncate(250)
        assert refusal.value.reason == "CANNOT_TRUNCATE"
        assert refusal.value.metadata.items() >= {"earliest": "300", "length": "400"}.items()
        assert positions(s) == [(300, 400), (300, 400)]
        s.truncate(250, [1])
        past = first(250, [torch.cat(pieces, 1) for pieces in zip(*steps, strict=True)])
        check(s.step(1, *step), *joined(past, step), causal(1, 251, window=8))


def test_a_recurrent_layer_goes_back_to_the_start_of_its_last_step(client):
    linear = attnd.Layer(attnd.GatedLinear(), dtype="float32", query_heads=4, key_dim=64)
    step = qkv(3, kv_heads=4)
    with client.create_session([linear]) as session:
        session.step(0, *qkv(10, kv_heads=4))
        want = session.step(0, *step)
        with pytest.raises(attnd.FailedPreconditionError, match="10 or 13"):
            session.truncate(11)
        session.truncate(10)
        assert_same(session.step(0, *step), want)


def test_a_list_is_truncated_whole_or_not_at_all(client):
    with client.create_session([layer()]) as a, client.create_session([layer()]) as b:
        attnd.Batch({a: 6, b: 4}).step(0, *qkv(10))
        with pytest.raises(attnd.FailedPreconditionError, match=b.id):
            client.truncate_sessions({a: 2, b: 5})
        with pytest.raises(ValueError, match="layers is empty"):
            a.truncate(0, layers=[])
        with pytest.raises(IndexError, match="layer is -1"):
            a.truncate(0, layers=[-1])
        with pytest.raises(attnd.InvalidArgumentError, match="-1"):
            a.truncate(-1)
        with pytest.raises(TypeError, match="dict of lengths"):
            client.truncate_sessions([a, b])
        assert positions(a) + positions(b) == [(0, 6), (0, 4)]
        client.truncate_sessions({a: 2, b: 3})
        assert positions(a) + positions(b) == [(0, 2), (0, 3)]


def test_client_state_is_kept_and_forked(client):
    most = client.info().limits.max_client_state_bytes
    with client.create_session([layer()], client_state=b"\0old") as session, session.fork() as fork:
        session.set_client_state(memoryview(b"new"))
        with pytest.raises(attnd.AttndError, match="client_state"):
            session.set_client_state(bytes(most + 1))
        with pytest.raises(TypeError, match="must be bytes"):
            session.set_client_state(5)
        assert (session.info().client_state, fork.info().client_state) == (b"new", b"\0old")


def test_asyncio_forks_and_truncates(client):
    prompt, step = qkv(20), qkv(1)

    async def main():
        async with (
            await attnd.aio.connect(client.address) as aio,
            await aio.create_session([layer()], client_state=b"old") as session,
        ):
            await session.step(0, *prompt)
            forks = [await session.fork(), *await aio.fork_sessions([session])]
            await forks[0].truncate(5)
            await aio.truncate_sessions({forks[1]: 9})
            await forks[1].set_client_state(b"new")
            for fork, length, state in zip(forks, [5, 9], [b"old", b"new"], strict=True):
                async with fork:
                    check(await fork.step(0, *step), *joined(first(length, prompt), step))
                    assert (await fork.info()).client_state == state

    asyncio.run(main())
