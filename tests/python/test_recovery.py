"""Buffers that vanish, servers that restart, calls that are cut short, and forks."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import time
from unittest import mock

import grpc
import pytest

import attnd
from attnd import errors
from attnd._remote import _arenas, _copies, _link, _local, _router, _transport
from loads import (
    DENSE,
    LAYER,
    assert_same,
    delete_behind_its_back,
    large,
    mapped,
    medium,
    settled,
)
from oracle import qkv
from servers import serve

HURRY = ("--shutdown-grace", "100ms")


def idle_arenas(client):
    return [arena.id for arena in client._executor._home.arenas._idle]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("path", ["striped", "shared_memory"])
@pytest.mark.usefixtures("grpc_library")
def test_a_lost_arena_is_replaced(address, path):
    q, k, v = large()
    with attnd.connect(address, path=path) as client, client.create_session([LAYER]) as session:
        session.store(0, k, v)
        for call in (lambda: client.forward(DENSE, q, k, v), lambda: session.attend(0, q)):
            want, lost = call(), idle_arenas(client)
            delete_behind_its_back(client, lost)
            got = call()
            assert got.path == path
            assert_same(got, want)
            assert len(idle_arenas(client)) == 1
            assert idle_arenas(client) != lost


def test_arrays_whose_buffers_are_lost_become_ordinary_memory(client):
    tensors = qkv(5)
    twins = [mapped(client, x) for x in (*tensors, tensors[0])]
    regions = client._executor._home.regions
    delete_behind_its_back(client, [regions.find(x.data_ptr(), 1).buffer_id for x in twins])
    with client.create_session([LAYER]) as session:
        got = session.step(0, *twins[:3], into=twins[3])
        assert (got.path, session.info().tokens) == ("local_socket", 5)
        assert_same(got, session.step(0, *tensors, replace=True))
    assert not any(map(client.is_mapped, twins))


def test_living_tensors_do_not_expire_but_idle_buffers_and_arenas_do(monkeypatch):
    q, k, v = medium()
    with serve("--session-ttl", "2s") as address, attnd.connect(address) as client:
        twin, uploaded = mapped(client, q), client.upload(k)
        want = client.forward(DENSE, q, k, v)
        monkeypatch.setattr(_arenas, "TTL_SECONDS", 0.1)
        idle = client.create_buffer(8, ttl=2.5)
        wait_until(lambda: client.info().buffers <= 2)
        assert idle_arenas(client) == []
        with pytest.raises(attnd.NotFoundError):
            idle.read()
        monkeypatch.undo()
        assert_same(client.forward(DENSE, twin, uploaded, v), want)
        assert client.is_mapped(twin)


@pytest.mark.parametrize("first", ["step", "forward", "empty"])
@pytest.mark.parametrize(
    ("path", "listen"),
    [("striped", "127.0.0.1:0"), ("shared_memory", "127.0.0.1:0"), ("shared_memory", "unix:{}/s")],
)
def test_a_client_goes_on_after_a_restart(tmp_path, path, listen, first):
    small, big = qkv(2), large()

    def step():
        with client.create_session([LAYER]) as session:
            return session.step(0, *small)

    calls = {
        "step": step,
        "forward": lambda: client.forward(DENSE, twin, *big[1:]),
        "empty": lambda: client.forward(DENSE, mapped(client, big[0]), *big[1:]),
    }
    with serve(*HURRY, listen=listen.format(tmp_path)) as address:
        client = attnd.connect(address, path=path)
        twin = mapped(client, big[0])
        before = {name: call() for name, call in calls.items()}
        settled(client)
    with serve(*HURRY, listen=address), client:
        for name in (first, *calls):
            got = calls[name]()
            assert got.path == before[name].path
            assert_same(got, before[name])


def test_a_local_socket_that_closes_in_a_step_is_unavailable(address):
    receive = _link.BlockingLink.receive

    async def closing(link, sock, most):
        sock.shutdown(socket.SHUT_RDWR)
        while await receive(link, sock, most):
            pass
        return b""

    with attnd.connect(address, retry=0) as client, client.create_session([LAYER]) as session:
        with (
            mock.patch.object(_link.BlockingLink, "receive", closing),
            pytest.raises(attnd.UnavailableError, match="before it answered"),
        ):
            session.step(0, *qkv(3))
        assert session.step(0, *qkv(3)).path == "local_socket"
        assert session.info().tokens == 3


@contextlib.contextmanager
def unanswered(owner, name):
    """The call reaches the server, and the caller is then interrupted."""
    function = getattr(owner, name)

    async def interrupted(*arguments):
        await function(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(owner, name, interrupted), pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.parametrize("cure", ["repeat", "truncate"])
@pytest.mark.parametrize("lost", ["append", "replace", "truncate"])
def test_nothing_builds_on_a_change_that_got_no_answer(client, lost, cure):
    tensors = qkv(3)
    with client.create_session([LAYER]) as session:
        session.step(0, *tensors)
        session.step(0, *tensors)
        change = {
            "append": lambda: session.step(0, *tensors),
            "replace": lambda: session.step(0, *tensors, replace=True),
            "truncate": lambda: session.truncate(3),
        }[lost]
        path = (_transport.Transport, "call") if lost == "truncate" else (_router, "compute")
        with unanswered(*path):
            change()

        calls = [lambda: session.attend(0, tensors[0]), session.fork]
        if lost != "append":
            calls += [lambda: session.step(0, *tensors), lambda: session.truncate(5)]
        for call in calls:
            with pytest.raises(attnd.FailedPreconditionError, match="got no answer"):
                call()

        change() if cure == "repeat" else session.truncate(2)
        with session.fork() as fork:
            assert fork.length(0) == session.length(0)


def test_a_refused_step_leaves_no_doubt(client):
    q, k, v = qkv(3)
    with client.create_session([LAYER]) as session:
        want = session.step(0, q, k, v)
        with pytest.raises(attnd.InvalidArgumentError):
            session.step(0, q, k[:, :2], v)
        assert_same(session.attend(0, q), want)


def test_a_refused_retry_says_nothing_of_the_first_try(client):
    tensors, compute = qkv(3), _router._compute
    failures = [
        errors.unanswered(),
        attnd.ResourceExhaustedError("Busy.", grpc.StatusCode.RESOURCE_EXHAUSTED),
    ]

    async def taken_then_refused(*arguments):
        if len(failures) == 2:
            await compute(*arguments)
        raise failures.pop(0)

    with client.create_session([LAYER]) as session:
        session.step(0, *tensors)
        with (
            mock.patch.object(_router, "_compute", taken_then_refused),
            pytest.raises(attnd.ResourceExhaustedError) as refusal,
        ):
            session.step(0, *tensors, replace=True)
        assert refusal.value.retried
        with pytest.raises(attnd.FailedPreconditionError, match="got no answer"):
            session.step(0, *tensors)


def test_another_users_socket_hears_nothing(tmp_path):
    with socket.socket(socket.AF_UNIX) as squatter:
        squatter.bind(name := str(tmp_path / "s"))
        squatter.listen()
        with pytest.raises(_local.GoneError):
            _local.Endpoint(name, "the key", 1024, user=os.getuid() + 1).connect()
        with squatter.accept()[0] as caller:
            assert caller.recv(1024) == b""


def test_the_arena_of_an_interrupted_call_is_never_used_again(client):
    tensors = qkv(300)
    with client.create_session([LAYER]) as session:
        want, (arena,) = session.step(0, *tensors), idle_arenas(client)
        before = client.info().buffers
        with (
            mock.patch.object(_local.Connection, "exchange", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            session.step(0, *tensors, replace=True)
        assert settled(client).buffers == before - 1
        assert_same(session.step(0, *tensors, replace=True), want)
        assert arena not in idle_arenas(client)


@pytest.mark.parametrize("path", ["striped", "shared_memory"])
@pytest.mark.usefixtures("grpc_library")
def test_a_step_cancelled_at_any_point_can_be_sent_again(client, path):
    layer = attnd.Layer(
        attnd.Dense(causal=True, window=4), dtype="float32", query_heads=4, kv_heads=2, key_dim=64
    )
    doomed, tensors = qkv(2100), qkv(2100)
    with client.create_session([layer]) as session:
        want = session.step(0, *tensors)
    before = settled(client).buffers
    reply = (_link.AsyncLink, "step" if path == "striped" else "receive")
    waits = [(_copies, "put"), reply, (_copies, "get")]

    def cancelling(function):
        async def wrapper(*arguments):
            asyncio.current_task().cancel()  # Which takes effect when it next waits.
            return await function(*arguments)

        return wrapper

    async def main():
        async with (
            await attnd.aio.connect(client.address, path=path) as aio,
            await aio.create_session([layer]) as session,
        ):
            await session.step(0, *tensors)
            for owner, name in waits:
                used = idle_arenas(aio)
                with (
                    mock.patch.object(owner, name, cancelling(getattr(owner, name))),
                    pytest.raises(asyncio.CancelledError),
                ):
                    await asyncio.create_task(session.step(0, *doomed, replace=True))
                assert idle_arenas(aio) == []
                got = await session.step(0, *tensors, replace=True)
                assert got.path == path
                assert_same(got, want)
                assert idle_arenas(aio) != used

    asyncio.run(main())
    assert client.info().buffers == before


def test_a_forked_child_shares_no_arena_or_socket_and_deletes_nothing(address):
    program = f"""
import os, sys
import attnd, numpy
layer = attnd.Layer(attnd.Dense(window=1), dtype="float16", query_heads=1, key_dim=64)
client = attnd.connect("{address}")

def work(value):
    with client.create_session([layer]) as session:
        for tokens in 20 * [1, 1000]:
            x = numpy.full((1, tokens, 1, 64), value, "float16")
            result = session.step(0, x, x, x)
            assert (result.out == value).all()
    assert result.path == "shared_memory"
    return client._executor._home.arenas._idle[0].id

arena = work(1)
kept = client.upload(numpy.ones(4, "float32"))
if os.fork() == 0:
    assert work(2) != arena
    del kept
    client.close()
    os._exit(0)
assert work(3) == arena
assert os.wait()[1] == 0
assert work(4) == arena
print(client.download(kept).sum())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"4.0\n"), done.stderr
