import gc
import os
import signal

# Tests and the server take turns, so neither's idle threads should spin on the other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.pop("ATTND_PATH", None)
os.environ.pop("ATTND_NATIVE", None)
os.environ.pop("ATTND_TOKEN", None)
os.environ.pop("ATTND_TLS_CA", None)
os.environ.pop("ATTND_CLIENT_CERT", None)
os.environ.pop("ATTND_CLIENT_KEY", None)

import pytest
import torch

import attnd
from servers import LIBRARY, has_gpu, serve

os.environ["ATTND_LIBRARY"] = str(LIBRARY)
# A shell's background job, as in .ci/run, starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """The server's device."""
    if request.param == "cuda" and not has_gpu():
        pytest.skip("there is no GPU")
    if request.param == "cuda" and os.environ.get("ATTND_CUDA") == "OFF":
        pytest.skip("attnd was built without CUDA")
    return request.param


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    if "address" in metafunc.fixturenames and marked("also_embedded") and not marked("server_only"):
        metafunc.parametrize("address", ["server", "embedded"], indirect=True)


@pytest.fixture(scope="session")
def server(device):
    with serve(device=device, pool="1GiB") as address:
        yield address


@pytest.fixture
def address(request, device, monkeypatch):
    """A server's, and in a test that is marked `also_embedded`, then that of an embedded engine."""
    if getattr(request, "param", "server") == "server":
        return request.getfixturevalue("server")
    monkeypatch.setenv("ATTND_DEVICE", device)
    return "embedded"


@pytest.fixture(params=["native", "grpcio"])
def grpc_library(request, monkeypatch):
    """What carries the steps and stripes of the clients that a test connects. Others are native."""
    monkeypatch.setenv("ATTND_NATIVE", "on" if request.param == "native" else "off")
    return request.param


@pytest.fixture
def client(address):
    with attnd.connect(address) as client:
        yield client
        assert client.list_sessions() == [], "the test left sessions behind"


@pytest.fixture
def no_cycle_collector():
    """So that what a reference cycle holds stays, as it may for long in a large process."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def pretrained():
    """The demo's model in fp32, and its tokenizer."""
    import generate

    try:
        return generate.load(generate.MODELS)
    except SystemExit:
        pytest.skip(f"none of {generate.MODELS} could be downloaded")
