"""What is particular to an engine in the caller's process. Other files run with one too."""

import io
import os
import re
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import attnd
from loads import DENSE, LAYER, LAYOUTS, assert_same, same
from oracle import qkv
from servers import LIBRARY

CAUSAL = attnd.Layer(
    attnd.Dense(causal=True), dtype=torch.bfloat16, query_heads=4, kv_heads=2, key_dim=64
)
SCAN = attnd.Layer(attnd.DeltaRule(normalize_qk=True), dtype="bfloat16", query_heads=2, key_dim=64)
MIB = 1 << 20
BUSY_CYCLES = 200_000_000


@pytest.fixture
def embedded(device):
    with attnd.embed(device=device) as client:
        yield client
        assert client.list_sessions() == []


@pytest.fixture
def on_gpu(device, embedded):
    if device != "cuda":
        pytest.skip("it is about streams")
    return embedded


def turns(device, lengths=(70, 1, 1, 33, 1)):
    return [[x.to(device) for x in qkv(n, dtype=torch.bfloat16)] for n in lengths]


def step(session, q, k, v):
    beta = torch.full(k.shape[:3], 0.5, device=k.device)
    return [session.step(0, q, k, v).out, session.step(1, k, k, v, beta=beta).out]


def generate(client, steps):
    with client.create_session([CAUSAL, SCAN]) as session:
        return [out for tensors in steps for out in step(session, *tensors)]


def all_same(got, want):
    return all(same(x, y) for x, y in zip(got, want, strict=True))


def python(code, **variables):
    env = {name: x for name, x in (os.environ | variables).items() if x}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def test_the_bits_are_a_servers(client, embedded, device):
    steps = turns(device)
    assert all_same(generate(embedded, steps), generate(client, steps))
    tensors = [x.to(device) for x in qkv(130, dtype=torch.bfloat16)]
    got = embedded.forward(DENSE, *tensors, return_lse=True)
    assert (got.path, got.out.device) == ("embedded", tensors[0].device)
    assert_same(got, client.forward(DENSE, *tensors, return_lse=True))


def test_a_session_moves_to_a_server_and_back_in_mid_generation(client, embedded, device):
    steps, got = turns(device), []
    session = embedded.create_session([CAUSAL, SCAN])
    for tensors, following in zip(steps, [client, embedded] * 3, strict=False):
        got += step(session, *tensors)
        with session, io.BytesIO() as snapshot:
            session.export(snapshot)
            snapshot.seek(0)
            moved = following.import_session(snapshot)
        session = moved
    session.delete()
    assert all_same(got, generate(embedded, steps))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_in_host_memory_will_do(embedded, layout):
    tensors = qkv(9)
    got = embedded.forward(DENSE, *map(LAYOUTS[layout], tensors))
    assert same(got.out, embedded.forward(DENSE, *tensors).out)


def test_views_of_one_projection_and_a_strided_destination(embedded, device):
    fused = torch.randn(1, 40, 3, 4, 64, device=device, dtype=torch.bfloat16)
    want = embedded.forward(DENSE, *(x.contiguous() for x in fused.unbind(2))).out
    into = torch.zeros_like(fused)
    assert embedded.forward(DENSE, *fused.unbind(2), into=into[:, :, 1]).out.equal(want)
    assert into[:, :, 1].equal(want)
    assert not into[:, :, ::2].any()


def test_a_tensor_need_not_be_aligned(embedded, device):
    tensors = [x.to(device) for x in qkv(40, dtype=torch.bfloat16)]
    odd = [torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x) for x in tensors]
    into = torch.empty(1 + odd[0].numel(), dtype=torch.bfloat16, device=device)[1:].view_as(odd[0])
    embedded.forward(DENSE, *odd, into=into)
    assert into.equal(embedded.forward(DENSE, *tensors).out)


def test_a_result_may_take_its_querys_place(embedded, device):
    q, k, v = (x.to(device) for x in qkv(300, dtype=torch.bfloat16))
    want = embedded.forward(DENSE, q, k, v).out
    assert embedded.forward(DENSE, q, k, v, into=q).out.equal(want)


def test_threads_share_an_engine(embedded, device):
    jobs = [turns(device, [20 + n] + [1] * 30) for n in range(4)]
    want = [generate(embedded, steps) for steps in jobs]

    def on_its_own_stream(steps):
        if device == "cpu":
            return generate(embedded, steps)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            got = generate(embedded, steps)
        stream.synchronize()
        return got

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert all(map(all_same, pool.map(on_its_own_stream, jobs), want))


