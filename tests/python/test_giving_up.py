"""Calls that time out or are cancelled end on time, write nothing later, and leave nothing."""

import asyncio
import contextlib
import io
import signal
import threading
import time
from unittest import mock

import grpc
import numpy as np
import pytest
import torch

import attnd
from attnd import errors
from attnd._core import _arrays
from attnd._remote import _channel, _dialer, _link, _local, _messages, _router
from interrupts import frozen
from loads import DENSE, LAYER, assert_same, large, mapped, medium, same, settled
from oracle import qkv
from proxies import relay
from servers import launch, serve
from test_recovery import wait_until


@contextlib.contextmanager
def timed_out():
    with pytest.raises(attnd.UnavailableError) as failure:
        yield
    assert failure.value.reason == "TIMED_OUT"


@pytest.mark.parametrize("path", ["inline", "striped", "shared_memory"])
@pytest.mark.usefixtures("grpc_library")
def test_every_call_ends_at_its_timeout_and_a_step_can_be_sent_again(path):
    token, big = qkv(1), large()
    with launch() as (server, address), attnd.connect(address, path=path) as client:
        session, buffer = client.create_session([LAYER] * 3), client.create_buffer(8 << 20)
        session.step(0, *token)
        session.export(snapshot := io.BytesIO())
        client.forward(DENSE, *big)
        calls = [
            lambda: session.export(io.BytesIO()),
            lambda: client.import_session(io.BytesIO(snapshot.getvalue())),
            session.fork,
            lambda: session.step(0, *token),
            lambda: session.attend(1, token[0]),
            lambda: session.truncate(0, [2]),
            lambda: client.forward(DENSE, *big),
            lambda: client.forward(DENSE, *token),
            lambda: client.create_session([LAYER]),
            lambda: client.upload(token[0]),
            buffer.read,
            client.info,
        ]
        with frozen(server):
            for call in calls:
                with timed_out(), attnd.timeout(0.05):
                    call()
        session.step(0, *token)
        assert session.info().layers[0].length == 2


@pytest.mark.parametrize(
    ("path", "native"), [("inline", "on"), ("inline", "off"), ("local_socket", "on")]
)
def test_a_client_can_give_each_call_a_timeout(path, native, monkeypatch):
    monkeypatch.setenv("ATTND_NATIVE", native)
    token = qkv(1)

    async def main():
        async with await attnd.aio.connect(address, path=path, call_timeout=2) as aio:
            session = await aio.create_session([LAYER])
            await session.step(0, *token)
            with frozen(server), timed_out():
                await session.step(0, *token)
            await session.step(0, *token)
            assert (await session.info()).tokens == 2

    with launch() as (server, address):
        asyncio.run(main())
        with pytest.raises(ValueError, match="call_timeout is 0"):
            attnd.connect(address, call_timeout=0)


def test_a_timeout_ends_the_retries():
    with serve() as address:
        client = attnd.connect(address, retry=3600, call_timeout=0.2)
    with client, timed_out():
        client.create_session([LAYER])


@contextlib.contextmanager
def held_back(address):
    """Each request for a computation is interrupted unsent. Yields a function that sends them."""
    held, channel = [], _channel.Channel(_dialer.Dialer(address))
    call = _link.BlockingLink.call

    async def hold(link, method, request, *more):
        if method not in ("Forward", "WriteBuffer"):
            return await call(link, method, request, *more)
        held.append((method, request))
        raise KeyboardInterrupt

    def deliver():
        assert held
        for method, request in held:
            with pytest.raises(attnd.AttndError, match="withdrawn"):
                channel.call(method, request, "")
        channel.close()

    with mock.patch.object(_link.BlockingLink, "call", hold), pytest.raises(KeyboardInterrupt):
        yield deliver


def test_a_late_call_does_not_write_to_a_mapped_array(client):
    q, k, v = qkv(5)
    out = mapped(client, q)
    with held_back(client.address) as deliver:
        client.forward(DENSE, q, k, v, into=out)
    deliver()
    assert same(out, q)
    assert client.is_mapped(out)


