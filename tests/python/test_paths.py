"""Which path a call takes, and that nothing else about it depends on that."""

import dataclasses
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import attnd
from attnd._remote import _arenas
from attnd.v1 import attention_service_pb2 as pb
from loads import DENSE, LAYER, LAYOUTS, WINDOW, assert_same, large, medium, same, settled, to_numpy
from oracle import check, qkv
from proxies import relay
from servers import serve

STAGED = ["striped", "shared_memory"]
EVERY_KEY = torch.tensor(True)
KINDS = pytest.mark.parametrize("convert", [torch.as_tensor, to_numpy], ids=["torch", "numpy"])


@pytest.fixture(scope="module")
def clients(server):
    connected = {path: attnd.connect(server, path=path) for path in attnd.PATHS}
    yield connected
    for client in connected.values():
        client.close()


@pytest.fixture
def by_path(server, path, grpc_library):
    with attnd.connect(server, path=path) as client:
        yield client


def converted(convert, tensors):
    return {name: convert(x) for name, x in tensors.items()}


def softmax_call():
    q, k, v = qkv(4400, 80, dtype=torch.bfloat16)
    return DENSE, {"q": q, "k": k, "v": v}, {"return_lse": True}


def packed_scan(op):
    q, k = torch.randn(2, 1, 4200, 2, 16) / 4
    v, g, beta = torch.randn(1, 4200, 4, 32), *torch.rand(2, 1, 4200, 4)
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens": torch.tensor([0, 100, 100, 4200])}
    if isinstance(op, attnd.DeltaRule):
        tensors |= {"g": -g, "beta": beta, "initial_state": torch.randn(3, 4, 16, 32)}
    return op, tensors, {"return_state": True}


CALLS = {
    "softmax": softmax_call,
    "delta_rule": lambda: packed_scan(attnd.DeltaRule()),
    "linear": lambda: packed_scan(attnd.Linear()),
}


@KINDS
@pytest.mark.parametrize("call", CALLS)
def test_forward_gives_the_same_bits_on_every_path(clients, call, convert):
    op, tensors, options = CALLS[call]()
    want = clients["inline"].forward(op, **tensors, **options)
    assert want.path == "inline"
    for path in STAGED:
        got = clients[path].forward(op, **converted(convert, tensors), **options)
        assert (got.path, type(got.out)) == (path, type(convert(want.out)))
        assert_same(got, want)


@KINDS
@pytest.mark.parametrize("call", ["softmax", "delta_rule"])
def test_backward_gives_the_same_bits_on_every_path(clients, device, call, convert):
    op, tensors, _ = CALLS[call]()
    tensors = {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}
    tensors["d_out"] = torch.randn_like(tensors["q" if call == "softmax" else "v"])
    want = clients["inline"].backward(op, **tensors)
    for path in STAGED:
        got = clients[path].backward(op, **converted(convert, tensors))
        assert got.path == path
        assert_same(got, want, exact=device == "cpu")


@KINDS
def test_steps_give_the_same_bits_on_every_path(clients, convert):
    softmax = dataclasses.replace(LAYER, op=WINDOW, value_dim=32)
    recurrent = attnd.Layer(
        attnd.GatedLinear(), dtype="float32", query_heads=4, kv_heads=2, key_dim=64, value_heads=8
    )

    def tokens(count, heads, dim):
        return [*qkv(count)[:2], torch.randn(1, count, heads, dim)]

    sizes = [2600, 1, 300]
    steps = [(tokens(n, 2, 32), tokens(n, 8, 64)) for n in sizes]
    queries = torch.randn(1, 2800, 4, 64)

    def run(client, convert):
        with client.create_session([softmax, recurrent]) as session:
            results = []
            for first, second in steps:
                results.append(session.step(0, *map(convert, first), return_lse=True))
                results.append(session.step(1, *map(convert, second), return_state=True))
            session.store(0, *map(convert, steps[0][0][1:]), replace=True)
            return [*results, session.attend(0, convert(queries[:, :2600]))]

    want = run(clients["inline"], torch.as_tensor)
    for path, taken in {
        "striped": ["striped", "inline", "inline"],
        "local_socket": ["striped", "local_socket", "local_socket"],
        "shared_memory": ["shared_memory", "local_socket", "shared_memory"],
    }.items():
        got = run(clients[path], convert)
        assert [x.path for x in got[0:6:2]] == [x.path for x in got[1:6:2]] == taken
        for pair in zip(got, want, strict=True):
            assert_same(*pair)


