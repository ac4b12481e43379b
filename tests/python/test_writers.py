"""One writer at a time on a layer, and steps that are stored once however they are cut short."""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import attnd
from attnd._remote import _router
from interrupts import interrupted_everywhere
from loads import LAYER, assert_same
from oracle import qkv
from servers import serve
from test_recovery import unanswered

SINKS = attnd.Layer(
    attnd.Dense(causal=True, window=8, sink_tokens=2),
    dtype="float32",
    query_heads=4,
    kv_heads=2,
    key_dim=64,
)


@contextlib.contextmanager
def refused(reason):
    with pytest.raises(attnd.FailedPreconditionError) as refusal:
        yield refusal
    assert refusal.value.reason == reason


def calls_on(session, tensors):
    return [
        lambda: session.step(0, *tensors),
        lambda: session.step(0, *tensors, replace=True),
        lambda: session.store(0, *tensors[1:]),
        lambda: session.attend(0, tensors[0]),
        lambda: attnd.Batch({session: 1}).step(0, *tensors),
        lambda: session.truncate(3),
        session.fork,
    ]


@pytest.mark.parametrize("change", ["append", "replace", "truncate and refill"])
def test_a_handle_that_another_has_overtaken_is_refused(client, change):
    prompt, token, last = qkv(10), qkv(1), qkv(1)
    with client.create_session([LAYER] * 2) as first, client.create_session([LAYER]) as alone:
        for session in (first, alone):
            session.step(0, *prompt)
        second = client.resume_session(first.id)
        for session in (first, alone):
            if change == "truncate and refill":
                session.truncate(0, [0])
            session.step(0, *(token if change == "append" else last), replace=change == "replace")
        for call in (*calls_on(second, token), lambda: second.set_client_state(b"stale")):
            with refused("WRONG_VERSION") as refusal:
                call()
            assert refusal.value.metadata["length"] == str(first.length(0))
        second.step(1, *token)
        assert_same(first.step(0, *last), alone.step(0, *last))
        assert_same(client.resume_session(first.id).step(0, *last), alone.step(0, *last))


def test_a_replacement_of_the_same_length_is_a_change(client):
    with client.create_session([LAYER]) as first:
        first.step(0, *qkv(4))
        second = client.resume_session(first.id)
        first.step(0, *qkv(4), replace=True)
        with refused("WRONG_VERSION"):
            second.step(0, *qkv(1))


def test_reading_a_state_is_no_change(client):
    layer = attnd.Layer(attnd.GatedLinear(), dtype="float32", query_heads=4, key_dim=64)
    with client.create_session([layer]) as writer:
        want = writer.step(0, *qkv(4, kv_heads=4), return_state=True).state
        reader = client.resume_session(writer.id)
        assert reader.step(0, *qkv(0, kv_heads=4), return_state=True).state.equal(want)
        writer.step(0, *qkv(1, kv_heads=4))


def test_calls_that_overlap_a_change_to_their_layer_are_refused(client):
    token, compute = qkv(1), _router.compute

    def meanwhile():
        for call in calls_on(session, token):
            with refused("LAYER_BUSY"):
                call()
        session.step(1, *token)
        session.set_client_state(b"kept")

    async def slow(transport, work):
        patch.stop()
        other.submit(meanwhile).result()
        return await compute(transport, work)

    with client.create_session([LAYER] * 2) as session, ThreadPoolExecutor(1) as other:
        session.step(0, *qkv(5))
        (patch := mock.patch.object(_router, "compute", slow)).start()
        session.step(0, *token)
        assert [x.length for x in session.info().layers] == [6, 1]


def test_threads_and_tasks_that_race_lose_no_token(client):
    token = qkv(1)

    def step(_):
        with contextlib.suppress(attnd.FailedPreconditionError):
            session.step(0, *token)
            return 1
        return 0

    async def main():
        async with await attnd.aio.connect(client.address) as aio:
            same = await aio.resume_session(session.id)
            ends = await asyncio.gather(
                *(same.step(0, *token) for _ in range(3)), return_exceptions=True
            )
            assert [getattr(x, "reason", "") for x in ends] == ["", "LAYER_BUSY", "LAYER_BUSY"]

    with client.create_session([LAYER]) as session, ThreadPoolExecutor(4) as threads:
        taken = sum(threads.map(step, range(400)))
        assert session.info().tokens == session.length(0) == taken > 0
        forks = list(threads.map(lambda _: session.fork(), range(8)))
        for fork in forks:
            fork.delete()
        asyncio.run(main())
        assert session.info().tokens == taken + 1