def test_a_step_follows_its_streams_work_and_the_last_step_without_waiting(on_gpu):
    first, second = turns("cuda", [70, 1])
    want, stream = generate(on_gpu, [first, second]), torch.cuda.Stream()
    late = [torch.zeros_like(x) for x in first]
    with on_gpu.create_session([CAUSAL, SCAN]) as session:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step(session, *[torch.zeros_like(x) for x in first])  # So that PyTorch has memory.
            session.truncate(0)
            torch.cuda._sleep(BUSY_CYCLES)
            got = step(session, *(x.copy_(y) for x, y in zip(late, first, strict=True)))
        assert not stream.query()
        got += step(session, *second)
        torch.cuda.synchronize()
    assert all_same(got, want)


def test_a_stream_that_is_being_captured_is_refused_and_loses_nothing(on_gpu):
    first, second = turns("cuda", [70, 1])
    with on_gpu.create_session([CAUSAL, SCAN]) as session:
        got = step(session, *first)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            first[0].neg()
            with pytest.raises(attnd.FailedPreconditionError, match="captured"):
                step(session, *second)
        got += step(session, *second)
    assert all_same(got, generate(on_gpu, [first, second]))


def test_memory_may_go_back_while_another_thread_captures_a_graph(on_gpu):
    k = torch.randn(1, 1 << 18, 2, 64, device="cuda")
    session, graph = on_gpu.create_session([LAYER]), torch.cuda.CUDAGraph()
    session.store(0, k, k)
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as pool:
        pool.submit(session.delete).result()
        twice = 2 * k
    graph.replay()
    assert twice.equal(2 * k)


def test_memory_comes_with_a_session_and_goes_with_it(embedded, device):
    def used():
        if device == "cuda":
            torch.cuda.synchronize()
            return -torch.cuda.mem_get_info()[0]
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    k = torch.randn(1, 1 << 14, 2, 64, device=device)  # With v, 16 MiB.
    before = used()
    with embedded.create_session([LAYER]) as session:
        for _ in range(32):
            session.store(0, k, k)
        assert used() - before > 400 * MIB
    assert used() - before < 130 * MIB


def test_pytorchs_spare_memory_goes_to_a_session_that_needs_it(on_gpu):
    k = torch.randn(1, 1 << 18, 2, 64, device="cuda")
    torch.empty(torch.cuda.mem_get_info()[0] - 100 * MIB, dtype=torch.uint8, device="cuda")
    with on_gpu.create_session([LAYER]) as session:
        session.store(0, k, k)
        assert session.info().layers[0].length == 1 << 18


def test_a_step_that_finds_no_room_leaves_the_spare_memory_free(on_gpu):
    k = torch.randn(1, 1 << 21, 2, 64, device="cuda")  # With v, 2 GiB.
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 1024 * MIB, dtype=torch.uint8, device="cuda")
    with on_gpu.create_session([LAYER]) as session:
        with pytest.raises(attnd.ResourceExhaustedError):
            session.store(0, k, k)
        assert torch.cuda.mem_get_info()[0] > 800 * MIB
    del taken
    torch.cuda.empty_cache()


def test_a_full_pool_is_refused_and_loses_nothing(device):
    q, k, v = (x.to(device) for x in qkv(600))
    with attnd.embed(device=device, pool_bytes=MIB) as client:
        assert client.info().pool_bytes == MIB
        with client.create_session([LAYER]) as session:
            want = session.step(0, q, k, v).out
            with pytest.raises(attnd.ResourceExhaustedError):
                session.store(0, k, v)
            assert session.attend(0, q).out.equal(want)


