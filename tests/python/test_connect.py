import socket
import subprocess
import sys
import time

import grpc
import pytest

import attnd
from attnd._remote._dialer import is_local
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import attention_service_pb2_grpc as stubs
from oracle import check, qkv
from proxies import relay
from servers import serve

LAYER = attnd.Layer(
    attnd.Dense(causal=True), dtype="float32", query_heads=4, kv_heads=2, key_dim=64
)


def test_server_info(client, device):
    info = client.info()
    assert info.device.startswith(device)
    assert 0 < info.pool_free_bytes <= info.pool_bytes <= 2**30
    assert info.limits.max_dim >= 256


def test_a_unix_socket_from_the_environment(tmp_path, monkeypatch):
    address = f"unix:{tmp_path}/s"
    monkeypatch.setenv("ATTND_ADDRESS", address)
    with serve(listen=address), attnd.connect() as client:
        assert client.address == address


def test_no_server(tmp_path):
    with pytest.raises(attnd.UnavailableError, match=f"No answer from unix:{tmp_path}/s"):
        attnd.connect(f"unix:{tmp_path}/s")


def test_a_listener_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(attnd.UnavailableError):
        attnd.connect(f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.2)


def test_a_local_address_skips_the_proxy(address, monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It doesn't listen, so whoever tries it fails.
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        with grpc.insecure_channel(address) as plain, pytest.raises(grpc.RpcError):
            stubs.AttentionServiceStub(plain).GetServerInfo(pb.GetServerInfoRequest())
        with attnd.connect(address) as client:
            assert client.info().version


def test_which_addresses_are_local():
    local = ["localhost:1", "127.0.0.9:1", "[::1]:1", "0.0.0.0:1", "dns:///localhost:1", "unix:s"]
    remote = ["gpu.example:1", "localhost.example:1", "192.0.2.1:1", "[2001:db8::1]:1"]
    assert [x for x in local + remote if is_local(x)] == local


def test_a_closed_client_says_so(address):
    with attnd.connect(address) as client:
        pass
    with pytest.raises(ValueError, match="is closed"):
        client.info()


@pytest.mark.usefixtures("grpc_library")
def test_a_server_that_has_gone():
    with serve() as address:
        client = attnd.connect(address, retry=0)
        session = client.create_session([LAYER])
        session.step(0, *qkv(1))
    with client, pytest.raises(attnd.UnavailableError), session:
        session.step(0, *qkv(1))


def test_sessions_of_two_replicas_cannot_share_a_batch():
    with (
        serve("--replica", "left") as left_address,
        serve("--replica", "right") as right_address,
        attnd.connect(left_address) as left,
        attnd.connect(right_address) as right,
        left.create_session([LAYER]) as a,
        right.create_session([LAYER]) as b,
    ):
        with pytest.raises(ValueError, match=r"\['left', 'right'\]"):
            attnd.Batch({a: 1, b: 1})
        with pytest.raises(attnd.UnavailableError, match="right"):
            left.resume_session(b.id)


@pytest.mark.usefixtures("grpc_library")
def test_steps_share_one_stream_and_a_sessions_calls_name_its_replica(address):
    with relay(address) as proxy, attnd.connect(proxy.address, path="inline") as client:
        replica = client.info().replica
        with client.create_session([LAYER]) as session:
            for _ in range(3):
                q, k, v = qkv(2)
                check(session.step(0, q, k, v, replace=True), q, k, v)
            session.info()
    assert proxy.calls[-4:] == [
        ("CreateSession", "local"),
        ("StreamSteps", replica),
        ("GetSession", replica),
        ("DeleteSession", replica),
    ]


def test_numpy_is_enough_and_an_unclosed_client_lets_python_exit(client, address):
    before = client.info().buffers
    program = f"""
import sys
sys.modules.update(torch=None, transformers=None, ml_dtypes=None)
import attnd, numpy
x = numpy.full((1, 1, 1, 8), 3, "float32")
layer = attnd.Layer(attnd.Dense(), dtype=numpy.float32, query_heads=1, key_dim=8)
client = attnd.connect("{address}")
with client.create_session([layer]) as session:
    print(session.step(0, x, x, x).out.sum())
big = client.empty((1, 2**14, 1, 8), "float32")
big[:] = 1
result = client.forward(attnd.Dense(), big, client.upload(x), x)
print(result.out.min(), result.path)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"24.0\n3.0 shared_memory\n"), done.stderr
    assert client.info().buffers == before


def test_the_server_lets_an_idle_connection_ping(address):
    """By default a gRPC server hangs up at the third such ping."""
    pinging = {"keepalive_time_ms": 700, "keepalive_permit_without_calls": 1}
    pinging["http2.max_pings_without_data"] = 0
    options = [(f"grpc.{name}", value) for name, value in pinging.items()]
    with grpc.insecure_channel(address, [*options, ("grpc.enable_http_proxy", 0)]) as channel:
        stubs.AttentionServiceStub(channel).GetServerInfo(pb.GetServerInfoRequest())
        states = []
        channel.subscribe(states.append)
        time.sleep(5)
        assert states == [grpc.ChannelConnectivity.READY]
