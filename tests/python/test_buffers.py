"""Buffers that the caller makes, and the tensors in them."""

import numpy as np
import pytest
import torch

import attnd
from loads import DENSE, LAYER, assert_same, large, same, settled, tensors_of, to_numpy
from oracle import qkv
from servers import serve

pytestmark = pytest.mark.also_embedded


@pytest.mark.parametrize("location", ["device", "host"])
@pytest.mark.parametrize("path", ["inline", "striped", "shared_memory"])
def test_bytes_come_back_as_they_were_written(address, device, path, location):
    data = np.random.default_rng(0).bytes((5 << 20) + 3)
    with (
        attnd.connect(address, path=path) as client,
        client.create_buffer(len(data) + 12, location=location, ttl=90.5) as buffer,
    ):
        assert (buffer.size, buffer.ttl) == (len(data) + 12, 90.5)
        assert buffer.location == (location if device == "cuda" else "host")
        buffer.write(data, 7)
        buffer.write(b"")
        buffer.write(torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8).T, 1)
        assert buffer.read() == b"\0\1\3\2\4\0\0" + data + bytes(5)
        assert buffer.read(8, 3) == data[1:4]
        assert buffer.read(buffer.size) == b""
        floats = torch.randn(300_000)
        buffer.write(floats, 3)
        assert client.download(buffer.tensor(300_000, torch.float32, 3)).equal(floats)


def test_a_range_past_the_end_is_refused_before_any_of_it_is_written(client):
    with client.create_buffer(3 << 20) as buffer:
        for mistake in [
            lambda: buffer.write(b"\1" * (3 << 20), 1),
            lambda: buffer.write(b"\1", -1),
            lambda: buffer.read(1, 3 << 20),
            lambda: buffer.read(0, -1),
            lambda: buffer.read(4 << 20),
            lambda: buffer.tensor((3, 1 << 18), "float32", 4),
        ]:
            with pytest.raises(ValueError, match=f"don't lie in {buffer.id}"):
                mistake()
        assert buffer.read() == bytes(3 << 20)


def test_leaving_the_block_deletes_the_buffer(client):
    with pytest.raises(ZeroDivisionError), client.create_buffer(4096) as buffer:
        raise ZeroDivisionError
    x = buffer.tensor((1, 1, 1, 8), "float32")
    for use in (buffer.read, buffer.renew, lambda: client.forward(DENSE, x, x, x)):
        with pytest.raises(attnd.NotFoundError, match=buffer.id):
            use()
    buffer.delete()


@pytest.mark.parametrize("convert", [torch.as_tensor, to_numpy], ids=["torch", "numpy"])
def test_uploaded_tensors_give_results_of_the_kind_that_they_were(client, convert):
    tensors = [convert(x) for x in qkv(40, dtype=torch.bfloat16)]
    uploaded = [client.upload(x) for x in tensors]
    q = uploaded[0]
    assert (q.shape, q.dtype, q.nbytes) == ((1, 40, 4, 64), "bfloat16", 20480)
    got, back = client.forward(DENSE, *uploaded), client.download(q)
    assert type(got.out) is type(back) is type(tensors[0])
    assert same(back, tensors[0])
    assert_same(got, client.forward(DENSE, *tensors))


def test_a_backward_call_resends_nothing(client, device):
    q, k, v = tensors = large()
    first = client.forward(DENSE, q, k, v, return_lse=True)
    want = client.backward(DENSE, q, k, v, first.out, out=first.out, lse=first.lse)

    uploaded = [client.upload(x) for x in tensors]
    kept = {name: client.allocate(x.shape, x.dtype) for name, x in tensors_of(first).items()}
    assert client.forward(DENSE, *uploaded, into=kept).out is kept["out"]
    into = dict(zip(["d_q", "d_k", "d_v"], uploaded, strict=True))
    got = client.backward(DENSE, *uploaded, kept["out"], **kept, into=into)
    assert got.path in ("inline", "embedded")
    for name, x in into.items():
        assert getattr(got, name) is x
        limit = 0 if device == "cpu" else 1e-4
        torch.testing.assert_close(client.download(x), getattr(want, name), rtol=limit, atol=limit)