def test_a_forked_process_is_another_writer(address):
    program = f"""
import os
import attnd, numpy
layer = attnd.Layer(attnd.Dense(), dtype="float32", query_heads=1, key_dim=8)
x = numpy.ones((1, 1, 1, 8), "float32")
with attnd.connect("{address}").create_session([layer]) as session:
    if os.fork() == 0:
        session.step(0, x, x, x)
        os._exit(0)
    assert os.wait()[1] == 0
    try:
        session.step(0, x, x, x)
    except attnd.FailedPreconditionError as refusal:
        print(refusal.reason)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"WRONG_VERSION\n"), done.stderr


def test_versions_and_retries_outlast_a_restart(tmp_path):
    flags, token = ("--state-dir", tmp_path), qkv(1)
    with serve(*flags) as address:
        client = attnd.connect(address)
        session = client.create_session([LAYER] * 2)
        stale = client.resume_session(session.id)
        session.step(1, *token)
        with unanswered(_router, "compute"):
            session.step(0, *qkv(5))
        before = [x.version for x in session.info().layers]
    with serve(*flags, listen=address), client:
        assert [x.version for x in session.info().layers] == before
        with refused("WRONG_VERSION"):
            stale.step(0, *token)
        for layer in (0, 1):
            session.step(layer, *token)
        after = session.info().layers
        assert [x.length for x in after] == [1, 2]
        assert not {x.version for x in after} & set(before)


@pytest.mark.parametrize("tokens", [0, 3])
def test_sinks_that_got_no_answer_are_in_doubt(client, tokens):
    prompt, step, token, sink_k = qkv(20), qkv(tokens), qkv(1), qkv(2)[1]
    with client.create_session([SINKS]) as session, client.create_session([SINKS]) as alone:
        for each in (session, alone):
            each.step(0, *prompt)
        with unanswered(_router, "compute"):
            session.step(0, *step, sink_k=-sink_k)
        for _ in range(2):
            for call in (
                lambda: session.step(0, *token),
                lambda: session.attend(0, token[0]),
                session.fork,
            ):
                with refused("IN_DOUBT"):
                    call()
            session.truncate(20)  # Which brings no sinks back.
        for each in (session, alone):
            each.step(0, *step, sink_k=sink_k)
        assert_same(session.step(0, *token), alone.step(0, *token))


@pytest.mark.parametrize("path", ["inline", "local_socket"])
def test_a_step_that_is_interrupted_anywhere_and_sent_again_is_stored_once(address, path):
    token = qkv(1)
    with attnd.connect(address, path=path) as client, client.create_session([LAYER]) as session:
        session.step(0, *token)
        length = 1
        for _ in interrupted_everywhere(lambda: session.step(0, *token)):
            assert session.length(0) == length
            session.step(0, *token)
            length += 1
            assert session.info().tokens == length
        assert length > 50


def test_a_truncation_that_is_interrupted_anywhere_can_be_repeated(client):
    tokens = qkv(2)
    with client.create_session([LAYER]) as session:
        session.step(0, *tokens)
        for _ in interrupted_everywhere(lambda: session.truncate(1)):
            assert session.length(0) == 2
            session.truncate(1)
            session.step(0, *tokens, replace=True)
            assert session.info().tokens == 2
        assert session.info().tokens == session.length(0) == 1


def test_a_striped_call_that_is_interrupted_anywhere_hangs_no_later_one(address):
    q, k, v = qkv(2560, 2)
    with attnd.connect(address, path="striped") as client:
        want = client.forward(attnd.Dense(), q, k, v)
        for _ in interrupted_everywhere(lambda: client.forward(attnd.Dense(), q, k, v), every=29):
            assert_same(client.forward(attnd.Dense(), q, k, v), want)