def test_a_batch_gets_each_sessions_state_through_an_arena(clients):
    layer = attnd.Layer(attnd.Linear(), dtype="float32", query_heads=4, key_dim=64)
    step = qkv(900, kv_heads=4)

    def run(client):
        with client.create_session([layer]) as a, client.create_session([layer]) as b:
            return attnd.Batch({a: 800, b: 100}).step(0, *step, return_state=True)

    got = run(clients["shared_memory"])
    assert (got.path, got.state.shape) == ("shared_memory", (2, 4, 64, 65))
    assert_same(got, run(clients["inline"]))


@pytest.mark.parametrize("path", STAGED)
def test_the_layout_in_memory_changes_nothing(clients, path, by_path):
    tensors = large()
    want = clients["inline"].forward(DENSE, *tensors).out
    for name, layout in LAYOUTS.items():
        got = by_path.forward(DENSE, *map(layout, tensors))
        assert got.path == path
        assert same(got.out, want), name


@pytest.mark.parametrize("path", ["inline", *STAGED])
def test_results_go_into_ordinary_arrays_of_any_layout(clients, by_path):
    tensors = large()
    want = clients["inline"].forward(DENSE, *tensors, return_lse=True)
    for name in ("transposed", "offset", "fortran", "reversed", "big-endian"):
        out, lse = LAYOUTS[name](torch.zeros_like(want.out)), np.zeros(want.lse.shape, "f4")
        got = by_path.forward(DENSE, *tensors, into={"out": out, "lse": lse})
        assert got.out is out
        assert got.lse is lse
        assert_same(got, want)
    assert by_path.forward(DENSE, *tensors, into=tensors[0]).out.equal(want.out)


def test_a_result_is_not_the_arenas_memory(clients):
    client, tensors = clients["shared_memory"], medium()
    first = client.forward(DENSE, *tensors)
    client.forward(DENSE, *medium())
    check(first, *tensors, EVERY_KEY)


def test_an_arena_made_in_inference_mode_serves_outside_it(client):
    tensors = medium()
    with torch.inference_mode():
        want = client.forward(DENSE, *tensors)
    assert_same(client.forward(DENSE, *tensors), want)


@pytest.mark.parametrize("path", STAGED)
@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: {"q": q[0]},
        lambda q, k, v: {"v": v[0, 0, 0]},
        lambda q, k, v: {"v": None},
        lambda q, k, v: {"q": None, "k": q, "v": torch.cat([q, q])},
        lambda q, k, v: {"k": k.half()},
        lambda q, k, v: {"cu_seqlens": [], "return_state": True},
        lambda q, k, v: {"return_state": True},
    ],
)
def test_malformed_tensors_get_the_servers_words_on_every_path(clients, path, change):
    tensors = large()
    arguments = dict(zip("qkv", tensors, strict=True)) | change(*tensors)
    messages = set()
    for client in (clients["inline"], clients[path]):
        with pytest.raises(attnd.InvalidArgumentError) as refusal:
            client.forward(DENSE, **arguments)
        messages.add(refusal.value.message)
    assert len(messages) == 1


def test_path_is_a_ceiling(clients, device):
    ipc = device == "cuda" and torch.cuda.is_available()
    best = [*attnd.PATHS[:4], "cuda_ipc" if ipc else "shared_memory"]
    assert [client.path for client in clients.values()] == best
    taken = [client.forward(DENSE, *medium()).path for client in clients.values()]
    assert taken == 3 * ["inline"] + 2 * ["shared_memory"]
    assert clients["cuda_ipc"].forward(DENSE, *qkv(4)).path == "inline"


