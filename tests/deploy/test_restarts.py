"""Servers and proxies that go away, as clients see them."""

import hashlib
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from safetensors.numpy import save_file

import attnd
from cluster import REPLICAS, wait_for
from servers import serve
from streams import CAUSAL, DENSE, LARGE, WIDE, owner, qkv

INPUTS = [qkv(tokens, seed) for seed, tokens in enumerate([1, 1, LARGE, 1, 3])]


def step(session, n):
    """A digest of the result of the nth step."""
    return hashlib.sha256(session.step(0, *INPUTS[n % len(INPUTS)]).out).digest()


def generate(session, digests, stop):
    while not stop.wait(0.02):
        digests.append(step(session, len(digests)))


def come_and_go(client, digests, stop):
    while not stop.wait(0.02):
        client.forward(DENSE, *INPUTS[0])
        with client.create_session([WIDE]) as session:
            digests.append(step(session, 0))


def test_a_rolling_restart_under_load_loses_no_session_and_changes_no_bit(cluster, tmp_path):
    stop, runs, visits = threading.Event(), [[] for _ in REPLICAS], []
    clients = [cluster.enter_context(cluster.connect()) for _ in REPLICAS]
    sessions = [client.create_session([WIDE]) for client in clients]
    assert sorted(map(owner, sessions)) == REPLICAS

    resting = clients[1].create_session([WIDE])
    step(resting, 2)
    assert cluster.attnctl("sessions", "export", resting.id, tmp_path / "before").returncode == 0
    save_file(dict(zip("qkv", INPUTS[2], strict=True)), tmp_path / "in")
    outputs = set()

    def run_attnctl():
        """It never retries, so it runs between restarts."""
        files = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
        done = cluster.attnctl("run", "--op", CAUSAL, *files, "--chunks", f"{LARGE - 1},1")
        assert done.returncode == 0, done.stderr
        outputs.add((tmp_path / "out").read_bytes())

    def wait_for_progress():
        goals = [(run, len(run) + len(INPUTS)) for run in [*runs, visits]]
        wait_for(
            lambda: any(x.done() for x in load) or all(len(run) >= n for run, n in goals), "steps"
        )

    with ThreadPoolExecutor() as pool:
        load = [pool.submit(generate, *x, stop) for x in zip(sessions, runs, strict=True)]
        load.append(pool.submit(come_and_go, clients[0], visits, stop))
        try:
            for replica in reversed(REPLICAS):
                wait_for_progress()
                cluster.restart_server(replica)
                run_attnctl()
            wait_for_progress()
            cluster.restart_proxy()
            wait_for_progress()
        finally:
            stop.set()
    for thread in load:
        thread.result()

    assert len(outputs) == 1
    assert cluster.attnctl("sessions", "export", resting.id, tmp_path / "after").returncode == 0
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()

    with serve() as address, attnd.connect(address) as client:
        undisturbed = client.create_session([WIDE])
        expected = [step(undisturbed, n) for n in range(max(map(len, runs)))]
    assert set(visits) == {expected[0]}
    for session, run in zip(sessions, runs, strict=True):
        assert run == expected[: len(run)]
        session.delete()


def test_while_a_server_is_away_only_its_own_calls_fail(cluster):
    with cluster.connect(retry=0) as client, client.create_session([WIDE]) as session:
        first = step(session, 0)
        assert cluster.stop_server(owner(session)) == 0
        for _ in REPLICAS:  # At first the proxy doesn't know.
            client.forward(DENSE, *INPUTS[0])
        wait_for(lambda: owner(session) not in cluster.up(), "the proxy missing a server")
        with pytest.raises(attnd.UnavailableError, match=f"can't reach {owner(session)}"):
            session.info()
        assert cluster.attnctl("info").returncode == 0
        with client.create_session([WIDE]) as new:  # With no retries, it moves home at once.
            assert owner(new) != owner(session)
            assert client.upload(np.zeros(1, np.float32)).buffer.id.startswith(owner(new))

        cluster.start_server(owner(session))
        cluster.wait_until_reached(owner(session))
        session.truncate(0)
        assert step(session, 0) == first


def test_a_crash_in_mid_call_is_unavailable_and_then_a_synced_session_goes_on(cluster):
    with cluster.connect(retry=0) as client, ThreadPoolExecutor() as pool:
        session = client.create_session([WIDE])
        step(session, 0)
        session.sync()
        home, before = owner(session), cluster.requests("StreamSteps")
        bench = ["bench", "decode", "--cached", "0", "--seconds", "30"]
        attnctl = pool.submit(cluster.attnctl, *bench, replica=home)
        wait_for(
            lambda: cluster.requests("StreamSteps")[home] > before[home] + 1, "attnctl's steps"
        )
        cluster.freeze_server(home)
        calls = [pool.submit(step, session, 0), pool.submit(session.info)]
        answered = wait(calls, timeout=0.3).done
        cluster.stop_server(home, signal.SIGKILL)
        assert not answered
        for call in calls:
            with pytest.raises(attnd.UnavailableError):
                call.result()
        # The C++ client's words for what it would retry, whichever way the proxy ends the call.
        assert re.search("was cut off|cancelled the call", attnctl.result().stderr)

        cluster.start_server(home)
        cluster.wait_until_reached(home)
        assert session.info().layers[0].recovered
        step(session, 0)
