"""PyTorch tensors on the server's GPU."""

import asyncio
import ctypes
import dataclasses
from unittest import mock

import pytest
import torch

import attnd
from attnd._core._pytorch import stream_ordered
from attnd._remote import _copies, _cuda
from loads import (
    DENSE,
    LAYER,
    LAYOUTS,
    WINDOW,
    assert_same,
    delete_behind_its_back,
    large,
    mapped,
    medium,
    same,
    settled,
)
from oracle import qkv
from proxies import relay
from servers import serve

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU"),
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
]


def on_gpu(tensors):
    return [x.cuda() for x in tensors]


def is_address_mapped(address):
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    status = driver.cuMemRetainAllocationHandle(ctypes.byref(handle), ctypes.c_void_p(address))
    return status == 0 and driver.cuMemRelease(handle) == 0


def keep_the_stream_busy():
    torch.cuda._sleep(100_000_000)


def test_ordinary_tensors_go_through_a_device_arena(client):
    q, k, v = large()
    assert client.path == "cuda_ipc"
    moved = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in on_gpu((q, k, v))]
    got = client.forward(DENSE, *moved, return_lse=True)
    assert (got.path, got.out.device, got.lse.device) == ("cuda_ipc", *2 * [moved[0].device])
    assert_same(got, client.forward(DENSE, q, k, v, return_lse=True))
    gradients = client.backward(DENSE, *moved, moved[0])
    assert gradients.path == "cuda_ipc"
    assert_same(gradients, client.backward(DENSE, q, k, v, q), exact=False)


def test_steps_of_both_families_give_the_bits_that_they_do_from_the_host(client):
    scan = dataclasses.replace(LAYER, op=attnd.GatedLinear(), kv_heads=4)
    layers = [dataclasses.replace(LAYER, op=WINDOW, kv_heads=4), scan]
    with client.create_session(layers) as first, client.create_session(layers) as second:
        for tokens in (900, 1):
            for layer in (0, 1):
                tensors = qkv(tokens, kv_heads=4)
                got = first.step(layer, *on_gpu(tensors))
                assert (got.path, got.out.is_cuda) == ("cuda_ipc", True)
                assert_same(got, second.step(layer, *tensors))


@pytest.mark.parametrize("place", [torch.empty_like, None], ids=["ordinary", "mapped"])
@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "asyncio"])
def test_a_call_waits_for_the_current_stream(client, place, blocking):
    tensors = large()
    want, sources = client.forward(DENSE, *tensors).out, on_gpu(tensors)

    async def main():
        async with await attnd.aio.connect(client.address) as aio:
            maker = client if blocking else aio

            async def call(method, *arguments, **options):
                result = method(*arguments, **options)
                return result if blocking else await result

            *inputs, out = [
                place(x) if place else await call(maker.empty_like, x)
                for x in (*sources, sources[0])
            ]
            await call(maker.forward, DENSE, *(x.zero_() for x in inputs), into=out)
            with torch.cuda.stream(torch.cuda.Stream()):
                keep_the_stream_busy()
                for target, source in zip(inputs, sources, strict=True):
                    target.copy_(source)
                out.zero_()
                result = await call(maker.forward, DENSE, *inputs, into=out)
            assert result.path == "cuda_ipc"
            assert same(out, want)

    asyncio.run(main())


def test_mapped_tensors_send_only_references_and_free_their_memory(client, address):
    tensors = medium(torch.bfloat16)
    before = settled(client).device_buffer_bytes
    with relay(address) as proxy, attnd.connect(proxy.address) as other:
        q, k, v = (mapped(other, x) for x in on_gpu(tensors))
        out = other.empty((2, *q.shape[1:]), "bfloat16", device="cuda").fill_(7)
        assert other.is_mapped(out[1:])
        assert other.forward(DENSE, q, k, v, into=out[1:]).path == "cuda_ipc"
        assert len(*proxy.sent("Forward")) < 400
        assert same(out[1:], client.forward(DENSE, *tensors).out)
        assert (out[0] == 7).all()
        keep_the_stream_busy()
        out += 1
        start = out.data_ptr()
        assert is_address_mapped(start)
        del q, k, v, out
        assert not is_address_mapped(start)
        torch.cuda.synchronize()
        assert settled(other).device_buffer_bytes == before


def test_a_mapped_tensor_whose_buffer_is_lost_keeps_its_values(client):
    q, k, v = medium()
    twin = mapped(client, q.cuda())
    region = client._executor._home.regions.find(twin.data_ptr(), 1)
    delete_behind_its_back(client, [region.buffer_id])
    assert_same(client.forward(DENSE, twin, k, v), client.forward(DENSE, q, k, v))