def test_the_environment_sets_the_ceiling(address, monkeypatch):
    monkeypatch.setenv("ATTND_PATH", "striped")
    with attnd.connect(address) as default, attnd.connect(address, path="inline") as named:
        assert (default.path, named.path) == ("striped", "inline")
    monkeypatch.setenv("ATTND_PATH", "warp")
    with pytest.raises(ValueError, match="ATTND_PATH is 'warp', but must be one of inline, "):
        attnd.connect(address)
    with pytest.raises(ValueError, match="path is 'tcp'"):
        attnd.connect(address, path="tcp")


def elsewhere(info):
    info.local_socket.name += "-on-another-host"


@pytest.mark.usefixtures("grpc_library")
def test_a_remote_server_gets_stripes_that_name_its_replica_and_indices_inline(address):
    q, k, v = qkv(8192, 48)
    ranges = torch.tensor([0, 48]).expand(1, 8192, 1, 2)
    with relay(address, elsewhere) as proxy, attnd.connect(proxy.address) as client:
        replica = client.info().replica
        assert client.path == "striped"
        assert not client.is_mapped(client.empty_like(q))
        result = client.forward(DENSE, q, k, v, key_ranges=ranges)
    assert result.path == "striped"
    check(result, q, k, v, EVERY_KEY)
    methods = ["CreateBuffer", "WriteBuffer", "Forward", "ReadBuffer", "DeleteBuffer"]
    methods.append("GetServerInfo")  # After the greeting, info() asks the home.
    assert set(proxy.calls) == {("GetServerInfo", None), *((x, replica) for x in methods)}
    assert len({peer for method, _, peer in proxy.requests if method == "WriteBuffer"}) > 1
    request = pb.ForwardRequest.FromString(*proxy.sent("Forward"))
    assert request.inputs.key_ranges.WhichOneof("storage") == "data"
    places = [request.inputs.q.buffer, request.inputs.v.buffer, request.into.out]
    assert all(x.buffer_id and x.offset % 256 == 0 for x in places)


def test_only_a_socket_with_attnds_name_is_dialled(address):
    name = f"not-attnd-{os.getpid()}"

    def mislead(info):
        info.local_socket.name = name

    with socket.socket(socket.AF_UNIX) as other, relay(address, mislead) as proxy:
        other.bind(f"\0{name}")
        other.listen()
        other.setblocking(False)
        with attnd.connect(proxy.address) as client:
            assert client.path == "striped"
        with pytest.raises(BlockingIOError):
            other.accept()


def test_a_unix_address_finds_the_socket_beside_it(tmp_path):
    with serve(listen=f"unix:{tmp_path}/s") as address, attnd.connect(address) as client:
        assert client._executor._home.endpoint.name == f"{tmp_path}/s.local"
        assert client.forward(DENSE, *medium()).path == "shared_memory"
        (tmp_path / "s.local").unlink()
        with attnd.connect(address) as other:
            assert other.forward(DENSE, *medium()).path == "shared_memory"


def test_a_step_too_long_for_the_local_socket_goes_through_grpc(address):
    def shorten(info):
        info.local_socket.max_message_bytes = 50_000

    with (
        relay(address, shorten) as proxy,
        attnd.connect(proxy.address) as client,
        client.create_session([LAYER]) as session,
    ):
        assert [session.step(0, *qkv(n)).path for n in (20, 30)] == ["local_socket", "inline"]