def test_one_buffer_holds_every_input_and_result_of_a_scan(client):
    q, k, v = (x / 8 for x in qkv(50, kv_heads=4))
    g, beta = torch.rand(2, 1, 50, 4)
    inputs = {"q": q, "k": k, "v": v, "g": -g, "beta": beta}
    inputs["initial_state"] = torch.randn(2, 4, 64, 64)
    inputs["cu_seqlens"] = torch.tensor([0, 20, 50], dtype=torch.int32)
    want = client.forward(attnd.DeltaRule(), **inputs, return_state=True)
    with client.create_buffer(1 << 20) as buffer:
        placed, offset = {}, 1
        for name, x in (inputs | tensors_of(want)).items():
            placed[name] = buffer.tensor(x.shape, x.dtype, offset)
            offset += x.nbytes
        into = {name: placed.pop(name) for name in ("out", "state")}
        for name, x in inputs.items():
            assert client.upload(x, into=placed[name]) is placed[name]
        client.forward(attnd.DeltaRule(), **placed, into=into)
        assert client.download(into["out"]).equal(want.out)
        assert same(client.download(into["state"], into=np.empty((2, 4, 64, 64), "f4")), want.state)


def test_one_steps_result_is_the_next_ones_query(client):
    q, k, v = qkv(6)
    with client.create_session([LAYER] * 2) as session:
        want = session.attend(0, session.step(0, q, k, v).out)
        out = client.allocate(q.shape, q.dtype)
        first = session.step(1, q, client.upload(k), client.upload(v, location="host"), into=out)
        assert first.path in ("local_socket", "embedded")
        assert session.length(1) == 6
        assert_same(session.attend(1, first.out), want)


def test_an_empty_tensor_can_be_in_a_buffer(client):
    q, k, v = qkv(0, 5)
    out = client.forward(DENSE, client.upload(q), k, v, into=client.allocate(q.shape, q.dtype)).out
    assert client.download(out).shape == q.shape


def test_an_upload_lasts_as_long_as_its_tensor_and_its_client(client, address):
    before = client.info().buffers
    with attnd.connect(address) as other:
        first, second = (other.upload(x) for x in qkv(1)[:2])
        part = first.buffer.tensor(4, "float32")
        del first
        assert settled(other).buffers == before + 2
        del part
        assert settled(other).buffers == before + 1
    assert client.info().buffers == before
    with pytest.raises(ValueError, match="is closed"):
        other.download(second)


@pytest.mark.parametrize(
    ("into", "kind", "words"),
    [
        (
            lambda c: torch.empty(1, 4, 4, 32),
            ValueError,
            r"32\], but must be float32 \[1, 4, 4, 64",
        ),
        (lambda c: c.allocate((1, 4, 4, 64), "float16"), ValueError, "is float16"),
        (lambda c: c.empty((1, 3, 4, 64), "float32"), ValueError, r"is float32 \[1, 3"),
        (lambda c: {"d_q": torch.empty(1)}, ValueError, "the call's results are out"),
        (lambda c: np.broadcast_to(np.float32(0), (1, 4, 4, 64)), ValueError, "read-only"),
        (lambda c: torch.empty(1).expand(1, 4, 4, 64), ValueError, "broadcast"),
        (lambda c: torch.empty(1, 4, 4, 64).requires_grad_(), NotImplementedError, "gradient"),
        (lambda c: [torch.empty(1, 4, 4, 64)], TypeError, "into is a list"),
        (lambda c: {"out": 3}, TypeError, "is a int"),
    ],
)
def test_a_destination_that_does_not_fit_is_named_and_nothing_is_stored(client, into, kind, words):
    with client.create_session([LAYER]) as session:
        with pytest.raises(kind, match=words):
            session.step(0, *qkv(4), into=into(client))
        assert session.info().tokens == 0


def test_other_mistakes_are_named(client):
    x = client.allocate(4, "float32")
    for mistake, kind, words in [
        (lambda: client.create_buffer(0), attnd.InvalidArgumentError, "size"),
        (lambda: client.create_buffer(8, location="gpu"), ValueError, "location is 'gpu'"),
        (lambda: client.create_buffer(8, ttl=-1), ValueError, "ttl is -1"),
        (lambda: client.allocate((2, -1), "float32"), ValueError, "negative"),
        (lambda: client.empty(2, np.float64), TypeError, "float64"),
        (lambda: client.empty_like(x), TypeError, "is a BufferTensor"),
        (lambda: client.upload([1.0]), TypeError, "is a list"),
        (lambda: client.upload(torch.ones(3), into=x), ValueError, r"must be float32 \[3\]"),
        (lambda: client.download(torch.ones(4)), TypeError, "not a BufferTensor"),
        (lambda: client.download(x, into=torch.ones(5)), ValueError, r"must be float32 \[4\]"),
    ]:
        with pytest.raises(kind, match=words):
            mistake()


def test_tensors_of_two_replicas_cannot_share_a_call(client):
    q, k, v = qkv(1)
    with (
        serve("--replica", "other") as address,
        attnd.connect(address) as other,
        pytest.raises(ValueError, match=r"replicas \['local', 'other'\]"),
    ):
        client.forward(DENSE, client.upload(q), other.upload(k), v)