def test_clients_with_the_same_settings_share_their_sessions(embedded, device, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", "embedded")
    with (
        embedded.create_session([LAYER]) as session,
        attnd.embed(device=device) as twin,
        attnd.embed(device=device, max_sessions=5) as other,
    ):
        assert [x.id for x in twin.list_sessions()] == [session.id]
        assert other.list_sessions() == []


def test_closing_the_last_client_frees_the_engine_whatever_still_points_to_it(device):
    with attnd.embed(device=device) as client:
        handle = weakref.ref(client._executor._shared.engine._handle)
        with pytest.raises(attnd.InvalidArgumentError) as kept:
            client.forward(DENSE, *qkv(3, kv_heads=3))
    assert kept.traceback
    assert handle() is None


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("work()", 0),
        ("work(); os.chdir('/')", 0),
        ("work(); signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("multiprocessing.get_context('fork').Process(target=work).start()", 0),
    ],
    ids=["exit", "elsewhere", "signal", "worker"],
)
def test_a_state_folder_keeps_sessions_from_one_process_to_the_next(
    tmp_path, monkeypatch, device, ending, status
):
    monkeypatch.chdir(tmp_path.parent)
    saved = python(
        "import attnd, multiprocessing, numpy, os, signal\n"
        "def work():\n"
        "    global session\n"
        "    layer = attnd.Layer(attnd.Dense(), dtype='float32', query_heads=1, key_dim=8)\n"
        "    session = attnd.connect().create_session([layer])\n"
        "    session.store(0, *numpy.full((2, 1, 3, 1, 8), 7, 'f4'))\n"
        "    print(session.id, flush=True)\n" + ending,
        ATTND_ADDRESS="embedded",
        ATTND_DEVICE=device,
        ATTND_STATE_DIR=tmp_path.name,
    )
    assert (saved.returncode, saved.stderr) == (status, "")
    with (
        attnd.embed(device=device, state_dir=tmp_path) as client,
        client.resume_session(saved.stdout.strip()) as session,
    ):
        out = session.attend(0, torch.ones(1, 1, 1, 8)).out
    torch.testing.assert_close(out, torch.full_like(out, 7))


def test_a_forked_child_does_not_keep_the_state_folder(tmp_path):
    ran = python(
        "import attnd, os\n"
        f"settings = dict(device='cpu', state_dir={str(tmp_path)!r})\n"
        "client, (ended, alive) = attnd.embed(**settings), os.pipe()\n"
        "if not os.fork():\n"
        "    os.close(alive)\n"
        "    os._exit(len(os.read(ended, 1)))\n"
        "client.close()\n"
        "attnd.embed(**settings)"
    )
    assert ran.returncode == 0, ran.stderr


def test_a_signal_handler_may_call_the_engine_during_a_step(embedded):
    tensors, calls = qkv(300), []
    want = embedded.forward(DENSE, *tensors).out
    before = signal.signal(signal.SIGALRM, lambda *_: calls.append(embedded.info()))
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    try:
        while len(calls) < 20:
            assert embedded.forward(DENSE, *tensors).out.equal(want)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_forked_child_is_told_to_connect_again():
    ran = python(
        "import attnd, os\n"
        "client = attnd.embed(device='cpu')\n"
        "if not os.fork():\n"
        "    print(attnd.embed(device='cpu').info().sessions)\n"
        "    client.info()\n"
        "os.wait()\n"
        "print(client.info().sessions)"
    )
    assert (ran.returncode, ran.stdout) == (0, "0\n0\n")
    assert "Connect in the child" in ran.stderr


@pytest.mark.usefixtures("on_gpu")
@pytest.mark.parametrize("use", ["attnd.embed(device='cuda')", "torch.ones(1, device='cuda')"])
def test_a_child_that_was_forked_after_cuda_began_is_told_why_it_has_no_gpu(use):
    ran = python(
        f"import attnd, os, torch\nused = {use}\n"
        "if not os.fork():\n"
        "    attnd.embed(device='auto')\n"
        "os.wait()"
    )
    assert "forked after its parent had used CUDA" in ran.stderr


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"pool": 1}, TypeError, "pool_bytes"),
        ({"pool_bytes": "much"}, attnd.InvalidArgumentError, "pool-bytes"),
        ({"device": "tpu"}, attnd.InvalidArgumentError, "tpu"),
    ],
)
def test_a_bad_setting_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        attnd.embed(**settings)


def test_without_the_library_it_says_what_to_install():
    ran = python("import attnd; attnd.connect('embedded')", ATTND_LIBRARY="")
    assert "Install the package attnd-server" in ran.stderr


def test_the_library_exports_its_interface_alone():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True)
    names = {line.split()[-1] for line in listing.splitlines()}
    headers = "".join(x.read_text() for x in (Path(__file__).parents[2] / "embedded").glob("*.h"))
    assert names == set(re.findall(r"^\w+\*? (attnd_\w+)\(", headers, re.MULTILINE))