def test_arenas_are_reused_and_grown_and_deleted_on_close(client, address, monkeypatch):
    before = client.info().buffers
    with attnd.connect(address) as other:
        for tensors in (medium(), medium(), large(), medium()):
            other.forward(DENSE, *tensors)
            assert settled(other).buffers == before + 1
        with pytest.raises(attnd.InvalidArgumentError):
            other.forward(DENSE, *medium(), return_state=True)
        assert settled(other).buffers == before + 1
        with monkeypatch.context() as patch:
            patch.setattr(_arenas, "MAX_KEPT_BYTES", 1 << 20)
            other.forward(DENSE, *large())
            assert settled(other).buffers == before
        other.forward(DENSE, *medium())
    assert client.info().buffers == before


@pytest.mark.parametrize("path", STAGED)
def test_threads_get_an_arena_each(clients, by_path):
    work = [large() for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: by_path.forward(DENSE, *x), work))
    for tensors, got in zip(work, together, strict=True):
        assert_same(got, clients["inline"].forward(DENSE, *tensors))


@pytest.mark.parametrize("limit", [("--max-buffers", "1"), ("--host-buffer-bytes", "2MiB")])
def test_a_server_with_no_room_for_buffers_gets_tensors_inline(limit):
    with serve(*limit) as address, attnd.connect(address) as client:
        tensors = medium()
        want = client.forward(DENSE, *tensors)
        assert want.path == "shared_memory"
        # The idle arena makes way for this.
        with client.create_buffer(2 << 20):
            got = client.forward(DENSE, *tensors)
            assert got.path == "inline"
            assert_same(got, want)
            assert not client.is_mapped(client.empty(8, "float32"))
            with pytest.raises(attnd.ResourceExhaustedError) as refusal:
                client.forward(DENSE, np.zeros((1, 2**21, 4, 64), "f4"), *tensors[1:])
            assert refusal.value.reason in ("BUFFERS_FULL", "TOO_MANY_BUFFERS")
        assert client.forward(DENSE, *tensors).path == "shared_memory"


def test_a_call_over_the_servers_limit_goes_through_a_buffer_that_does_not_count(device):
    tensors = qkv(1200, 16)
    with serve("--max-call-bytes", "2MiB", device=device) as address:
        for path in STAGED:
            with attnd.connect(address, path=path) as client:
                q = client.empty_like(tensors[0]).copy_(tensors[0])
                result = client.forward(DENSE, q, *tensors[1:])
                assert result.path == (path if device == "cpu" else "striped")
                check(result, *tensors, EVERY_KEY)
        with (
            attnd.connect(address, path="inline") as client,
            pytest.raises(attnd.ResourceExhaustedError, match="max-call-bytes"),
        ):
            client.forward(DENSE, *tensors)


def test_inline_cannot_take_a_tensor_over_2_gib(clients):
    with pytest.raises(attnd.ResourceExhaustedError, match="2 GiB"):
        clients["inline"].forward(DENSE, np.zeros((1, 2**21, 4, 64), "f4"), *qkv(4)[1:])


@pytest.mark.skipif(not os.environ.get("ATTND_TEST_HUGE"), reason="needs ATTND_TEST_HUGE=1, 10 GB")
@pytest.mark.parametrize("path", STAGED)
def test_a_tensor_and_a_result_over_2_gib(device, path):
    # Repeats of a block whose length shares no factor with a chunk's, so a misplaced one shows.
    block, k, v = qkv(1001, 2)
    q = block.repeat(1, 2100, 1, 1)
    assert q.nbytes > 2**31
    with (
        serve("--host-buffer-bytes", "6GiB", device=device) as address,
        attnd.connect(address, path=path) as client,
    ):
        result = client.forward(DENSE, q, k, v, into=q)
        assert result.path == (path if device == "cpu" else "striped")
        want = client.forward(DENSE, block, k, v).out
        for got in q.split(1001, 1):
            torch.testing.assert_close(got, want)


def test_a_server_without_a_local_socket_is_as_one_elsewhere():
    with serve("--local-socket", "off") as address, attnd.connect(address) as client:
        assert (client.path, client.info().local_socket) == ("striped", "")
        assert client.forward(DENSE, *large()).path == "striped"