def test_uploads_stay_on_the_gpu(client, address):
    q = large()[0].cuda()
    with relay(address) as proxy, attnd.connect(proxy.address) as other:
        back = other.download(other.upload(q))
        assert back.equal(q)
        assert proxy.sent("WriteBuffer") == proxy.sent("ReadBuffer") == []
        assert other.download(other.upload(q, location="host")).equal(q)


def check_falls_back(client, path):
    tensors = large()
    got = client.forward(DENSE, *on_gpu(tensors))
    assert (got.path, client.path, got.out.is_cuda) == (path, path, True)
    assert_same(got, client.forward(DENSE, *tensors))
    x = client.empty(8, "float32", device="cuda")
    assert (x.is_cuda, client.is_mapped(x)) == (True, False)


def test_another_gpu_falls_back_to_shared_memory(address):
    def move(info):
        info.gpu_uuid = 32 * "0"

    with relay(address, move) as proxy, attnd.connect(proxy.address) as client:
        check_falls_back(client, "shared_memory")


def test_a_failed_import_falls_back_to_shared_memory(client):
    with mock.patch.object(_cuda, "_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR", 0):
        check_falls_back(client, "shared_memory")


@pytest.mark.parametrize("in_model", [False, True])
def test_results_are_complete_on_return_or_at_least_outlast_the_next_call(client, in_model):
    tensors, queue, side = [qkv(1), qkv(16)], _copies.queue, torch.cuda.Stream()
    want = [client.forward(DENSE, *x).out for x in tensors]
    first, second = on_gpu(tensors[0]), [mapped(client, x) for x in on_gpu(tensors[1])]
    into = torch.zeros_like(first[0])

    def queue_late(pairs):
        torch.cuda._sleep(1_000_000_000 if pairs[0][0] is into else 0)
        queue(pairs)

    with mock.patch.object(_copies, "queue", queue_late):
        (stream_ordered(client.forward) if in_model else client.forward)(DENSE, *first, into=into)
    assert torch.cuda.current_stream().query() != in_model
    with torch.cuda.stream(side):  # This call's result covers that one's place in the arena.
        assert same(client.forward(DENSE, *second).out, want[1])
    assert same(into, want[0])


def test_a_models_small_call_waits_for_the_gpu_once(address):
    tensors = qkv(2)
    strided = [LAYOUTS["transposed"](x) for x in on_gpu(tensors)]
    for path, taken in [("cuda_ipc", "cuda_ipc"), ("striped", "inline")]:
        with attnd.connect(address, path=path) as client, client.create_session([LAYER]) as session:
            want = session.step(0, *tensors)
            drain = torch.cuda.Stream.synchronize
            with mock.patch.object(
                torch.cuda.Stream, "synchronize", autospec=True, side_effect=drain
            ) as waits:
                keep_the_stream_busy()
                got = stream_ordered(session.step)(
                    0, *(x.neg().neg_() for x in strided), replace=True
                )
            assert (got.path, waits.call_count) == (taken, 1)
            assert_same(got, want)


def test_small_calls_go_inline_if_the_server_has_no_room_for_an_arena(device):
    tensors = qkv(2)
    with (
        serve("--max-buffers", "1", device=device) as address,
        attnd.connect(address) as client,
        client.create_buffer(8),
    ):
        got = client.forward(DENSE, *on_gpu(tensors))
        assert got.path == "inline"
        assert_same(got, client.forward(DENSE, *tensors))


@pytest.mark.usefixtures("grpc_library")
@pytest.mark.parametrize("layout", ["transposed", "strided", "offset", "lazily-negated"])
def test_stripes_take_cuda_tensors_of_any_layout_after_their_kernels(address, layout):
    tensors = large()
    with attnd.connect(address, path="striped") as client:
        want, sources = client.forward(DENSE, *tensors, return_lse=True), on_gpu(tensors)
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_the_stream_busy()
            *inputs, out = [LAYOUTS[layout](x + 0) for x in (*sources, sources[0])]
            got = client.forward(DENSE, *inputs, into=out, return_lse=True)
            assert client.download(client.upload(inputs[0])).equal(sources[0])
        assert (got.path, got.out is out, got.lse.is_cuda) == ("striped", True, True)
        assert_same(dataclasses.replace(got, out=out.resolve_neg()), want)


@pytest.mark.parametrize("path", ["striped", "shared_memory"])
def test_a_lower_ceiling_copies_through_the_host(address, path):
    with attnd.connect(address, path=path) as client:
        check_falls_back(client, path)


def test_a_call_over_the_servers_limit(client, device):
    tensors = large()
    with (
        serve("--max-call-bytes", "2MiB", device=device) as address,
        attnd.connect(address) as small,
    ):
        got = small.forward(DENSE, *on_gpu(tensors))
    assert got.path == "cuda_ipc"
    assert_same(got, client.forward(DENSE, *tensors))
