import asyncio
import inspect

import pytest
import torch

import attnd
from loads import DENSE, assert_same, large
from oracle import check, qkv

pytestmark = pytest.mark.also_embedded

CAUSAL = attnd.Dense(causal=True)
LAYER = attnd.Layer(CAUSAL, dtype="float32", query_heads=4, kv_heads=2, key_dim=64)


def run(address, test, path=None):
    async def main():
        async with await attnd.aio.connect(address, path=path) as client:
            await test(client)
            assert await client.list_sessions() == []

    asyncio.run(main())


@pytest.mark.parametrize("name", ["Client", "Session", "Batch", "Buffer"])
def test_both_clients_have_the_same_methods(name):
    def signatures(cls):
        methods = inspect.getmembers(cls, inspect.isfunction)
        return {key: str(inspect.signature(f)) for key, f in methods if not key.startswith("_")}

    assert signatures(getattr(attnd.aio, name)) == signatures(getattr(attnd, name))


def test_stateless_calls_give_what_the_blocking_client_gets(client):
    q, k, v = qkv(70)

    async def test(aio):
        result, gradients = await asyncio.gather(
            aio.forward(CAUSAL, q, k, v, return_lse=True), aio.backward(CAUSAL, q, k, v, q)
        )
        check(result, q, k, v)
        torch.testing.assert_close(gradients.d_k, client.backward(CAUSAL, q, k, v, q).d_k)
        with pytest.raises(attnd.InvalidArgumentError, match="5 heads") as refusal:
            await aio.forward(CAUSAL, *qkv(8, heads=12, kv_heads=5))
        assert refusal.value.reason == "INVALID_ARGUMENT"

    run(client.address, test)


def test_sessions_step_at_once_and_in_a_batch(address):
    async def generate(session):
        q, k, v = qkv(1, 20)
        await session.store(0, k[:, :19], v[:, :19])
        await session.step(0, *qkv(5))
        check(await session.step(0, q, k[:, 19:], v[:, 19:], replace=True), q, k, v)
        check(await session.attend(0, q), q, k, v)

    async def test(client):
        async with await client.create_session([LAYER]) as first:
            second = await client.create_session([LAYER])
            await asyncio.gather(generate(first), generate(second))
            assert len(await client.list_sessions()) == 2
            await attnd.aio.Batch({first: 2, second: 3}).step(0, *qkv(5))
            assert (await first.info()).tokens == 22
            assert (await client.resume_session(second.id)).length(0) == 23
            await second.delete()

    run(address, test)


def test_a_cancelled_step_can_be_sent_again(address):
    async def test(client):
        async with await client.create_session([LAYER]) as session:
            task = asyncio.create_task(session.step(0, *qkv(30)))
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            q, k, v = qkv(7)
            check(await session.step(0, q, k, v), q, k, v)
            assert (await session.info()).tokens == 7

    run(address, test)


def test_connecting_to_nothing_is_unavailable(tmp_path):
    with pytest.raises(attnd.UnavailableError, match="Is attnd running"):
        asyncio.run(attnd.aio.connect(f"unix:{tmp_path}/none"))


@pytest.mark.server_only
@pytest.mark.parametrize("path", attnd.PATHS[:4])
def test_every_path_gives_what_the_blocking_client_gets(client, path):
    calls, steps = [large() for _ in range(3)], [qkv(1), qkv(300)]

    async def test(aio):
        assert aio.path == path
        results = await asyncio.gather(*(aio.forward(DENSE, *x) for x in calls))
        for tensors, got in zip(calls, results, strict=True):
            assert got.path == ("striped" if path == "local_socket" else path)
            assert_same(got, client.forward(DENSE, *tensors))
        async with await aio.create_session([LAYER]) as session:
            results = [await session.step(0, *x) for x in steps]
        assert results[1].path == ("inline" if path == "striped" else path)
        with client.create_session([LAYER]) as session:
            for tensors, got in zip(steps, results, strict=True):
                assert_same(got, session.step(0, *tensors))

    run(client.address, test, path)


@pytest.mark.server_only
def test_buffers_and_mapped_arrays(client):
    q, k, v = large()

    async def test(aio):
        out = await aio.empty_like(q)
        assert aio.is_mapped(out)
        async with await aio.create_buffer(k.nbytes) as buffer:
            await buffer.write(k)
            await buffer.renew()
            assert await buffer.read() == k.numpy().tobytes()
            keys, lse = buffer.tensor(k.shape, k.dtype), await aio.allocate(q.shape[:3], q.dtype)
            await aio.forward(DENSE, await aio.upload(q), keys, v, into={"out": out, "lse": lse})
        want = client.forward(DENSE, q, k, v, return_lse=True)
        assert out.equal(want.out)
        assert (await aio.download(lse)).equal(want.lse)
        with pytest.raises(attnd.NotFoundError):
            await buffer.read()

    run(client.address, test)
