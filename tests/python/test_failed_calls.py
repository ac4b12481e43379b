"""A call that fails keeps nothing of its caller's alive.

An exception holds the frames that it has passed, and their callers'. If one of those still holds
the exception, all their tensors and caches wait for Python's cycle collector.
"""

import asyncio
import contextlib
import inspect
import io
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import attnd
import attnd.split
from interrupts import frozen
from loads import DENSE, LAYER, large
from oracle import qkv
from servers import launch, serve

pytestmark = [
    pytest.mark.usefixtures("no_cycle_collector"),
    pytest.mark.parametrize("api", [attnd, attnd.aio], ids=["blocking", "asyncio"]),
]
on_each_path = pytest.mark.parametrize("path", ["inline", "striped", "shared_memory"])


class FaultyFile(io.RawIOBase):
    def read(self, size):
        raise OSError("The disk has gone.")

    def write(self, data):
        raise OSError("The disk has gone.")


# Each gets what `prepare` made, and the tensors of `large`.
REFUSED = {
    "info": lambda x, *_: x.deleted.info(),
    "fork": lambda x, *_: x.deleted.fork(),
    "truncate": lambda x, *_: x.deleted.truncate(0),
    "small step": lambda x, *_: x.deleted.step(0, *qkv(1)),
    "large attend": lambda x, q, *_: x.deleted.attend(0, q),
    "forward": lambda x, *tensors: x.client.forward(attnd.Dense(window=-1), *tensors),
    "write": lambda x, q, *_: x.buffer.write(q.numpy()),
    "read": lambda x, *_: x.buffer.read(),
    "export": lambda x, *_: x.deleted.export(io.BytesIO()),
    "export to a faulty file": lambda x, *_: x.live.export(FaultyFile()),
    "import": lambda x, *_: x.client.import_session(io.BytesIO(b"not a snapshot")),
    "import from a faulty file": lambda x, *_: x.client.import_session(FaultyFile()),
}
UNANSWERED = {
    "info": lambda x, *_: x.live.info(),
    "create": lambda x, *_: x.client.create_session([LAYER]),
    "small step": lambda x, *_: x.live.step(0, *qkv(1)),
    "large forward": lambda x, *tensors: x.client.forward(DENSE, *tensors),
    "export": lambda x, *_: x.live.export(io.BytesIO()),
}


async def result_of(call):
    return await call if inspect.isawaitable(call) else call


@contextlib.asynccontextmanager
async def prepare(api, address, **options):
    """A client, a live session, and a session and a buffer that have been deleted."""
    client = await result_of(api.connect(address, retry=0, **options))
    live, deleted = [await result_of(client.create_session([LAYER])) for _ in range(2)]
    buffer = await result_of(client.create_buffer(8 << 20))
    await result_of(live.step(0, *qkv(1)))
    await result_of(client.forward(DENSE, *large()))
    await result_of(deleted.delete())
    await result_of(buffer.delete())
    try:
        yield SimpleNamespace(client=client, live=live, deleted=deleted, buffer=buffer)
    finally:
        with contextlib.suppress(attnd.UnavailableError):
            await result_of(live.delete())
        await result_of(client.close())


async def assert_let_go(calls, given, *, fail=True, timeout=None):
    async def make(call):
        tensors, failed = large(), False
        try:
            with attnd.timeout(timeout):
                await result_of(call(given, *tensors))
        except (attnd.AttndError, OSError):
            failed = True
        assert failed == fail
        return weakref.ref(tensors[0])

    def kept():
        return [name for name, tensor in tensors.items() if tensor() is not None]

    tensors = {name: await make(call) for name, call in calls.items()}
    deadline = time.monotonic() + 30  # A helper thread may let go a moment after the call.
    while kept() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    assert kept() == []


@on_each_path
@pytest.mark.usefixtures("grpc_library")
def test_a_refused_call_lets_go_of_its_tensors(api, address, path):
    async def main():
        async with prepare(api, address, path=path) as given:
            await assert_let_go(REFUSED, given)

    asyncio.run(main())


def test_a_refused_embedded_call_lets_go_of_its_tensors(api, device, monkeypatch):
    async def main():
        async with prepare(api, "embedded") as given:
            await assert_let_go(REFUSED, given)

    monkeypatch.setenv("ATTND_DEVICE", device)
    asyncio.run(main())


@on_each_path
@pytest.mark.usefixtures("grpc_library")
def test_an_unanswered_call_lets_go_of_its_tensors(api, path):
    async def main():
        with launch() as (server, address):
            async with prepare(api, address, path=path) as given:
                with frozen(server):
                    await assert_let_go(UNANSWERED, given, timeout=0.05)
                server.kill()
                server.wait()
                await assert_let_go(UNANSWERED, given)

    asyncio.run(main())


def test_a_call_that_finds_no_room_for_a_buffer_lets_go_of_its_tensors(api):
    async def main(address):
        client = await result_of(api.connect(address))
        calls = {"forward": lambda x, *tensors: x.forward(DENSE, *tensors)}
        await assert_let_go(calls, client, fail=False)  # It goes inline instead.
        huge = np.zeros((1, 2**21, 4, 64), "f4")
        calls = {"too large to go inline": lambda x, _, k, v: x.forward(DENSE, huge, k, v)}
        await assert_let_go(calls, client)
        await result_of(client.close())

    with serve("--host-buffer-bytes", "1MiB") as address:
        asyncio.run(main(address))


def test_a_refused_call_of_a_split_session_lets_go_of_its_tensors(api):
    split = attnd.split if api is attnd else attnd.split.aio
    calls = {name: REFUSED[name] for name in ("info", "fork", "small step", "large attend")}
    calls["import"] = lambda x, *_: split.import_session(x.clients, [io.BytesIO(), FaultyFile()])

    async def main(*addresses):
        clients = [await result_of(api.connect(address)) for address in addresses]
        session = await result_of(split.create_session(clients, [LAYER]))
        await result_of(session.step(0, *qkv(1)))
        await result_of(session.delete())
        await assert_let_go(calls, SimpleNamespace(clients=clients, deleted=session))
        for client in clients:
            await result_of(client.close())

    with serve() as first, serve() as second:
        asyncio.run(main(first, second))
