import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import attnd
from attnd._remote._link import BlockingLink
from oracle import causal, check, qkv
from servers import serve

pytestmark = pytest.mark.also_embedded

CAUSAL = attnd.Dense(causal=True)


def layer(op=CAUSAL, dtype=torch.float32):
    return attnd.Layer(op, dtype=dtype, query_heads=4, kv_heads=2, key_dim=64)


def joined(*steps):
    """The last step's q, with the keys and values of them all."""
    _, k, v = (torch.cat(pieces, 1) for pieces in zip(*steps, strict=True))
    return steps[-1][0], k, v


@pytest.fixture
def session(client):
    with client.create_session([layer()]) as session:
        yield session


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_steps_append_to_their_own_layer(client, dtype):
    history = [[], []]
    with client.create_session(2 * [layer(dtype=dtype)]) as session:
        for tokens in [70, 1, 1, 60]:
            for index, steps in enumerate(history):
                steps.append(qkv(tokens, dtype=dtype))
                check(session.step(index, *steps[-1], return_lse=True), *joined(*steps))
        assert session.length(1) == session.info().tokens == 132


def test_replace_takes_the_place_of_the_last_step_at_any_length(session):
    first, second, third = qkv(10), qkv(3), qkv(1)
    session.step(0, *first)
    session.step(0, *qkv(80))
    session.step(0, *qkv(90), replace=True)
    check(session.step(0, *second, replace=True), *joined(first, second))
    check(session.step(0, *third), *joined(first, second, third))


def test_client_and_server_agree_on_positions_after_empty_steps(session):
    steps = [(5, False), (4, False), (0, False), (2, True), (0, True), (0, False), (3, True)]
    for (tokens, replace), length in zip(steps, [5, 9, 9, 7, 5, 5, 8], strict=True):
        session.step(0, *qkv(tokens), replace=replace)
        assert session.length(0) == session.info().layers[0].length == length


def test_store_then_attend(session):
    q, k, v = qkv(3, 40)
    assert session.store(0, k, v).total > 0
    check(session.attend(0, q), q, k, v)
    assert session.length(0) == session.info().tokens == 40


def test_an_override_lasts_for_one_step(session):
    q, k, v = qkv(9)
    check(session.step(0, q, k, v, op=attnd.Dense(causal=True, scale=0.5)), q, k, v, scale=0.5)
    check(session.attend(0, q), q, k, v)


def test_sink_keys_can_be_rewritten(client):
    first, second, sink_k = qkv(30), qkv(1), torch.randn(1, 2, 2, 64)
    with client.create_session([layer(attnd.Dense(causal=True, window=8, sink_tokens=2))]) as s:
        s.step(0, *first)
        result = s.step(0, *second, sink_k=sink_k)
    q, k, v = joined(first, second)
    k[:, :2] = sink_k
    check(result, q, k, v, causal(1, 31, window=8, sinks=2))


def test_a_batch_gives_each_session_the_bits_that_it_gets_alone(client, session):
    prompts, steps = [qkv(20), qkv(7)], [qkv(1), qkv(5)]
    with client.create_session([layer()]) as a, client.create_session([layer()]) as b:
        attnd.Batch({a: 20, b: 7}).store(0, *joined(*prompts)[1:])
        packed = (torch.cat(pieces, 1) for pieces in zip(*steps, strict=True))
        out = attnd.Batch({a: 1, b: 5}).step(0, *packed, replace=[b]).out
        assert (a.length(0), b.length(0)) == (21, 5)
    assert out[:, 1:].equal(session.step(0, *steps[1]).out)
    session.step(0, *prompts[0], replace=True)
    assert out[:, :1].equal(session.step(0, *steps[0]).out)


@pytest.mark.parametrize("name", [lambda s: s, lambda s: iter([s])], ids=["bare", "iterator"])
def test_a_replace_that_is_no_list_does_not_replace_every_session(client, session, name):
    with client.create_session([layer()]) as other:
        batch = attnd.Batch({session: 2, other: 2})
        batch.step(0, *qkv(4))
        with pytest.raises(TypeError, match="list of sessions"):
            batch.step(0, *qkv(4), replace=name(other))
        batch.step(0, *qkv(4), replace=[other])
        assert (session.info().tokens, other.info().tokens) == (4, 2)


def test_a_refused_batch_changes_no_session(client, session):
    with client.create_session([layer()]) as gone:
        pass
    with pytest.raises(attnd.NotFoundError, match=gone.id):
        attnd.Batch({session: 2, gone: 2}).step(0, *qkv(4))
    assert session.length(0) == session.info().tokens == 0