@pytest.mark.parametrize("call", ["forward", "upload"])
def test_a_late_call_does_not_write_to_a_buffer_that_has_been_used_again(client, call):
    q, k, v = qkv(5)
    out = client.allocate(q.shape, q.dtype)
    with held_back(client.address) as deliver:
        client.forward(DENSE, q, k, v, into=out) if call == "forward" else client.upload(
            -q, into=out
        )
    client.upload(q, into=out)
    deliver()
    assert same(client.download(out), q)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_mapped_array_is_taken_back_from_a_server_that_does_not_answer(device, on_gpu):
    if on_gpu and device == "cpu":
        pytest.skip("it needs a GPU")
    q, k, v = (x.to("cuda" if on_gpu else "cpu") for x in qkv(5))
    with launch(device=device) as (server, address), attnd.connect(address) as client:
        out, session = mapped(client, q), client.create_session([LAYER])
        want = session.step(0, q, k, v)
        assert client.is_mapped(out)
        # On a GPU any other q goes through an arena, which is deleted when the call is given up.
        q = mapped(client, q)
        exchange, channel = _router._Attempt._exchange, _channel.Channel(_dialer.Dialer(address))
        late = []

        async def unanswered(attempt, call_id):
            late.append(b"".join(_messages.encode(attempt.work, attempt.places, call_id)))
            with frozen(server):
                return await exchange(attempt, call_id)

        with (
            mock.patch.object(_router._Attempt, "_exchange", unanswered),
            mock.patch("attnd._remote._withdrawal.withdraw", side_effect=errors.timed_out()),
            timed_out(),
            attnd.timeout(0.5),
        ):
            session.attend(0, q, into=out)
        out.copy_(-q)
        channel.call("Step", late[0], "")  # The server does write its result, but not here.
        channel.close()
        assert same(out, -q)
        assert not client.is_mapped(out)
        assert_same(session.attend(0, q, into=out), want)


@pytest.mark.parametrize("path", ["striped", "shared_memory"])
def test_no_thread_goes_on_copying_after_a_cancellation(address, path, monkeypatch):
    monkeypatch.setenv("ATTND_NATIVE", "off")  # The copies that are slowed here are Python's.
    q, k, v = large()
    out, copying, ended = torch.zeros_like(q), threading.Event(), []

    def slowly(copy):
        def wrapper(target, source):
            if _arrays.may_overlap(torch.as_tensor(target), out):
                copying.set()
                time.sleep(0.3)
                ended.append(time.monotonic())
            copy(target, source)

        return wrapper

    async def main():
        async with await attnd.aio.connect(address, path=path) as aio:
            task = asyncio.create_task(aio.forward(DENSE, q, k, v, into=out))
            await asyncio.to_thread(copying.wait)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            raised = time.monotonic()
            await asyncio.sleep(0.5)
            assert max(ended) < raised

    with (
        mock.patch("attnd._core._arrays.copy", slowly(_arrays.copy)),
        mock.patch("numpy.copyto", slowly(np.copyto)),
    ):
        asyncio.run(main())


@pytest.mark.parametrize("made", ["arena", "tensor", "mapped", "buffer", "session", "fork"])
def test_what_a_cancelled_call_was_making_is_deleted(client, made):
    call, before = _link.AsyncLink._call, settled(client)

    async def main():
        async with (
            await attnd.aio.connect(client.address) as aio,
            await aio.create_session([LAYER]) as session,
        ):
            make = {
                "arena": lambda: aio.forward(DENSE, *large()),
                "tensor": lambda: aio.upload(qkv(1)[0]),
                "mapped": lambda: aio.empty(4, "float32"),
                "buffer": lambda: aio.create_buffer(8),
                "session": lambda: aio.create_session([LAYER]),
                "fork": session.fork,
            }[made]

            async def answered_too_late(link, *arguments):
                reply = await call(link, *arguments)
                task.cancel()
                await asyncio.sleep(0.05)
                return reply

            with (
                mock.patch.object(_link.AsyncLink, "_call", answered_too_late),
                pytest.raises(asyncio.CancelledError),
            ):
                await (task := asyncio.create_task(make()))

    asyncio.run(main())
    assert (client.info().buffers, client.info().sessions) == (before.buffers, before.sessions)


def test_what_an_interrupted_call_was_making_is_deleted(client):
    before = settled(client).buffers

    def interrupt_main_thread():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)

    with relay(client.address) as proxy, attnd.connect(proxy.address) as other:
        proxy.before_reply["CreateBuffer"] = interrupt_main_thread
        with pytest.raises(KeyboardInterrupt):
            other.create_buffer(8)
        wait_until(lambda: proxy.sent("DeleteBuffer") and client.info().buffers == before)


@pytest.mark.parametrize("code", [grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN], ids=str)
@pytest.mark.usefixtures("grpc_library")
def test_a_stream_that_a_proxy_resets_is_retried(client, code):
    with relay(client.address) as proxy, attnd.connect(proxy.address, path="inline") as other:
        proxy.loss = code
        proxy.lose += ["StreamSteps", "CreateSession"]
        with other.create_session([LAYER], ttl=1) as session:
            session.step(0, *qkv(5))
            assert (proxy.lose, session.info().tokens) == ([], 5)
    wait_until(lambda: not client.list_sessions())


def test_calls_that_the_local_socket_has_no_room_for_go_by_grpc():
    token, tensors = qkv(1), medium()
    with serve("--max-calls", "8") as address, attnd.connect(address) as client:
        endpoint, taken = client._executor._home.endpoint, []
        with contextlib.suppress(_local.BusyError):
            taken.extend(endpoint.connect() for _ in range(100))
        with client.create_session([LAYER]) as session:
            assert session.step(0, *token).path == "inline"
            assert client.forward(DENSE, *tensors).path == "inline"
            taken.clear()
            wait_until(lambda: session.step(0, *token).path == "local_socket")
