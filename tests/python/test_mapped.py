"""Arrays that live in host memory which the server shares."""

from pathlib import Path

import numpy as np
import pytest
import torch

import attnd
from loads import DENSE, LAYER, assert_same, large, mapped, medium, same, settled, to_numpy
from oracle import qkv
from proxies import relay


def test_the_type_says_which_library_makes_the_array(client):
    for dtype, device, kind in [
        ("bfloat16", None, np.ndarray),
        (np.int32, None, np.ndarray),
        (torch.bool, None, torch.Tensor),
        ("float16", "cpu", torch.Tensor),
    ]:
        x = client.empty((3, 5), dtype, device=device)
        assert (type(x), x.shape, client.is_mapped(x)) == (kind, (3, 5), True)
    assert client.empty((0, 5), "float32").shape == (0, 5)
    assert client.empty((), torch.float32).shape == ()


@pytest.mark.parametrize("convert", [torch.as_tensor, to_numpy], ids=["torch", "numpy"])
def test_only_references_travel(client, address, convert):
    q, k, v = tensors = [convert(x) for x in medium(torch.bfloat16)]
    with relay(address) as proxy, attnd.connect(proxy.address) as other:
        inputs = [mapped(other, x) for x in tensors]
        out = other.empty((2, *q.shape[1:]), q.dtype)
        out[...] = 7
        proxy.calls.clear()
        got = other.forward(DENSE, inputs[0][:, 100:], *inputs[1:], into=out[1:, :412])
        assert [method for method, _ in proxy.calls] == ["Forward"]
    assert len(*proxy.sent("Forward")) < 400
    assert got.path == "shared_memory"
    assert same(out[1:, :412], client.forward(DENSE, q[:, 100:], k, v).out)
    assert (out[0] == 7).all()
    assert (out[1, 412:] == 7).all()


def test_steps_read_what_the_array_holds_now(client):
    q, k, v, out = (client.empty_like(x) for x in [*qkv(3), qkv(3)[0]])
    with client.create_session([LAYER] * 2) as session:
        for _ in range(3):
            tensors = qkv(3)
            for target, x in zip((q, k, v), tensors, strict=True):
                target.copy_(x)
            got = session.step(0, q, k, v, into=out)
            assert (got.out is out, got.path) == (True, "shared_memory")
            assert_same(got, session.step(1, *tensors))


def test_a_strided_part_is_copied_and_may_mix_with_the_rest(client):
    q, k, v = large()
    big = mapped(client, q)
    for part in (big[:, ::2], big.transpose(1, 2), big.numpy()[:, ::-1]):
        assert not client.is_mapped(part)
    got = client.forward(DENSE, big[:, ::2], mapped(client, k), client.upload(v))
    assert_same(got, client.forward(DENSE, q[:, ::2], k, v))


def test_the_buffer_lasts_as_long_as_any_view_and_holds_no_file(client):
    def files():
        return len(list(Path("/proc/self/fd").iterdir()))

    client.empty(1, "float32")
    before, opened = settled(client).buffers, files()
    parts = [client.empty(1000, dtype)[10:] for dtype in 10 * ["float32", torch.float32]]
    assert settled(client).buffers == before + 20
    assert files() < opened + 10
    address = parts[0].ctypes.data
    del parts
    assert settled(client).buffers == before
    assert client._executor._home.regions.find(address, 4) is None


def test_an_array_outlives_its_client_as_ordinary_memory(client, address):
    q, k, v = medium()
    with attnd.connect(address) as other:
        twin = mapped(other, q)
    assert not other.is_mapped(twin)
    assert_same(client.forward(DENSE, twin, k, v), client.forward(DENSE, q, k, v))


def test_a_lower_ceiling_gives_ordinary_memory(address):
    with attnd.connect(address, path="local_socket") as client:
        assert not client.is_mapped(client.empty(8, "float32"))


def test_autograd_notices_that_a_saved_tensor_was_overwritten(client):
    q, k, v = qkv(4)
    out = mapped(client, q)
    loss = (out * torch.ones_like(q, requires_grad=True)).sum()
    client.forward(DENSE, q, k, v, into=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
