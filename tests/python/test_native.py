"""Steps and stripes through the native library's gRPC, and through grpcio in its place."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attnd
from interrupts import frozen
from loads import DENSE, LAYER, assert_same
from oracle import qkv
from proxies import relay
from servers import launch, serve

MOVING_METHODS = ("StreamSteps", "WriteBuffer", "ReadBuffer")
# More than a connection's buffers in the kernel take, so a frozen server leaves them unsent.
STUCK_BYTES = 64 << 20
PROGRAM = """
import os, sys
import attnd, numpy
layer = attnd.Layer(attnd.Dense(window=1), dtype="float16", query_heads=1, key_dim=64)
client = attnd.connect(sys.argv[1], path="striped")

def work(value):
    with client.create_session([layer]) as session:
        for tokens in (1, 20_000, 1):
            x = numpy.full((1, tokens, 1, 64), value, "float16")
            assert (session.step(0, x, x, x).out == value).all()
"""


def libraries_of(proxy):
    """Those that made the calls which move tensors, in order, less repeats."""
    agents = [agent for method, agent in proxy.agents if method in MOVING_METHODS]
    names = ["native" if agent.startswith("grpc-c++") else "grpcio" for agent in agents]
    return [x for index, x in enumerate(names) if names[index - 1 : index] != [x]]


def run_program(address, more, **variables):
    with relay(address) as proxy:
        command = [sys.executable, "-c", PROGRAM + more, proxy.address]
        env = {name: x for name, x in (os.environ | variables).items() if x}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return libraries_of(proxy), done.stderr


def test_steps_and_stripes_take_the_library_that_is_chosen(client, grpc_library):
    tensors = qkv(2560)
    want = client.forward(DENSE, *tensors)

    async def main():
        async with (
            await attnd.aio.connect(proxy.address, path="striped") as aio,
            await aio.create_session([LAYER]) as session,
        ):
            return await session.step(0, *tensors), await aio.forward(DENSE, *tensors)

    with (
        relay(client.address) as proxy,
        attnd.connect(proxy.address, path="striped") as other,
        other.create_session([LAYER]) as session,
    ):
        got = [session.step(0, *tensors), other.forward(DENSE, *tensors), *asyncio.run(main())]
    assert libraries_of(proxy) == [grpc_library]
    for ours, theirs in zip(got, [got[0], want] * 2, strict=True):
        assert_same(ours, theirs)


def test_the_setting_is_checked(address, monkeypatch):
    monkeypatch.setenv("ATTND_NATIVE", "0")
    with pytest.raises(ValueError, match="ATTND_NATIVE is '0', but must be on or off"):
        attnd.connect(address)


def test_a_missing_library_is_done_without_and_an_unfit_one_is_reported(address):
    missing = "sys.modules['attnd_server'] = None\nwork(1)"
    assert run_program(address, missing, ATTND_LIBRARY="") == (["grpcio"], "")
    libraries, errors = run_program(address, "work(1)", ATTND_LIBRARY="libm.so.6")
    assert libraries == ["grpcio"]
    assert errors.count("attnd's native library is unfit") == 1


@pytest.mark.parametrize("fork_support", ["", "1"])
def test_a_child_leaves_the_library_alone_once_its_parent_has_used_it(address, fork_support):
    more = """
def in_child(value):
    if os.fork() == 0:
        work(value)
        sys.exit()  # Unlike os._exit, this runs the finalizers.
    assert os.wait()[1] == 0

in_child(1)
work(2)
in_child(3)
work(4)
"""
    libraries, _ = run_program(address, more, GRPC_ENABLE_FORK_SUPPORT=fork_support)
    assert libraries == ["native", "grpcio", "native"]


@pytest.mark.parametrize("how", ["interrupt", "timeout", "close"])
@pytest.mark.parametrize("call", ["step", "large step", "write", "read"])
def test_a_call_to_a_frozen_server_can_be_ended(grpc_library, call, how):
    tensors = qkv(20_000 if call == "large step" else 1)
    path, data = "inline" if "step" in call else "striped", np.zeros(STUCK_BYTES // 4, "f4")
    with launch() as (server, address), attnd.connect(address, path=path, retry=0) as client:
        session, tensor = client.create_session([LAYER]), client.upload(data + 1)
        session.step(0, *qkv(1))
        calls = {
            "write": lambda: client.upload(data, into=tensor),
            "read": lambda: client.download(tensor, into=data),
        }
        end, error = {
            "interrupt": (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
            "timeout": (lambda: None, attnd.UnavailableError),
            "close": (client.close, (attnd.UnavailableError, ValueError)),
        }[how]
        with frozen(server):
            (timer := threading.Timer(0.3, end)).start()
            # Only the frozen server's connection timing out would end it otherwise.
            with pytest.raises(error) as ended, attnd.timeout(0.3 if how == "timeout" else 15):
                calls.get(call, lambda: session.store(0, *tensors[1:]))()
            assert (getattr(ended.value, "reason", "") == "TIMED_OUT") == (how == "timeout")
        timer.join()
        if call == "read":
            time.sleep(0.2)
            assert not data.any()


def test_a_stream_that_ended_while_idle_costs_no_retry(tmp_path, grpc_library):
    flags = ("--state-dir", tmp_path, "--shutdown-grace", "100ms")
    with serve(*flags) as address:
        client = attnd.connect(address, path="inline", retry=0)
        session = client.create_session([LAYER])
        session.step(0, *qkv(1))
    with serve(*flags, listen=address), client:
        time.sleep(1.5)  # For any back-off of a connection that has tried again.
        session.step(0, *qkv(1))
        assert session.length(0) == 2


def test_threads_and_more_tasks_than_streams_each_get_their_own_replies(client):
    steps = [qkv(3) for _ in range(20)]
    with attnd.connect(client.address, path="inline") as other:

        def step(tensors):
            with other.create_session([LAYER]) as session:
                return session.step(0, *tensors)

        want = [step(x) for x in steps]
        with ThreadPoolExecutor(6) as pool:
            threaded = list(pool.map(step, steps))

    async def main():
        async with (
            await attnd.aio.connect(proxy.address, path="inline") as aio,
            await aio.create_session([LAYER] * len(steps)) as session,
        ):
            await session.step(0, *steps[0])
            await session.truncate(0)
            return await asyncio.gather(*(session.step(i, *x) for i, x in enumerate(steps)))

    with relay(client.address) as proxy:
        got = asyncio.run(main())
    assert [method for method, _ in proxy.calls].count("StreamSteps") == 8
    for ours, theirs in zip(threaded + got, want + want, strict=True):
        assert_same(ours, theirs)