def test_a_refused_step_loses_nothing(session):
    first, second = qkv(10), qkv(2)
    session.step(0, *first)
    with pytest.raises(attnd.InvalidArgumentError, match="32") as refusal:
        session.step(0, *qkv(2, dim=32))
    assert refusal.value.reason.isupper()
    check(session.step(0, *second), *joined(first, second))


def test_mistakes_that_the_client_catches(client, session):
    for index in (-1, 1):
        with pytest.raises(IndexError, match=f"layer is {index}"):
            session.step(index, *qkv(1))
    with pytest.raises(TypeError, match="use store"):
        session.step(0, None, *qkv(1)[1:])
    with pytest.raises(ValueError, match="at least one session"):
        attnd.Batch({})
    with client.create_session([layer()]) as other, pytest.raises(ValueError, match="replace"):
        session.step(0, *qkv(1), replace=[other])
    with pytest.raises(ValueError, match="ttl is 0"):
        client.create_session([layer()], ttl=0)


def test_another_client_resumes_a_session_and_the_first_is_then_refused(address, session):
    steps = [qkv(5), qkv(2), qkv(1)]
    session.step(0, *steps[0])
    with attnd.connect(address) as other:
        resumed = other.resume_session(session.id)
        resumed.step(0, *steps[1])
        check(resumed.step(0, *steps[2]), *joined(*steps))
    with pytest.raises(attnd.FailedPreconditionError):
        session.step(0, *qkv(1))
    assert session.info().tokens == 8


@pytest.mark.server_only
@pytest.mark.parametrize(("path", "wait"), [("inline", "step"), ("local_socket", "receive")])
def test_a_step_whose_answer_was_lost_can_be_sent_again(address, path, wait):
    first, second = qkv(5), qkv(2)
    answer = getattr(BlockingLink, wait)

    async def interrupted(*arguments):
        await answer(*arguments)
        raise KeyboardInterrupt

    with attnd.connect(address, path=path) as client, client.create_session([layer()]) as session:
        session.step(0, *first)
        with mock.patch.object(BlockingLink, wait, interrupted), pytest.raises(KeyboardInterrupt):
            session.step(0, *second)
        check(session.step(0, *second), *joined(first, second))
        assert session.info().layers[0].serial == 3


def test_threads_share_a_client(client):
    def decode(steps):
        with client.create_session([layer()]) as session:
            return [session.step(0, *step).out for step in steps]

    work = [[qkv(1) for _ in range(20)] for _ in range(6)]
    with ThreadPoolExecutor(len(work)) as pool:
        together = list(pool.map(decode, work))
    for steps, outs in zip(work, together, strict=True):
        assert torch.cat(outs).equal(torch.cat(decode(steps)))


def test_a_session_describes_itself_and_is_listed(client):
    video = attnd.Hierarchical(keep_ratio=0.0, frame_tokens=128, near_frames=2, scale=0.5)
    layers = [layer(), attnd.Layer(video, dtype="bfloat16", query_heads=2, key_dim=128)]
    with client.create_session(layers, ttl=90.5) as session:
        session.step(0, *qkv(3))
        session.step(0, *qkv(4))
        info, (listed,) = session.info(), client.list_sessions()
    assert [x.spec for x in info.layers] == [
        dataclasses.replace(layers[0], dtype="float32", value_dim=64),
        dataclasses.replace(layers[1], kv_heads=2, value_dim=128),
    ]
    assert (info.layers[0].length, info.layers[0].previous_start) == (7, 3)
    assert (listed.id, listed.layer_count, listed.tokens, listed.ttl) == (session.id, 2, 7, 90.5)
    assert listed.pool_bytes > 0


def test_a_listing_spans_pages_of_one_replica(client):
    sessions = [client.create_session([layer()]) for _ in range(1001)]
    with mock.patch.object(client._executor, "call", wraps=client._executor.call) as call:
        listed = [info.id for info in client.list_sessions()]
    for session in sessions:
        session.delete()
    assert listed == sorted(session.id for session in sessions)
    assert [x.args[0].replica for x in call.call_args_list] == ["", client.info().replica]


def test_leaving_the_block_deletes_the_session_even_on_an_exception(client):
    with pytest.raises(ZeroDivisionError), client.create_session([layer()]) as session:
        raise ZeroDivisionError
    with pytest.raises(attnd.NotFoundError):
        session.info()
    session.delete()


def test_a_full_pool_leaves_the_session_usable(device):
    with (
        serve(device=device, pool="64MiB") as address,
        attnd.connect(address) as client,
        client.create_session([layer()]) as session,
    ):
        first, second = qkv(5), qkv(1)
        session.step(0, *first)
        with pytest.raises(attnd.ResourceExhaustedError):
            session.store(0, *qkv(0, 70_000)[1:])
        check(session.step(0, *second), *joined(first, second))
