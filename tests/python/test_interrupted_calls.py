"""Ctrl-C and cancellation leave no session or buffer, and find an embedded engine's loop free."""

import asyncio
import contextlib
import io
import queue
import signal
import threading
from unittest import mock

import numpy as np
import pytest

import attnd
from attnd._core._owner import Owner
from attnd._core._snapshots import CHUNK_BYTES
from attnd._core._threads import Gate
from attnd._core._upkeep import Upkeep
from attnd._embedded._library import Engine
from attnd._remote._local import Connection
from loads import LAYER, settled
from oracle import qkv
from test_recovery import wait_until

HASHES = bytes(range(16))
MADE = ["session", "fork", "prefix", "import", "buffer", "tensor"]


@pytest.fixture
def embedded(device):
    with attnd.embed(device=device, max_sessions=77) as client:  # An engine of its own.
        yield client


@pytest.fixture
def original(request):
    """A session with a kept prefix, in the test's `client` or `embedded`."""
    client = request.getfixturevalue("client" if "client" in request.fixturenames else "embedded")
    with client.create_session([LAYER]) as session:
        session.store(0, *qkv(1)[1:])
        assert session.keep_prefix(HASHES)
        yield session
    client.forget_prefixes()


def maker(made, client, session, original):
    original.export(snapshot := io.BytesIO())
    return {
        "session": lambda: client.create_session([LAYER]),
        "fork": session.fork,
        "prefix": lambda: client.find_prefix(HASHES),
        "import": lambda: client.import_session(io.BytesIO(snapshot.getvalue())),
        "buffer": lambda: client.create_buffer(8),
        "tensor": lambda: client.upload(qkv(1)[0]),
    }[made]


def counts(client):
    info = settled(client)
    return info.sessions, info.buffers


@contextlib.contextmanager
def once_after(cls, name, action):
    """Calls `action` as that method first returns. Leaving the block lets that call go on."""
    method, actions, left = getattr(cls, name), [action], threading.Event()

    def wrapper(self, *arguments, **keywords):
        result = method(self, *arguments, **keywords)
        if actions and not threading.current_thread().name.startswith("attnd-"):
            actions.pop()()
            if threading.current_thread() is not threading.main_thread():
                left.wait(60)
        return result

    try:
        with mock.patch.object(cls, name, wrapper):
            yield
    finally:
        left.set()
    assert not actions


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize("made", MADE)
def test_what_an_interrupted_embedded_call_made_is_deleted(embedded, original, device, made):
    before = counts(embedded)
    with attnd.embed(device=device, max_sessions=77) as client:
        make = maker(made, client, client.resume_session(original.id), original)
        with once_after(Engine, "_invoke", ctrl_c), pytest.raises(KeyboardInterrupt):
            make()
    wait_until(lambda: counts(embedded) == before)


@pytest.mark.parametrize("made", MADE)
def test_what_a_cancelled_embedded_call_made_is_deleted(embedded, original, device, made):
    async def main():
        aio = await attnd.aio.embed(device=device, max_sessions=77)
        make = maker(made, aio, await aio.resume_session(original.id), original)
        loop, task = asyncio.get_running_loop(), asyncio.create_task(make())
        with once_after(Engine, "_invoke", lambda: loop.call_soon_threadsafe(task.cancel)):
            with pytest.raises(asyncio.CancelledError):
                await task
            await aio.close()  # Before the reply.

    before = counts(embedded)
    asyncio.run(main())
    wait_until(lambda: counts(embedded) == before)


@pytest.mark.also_embedded
@pytest.mark.parametrize("made", MADE)
def test_what_is_interrupted_while_it_gets_its_handle_is_deleted(client, original, made):
    before, make = counts(client), maker(made, client, original, original)
    with (
        mock.patch.object(Upkeep, "_hold", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        make()
    assert counts(client) == before


@pytest.mark.also_embedded
@pytest.mark.parametrize("method", ["create_session", "fork_sessions"])
def test_an_interrupt_loses_no_session_on_its_way_to_a_cache(client, method):
    owner = Owner(client, None)
    with once_after(attnd.Client, method, ctrl_c), pytest.raises(KeyboardInterrupt):
        owner.create(owner, [LAYER], 3)
    owner.close()
    wait_until(lambda: not client.list_sessions())


def test_no_call_waits_for_the_engine_in_the_event_loop(device, tmp_path):
    invoke, threads = Engine._invoke, set()

    def noting(*arguments):
        threads.add(threading.current_thread())
        return invoke(*arguments)

    async def main():
        async with await attnd.aio.embed(device=device, state_dir=tmp_path) as aio:
            with mock.patch.object(Engine, "_invoke", noting):
                async with await aio.create_session([LAYER]) as session:
                    await session.sync()
                    await session.truncate(0)
                    await aio.info()
                x = qkv(3)[0].transpose(1, 2)
                there = await aio.upload(x)
                assert (await aio.download(there, into=x * 0)).equal(x)

    asyncio.run(main())
    assert threads
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_cancelled_embedded_copy_goes_no_further(device, direction):
    ones, zeros = np.ones(CHUNK_BYTES // 2, "f4"), np.zeros(CHUNK_BYTES // 2, "f4")
    call, close, closing = Engine.call, Gate.close, queue.SimpleQueue()

    def announced(gate):
        gate.closed = True
        closing.put(None)
        close(gate)

    async def main():
        async with await attnd.aio.embed(device=device) as aio:
            there = await aio.upload(zeros if direction == "upload" else ones)

            def cancelling(engine, method, request):
                if method in ("WriteBuffer", "ReadBuffer"):
                    loop.call_soon_threadsafe(task.cancel)
                    closing.get(timeout=10)
                return call(engine, method, request)

            loop = asyncio.get_running_loop()
            task = asyncio.create_task(
                aio.upload(ones, into=there)
                if direction == "upload"
                else aio.download(there, into=zeros)
            )
            with (
                mock.patch.object(Engine, "call", cancelling),
                mock.patch.object(Gate, "close", announced),
                pytest.raises(asyncio.CancelledError),
            ):
                await task
            return await aio.download(there) if direction == "upload" else zeros

    assert asyncio.run(main()).sum() == CHUNK_BYTES // 4  # The first of two chunks.


def test_a_connection_that_was_interrupted_before_it_had_a_socket_is_collected_quietly():
    Connection.__new__(Connection).__del__()
