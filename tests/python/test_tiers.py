"""Sessions beyond the pool, through a crash, and on a disk that fills up."""

import contextlib
import functools
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import attnd
import attnd.split
import crashes
from servers import BIN, launch, run, serve
from test_recovery import wait_until

LAYER = attnd.Layer(attnd.Dense(causal=True), dtype="float32", query_heads=2, key_dim=64)
PAGE_BYTES = 64 << 10


def qkv(tokens, seed=0):
    return np.random.default_rng(seed).standard_normal((3, 1, tokens, 2, 64), np.float32)


def take_turns(client):
    """Twenty sessions of 12 pages."""
    sessions = [client.create_session([LAYER] * 3) for _ in range(20)]
    return sessions, [
        session.step(layer, *qkv(tokens, seed + layer)).out.tobytes()
        for tokens in (200, 1, 23)
        for seed, session in enumerate(sessions)
        for layer in range(3)
    ]


@pytest.mark.parametrize("kind", ["server", "embedded"])
def test_ten_times_the_pool_take_turns_with_the_same_bits(client, device, tmp_path, kind):
    sessions, want = take_turns(client)
    for session in sessions:
        session.delete()
    pool, host = 24 * PAGE_BYTES, 48 * PAGE_BYTES
    with contextlib.ExitStack() as stack:
        if kind == "server":
            flags = ("--state-dir", tmp_path, f"--host-cache-bytes={host}")
            small = attnd.connect(stack.enter_context(serve(*flags, device=device, pool=f"{pool}")))
        else:
            sizes = {"pool_bytes": pool, "host_cache_bytes": host}
            small = attnd.embed(device=device, state_dir=tmp_path, **sizes)
        _, got = take_turns(stack.enter_context(small))
        assert got == want
        listed = small.list_sessions()
        assert any(x.host_bytes for x in listed)
        assert sum(x.disk_bytes for x in listed) >= 10 * pool - pool - host
        assert {x.unshared_bytes for x in listed} == {12 * PAGE_BYTES}


def test_kills_at_random_moments_lose_no_synced_step():
    counts = crashes.run(kills=6)
    assert counts["sync"] > 0
    assert counts["lost nothing"] + counts["went back"] > 0


def test_sync_says_so_if_there_is_no_state_folder(client):
    with client.create_session([LAYER]) as session, pytest.raises(attnd.AttndError) as refusal:
        session.sync()
    assert refusal.value.reason == "NO_STATE_DIR"


def test_an_embedded_session_survives_a_kill_after_a_sync(tmp_path):
    program = """
import asyncio, os, sys, attnd, numpy
async def main():
    client = await attnd.aio.embed(device="cpu", state_dir=sys.argv[1])
    layer = attnd.Layer(attnd.Dense(), dtype="float32", query_heads=1, key_dim=8)
    session = await client.create_session([layer])
    await session.store(0, *numpy.full((2, 1, 3, 1, 8), 7, "f4"))
    await session.sync()
    print(session.id, flush=True)
    os.kill(os.getpid(), 9)
asyncio.run(main())
"""
    ran = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert ran.returncode == -signal.SIGKILL, ran.stderr
    with attnd.embed(device="cpu", state_dir=tmp_path) as client:
        session = client.resume_session(ran.stdout.strip())
        assert session.info().layers[0].recovered
        assert np.allclose(session.attend(0, np.ones((1, 1, 1, 8), "f4")).out, 7)


@pytest.fixture
def two_servers(tmp_path):
    """Their clients, and a function that kills the first server and starts it again."""
    address = f"unix:{tmp_path}/socket"
    flags = ("--state-dir", tmp_path / "crashes")
    with (
        serve("--state-dir", tmp_path / "stays", "--replica", "other") as other,
        contextlib.ExitStack() as stack,
    ):
        server, _ = stack.enter_context(launch(*flags, listen=address))
        clients = [stack.enter_context(attnd.connect(x)) for x in (address, other)]

        def crash():
            server.kill()
            server.wait()
            stack.enter_context(launch(*flags, listen=address))

        yield clients, crash


def test_no_handle_exports_or_mixes_what_a_crash_took_back(two_servers):
    clients, crash = two_servers
    alone = clients[0].create_session([LAYER])
    synced, ahead = (attnd.split.create_session(clients, [LAYER]) for _ in range(2))
    for session in (alone, synced, ahead):
        session.step(0, *qkv(10))
        session.step(0, *qkv(10, 1))
        session.sync()
    for session in (alone, ahead):
        session.truncate(5)
        session.step(0, *qkv(15, 2))
        session.step(0, *qkv(1, 3))
    crash()

    synced.step(0, *qkv(1))
    resumed = attnd.split.resume_session(clients, ahead.id)
    for refused in (
        lambda: alone.export(io.BytesIO()),
        lambda: ahead.export([io.BytesIO(), io.BytesIO()]),
        lambda: resumed.step(0, *qkv(1)),
        lambda: resumed.step(0, *qkv(1), replace=True),
    ):
        with pytest.raises(attnd.FailedPreconditionError):
            refused()
    resumed.truncate(0)
    resumed.step(0, *qkv(1))
    clients[0].resume_session(alone.id).export(io.BytesIO())


@pytest.mark.parametrize("is_split", [False, True])
def test_a_client_state_that_a_crash_lost_is_an_error_until_it_is_set_again(two_servers, is_split):
    clients, crash = two_servers
    split = functools.partial(attnd.split.create_session, clients)
    maker = split if is_split else clients[0].create_session
    kept, lost, quiet = (maker([LAYER], labels={"user": "a"}) for _ in range(3))
    for session in (kept, lost, quiet):
        session.step(0, *qkv(10))
        session.set_client_state(b"synced")
        session.sync()
    lost.set_client_state(b"lost")
    quiet.set_client_state(b"lost")
    crash()

    with pytest.raises(attnd.FailedPreconditionError):  # It is a retry, and so leaves a doubt.
        lost.step(0, *qkv(1))
    kept.step(0, *qkv(1))
    assert (kept.info().client_state, kept.info().labels) == (b"synced", {"user": "a"})
    for refused in (
        quiet.fork,
        lambda: quiet.attend(0, qkv(1)[0]),
        lost.info,
        lost.sync,
        lambda: lost.export([io.BytesIO(), io.BytesIO()] if is_split else io.BytesIO()),
        lambda: lost.step(0, *qkv(1)),
    ):
        with pytest.raises(attnd.FailedPreconditionError) as refusal:
            refused()
        assert refusal.value.reason == "CLIENT_STATE_LOST"
    lost.set_client_state(b"again")
    assert np.array_equal(lost.step(0, *qkv(1)).out, kept.step(0, *qkv(1), replace=True).out)
    assert lost.info().client_state == b"again"


@pytest.mark.parametrize("replace", [False, True])
def test_a_split_layer_that_lost_one_step_keeps_what_came_before_it(two_servers, replace):
    clients, crash = two_servers
    session = attnd.split.create_session(clients, [LAYER])
    session.step(0, *qkv(90))
    before_last = session.attend(0, qkv(1)[0]).out.tobytes()
    session.step(0, *qkv(10, 1))
    length, want = 100, session.attend(0, qkv(1)[0]).out.tobytes()
    if replace:
        length, want = 90, before_last
    session.sync()
    session.step(0, *qkv(20, 2), replace=replace)
    crash()

    resumed = attnd.split.resume_session(clients, session.id)
    assert resumed.length(0) == length
    resumed.truncate(length)
    assert resumed.attend(0, qkv(1)[0]).out.tobytes() == want


def test_a_suspended_client_finds_its_session_again(tmp_path, capfd):
    program = """
import os, signal, sys, attnd, numpy
layer = attnd.Layer(attnd.Dense(), dtype="float32", query_heads=1, key_dim=8)
session = attnd.connect(sys.argv[1]).create_session([layer])
session.store(0, *numpy.full((2, 1, 3, 1, 8), 7, "f4"))
os.kill(os.getpid(), signal.SIGSTOP)
assert numpy.allclose(session.attend(0, numpy.ones((1, 1, 1, 8), "f4")).out, 7)
"""
    address = f"unix:{tmp_path}/socket"  # So it has the default state folder.
    with serve("--session-ttl", "1s", listen=address), attnd.connect(address) as client:
        with subprocess.Popen([sys.executable, "-c", program, address]) as suspended:
            try:
                wait_until(
                    lambda: any(x.unclaimed and x.disk_bytes for x in client.list_sessions())
                )
            finally:
                suspended.send_signal(signal.SIGCONT)
        assert suspended.returncode == 0
    assert "is unclaimed" in capfd.readouterr().err


@pytest.fixture
def small_disk(tmp_path, request):
    """A command that runs another where `tmp_path` is a small disk, and our path to that."""
    size = getattr(request, "param", "48m")
    mount = f'mount -t tmpfs -o size={size} none "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user can't mount a file system")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield enter, Path(f"/proc/{holder.pid}/root{tmp_path}")


def fill(file):
    with contextlib.suppress(OSError), file.open("ab", buffering=0) as junk:
        while True:
            junk.write(bytes(4096))
    assert os.statvfs(file).f_bavail == 0


def test_a_full_disk_refuses_more_and_loses_nothing_that_was_accepted(small_disk, tmp_path):
    enter, disk = small_disk
    command = [*enter, BIN / "attnd", "--device=cpu", "--listen=127.0.0.1:0", "--metrics=off"]
    command += ["--allow-unauthenticated", f"--state-dir={tmp_path}/state"]
    with run(command) as (server, address), attnd.connect(address) as client:
        sessions = [client.create_session([LAYER], client_state=bytes(100_000)) for _ in range(4)]
        sessions[0].store(0, *qkv(1)[1:])
        fill(disk / "junk")
        with pytest.raises(attnd.ResourceExhaustedError, match="No space left") as refusal:
            [x.store(0, *qkv(640, seed)[1:]) for seed, x in enumerate(sessions * 20)]
        assert refusal.value.reason == "POOL_FULL"
        with pytest.raises(attnd.ResourceExhaustedError, match="No space left"):
            [client.create_session([LAYER], client_state=bytes(1 << 20)) for _ in range(20)]
        want = {x.id: x.attend(0, qkv(1)[0]).out.tobytes() for x in sessions}
        count = client.info().sessions
    assert server.returncode == 0
    fill(disk / "junk")
    with run(command) as (server, address), attnd.connect(address) as client:
        assert client.info().sessions == count
        got = {x: client.resume_session(x).attend(0, qkv(1)[0]).out.tobytes() for x in want}
        assert got == want
        client.resume_session(sessions[0].id).delete()
    assert server.returncode == 0


def save_as_format_1(folder, count, tokens):
    """Gives what each session answers to a query."""
    folder.mkdir()
    want = {}
    with serve() as address, attnd.connect(address) as client:
        for seed in range(count):
            session = client.create_session([LAYER])
            session.store(0, *qkv(tokens, seed)[1:])
            with (folder / f"{session.id}.session").open("wb") as file:
                session.export(file)
            want[session.id] = session.attend(0, qkv(1)[0]).out.tobytes()
    return want


def answers(address):
    with attnd.connect(address) as client:
        sessions = [client.resume_session(x.id) for x in client.list_sessions()]
        return {x.id: x.attend(0, qkv(1)[0]).out.tobytes() for x in sessions}


@pytest.mark.parametrize("small_disk", ["96m"], indirect=True)
def test_a_disk_that_format_1_has_more_than_half_filled_is_migrated(small_disk, tmp_path):
    enter, disk = small_disk
    want = save_as_format_1(disk / "state", 20, 3 << 10)
    command = [*enter, BIN / "attnd", "--device=cpu", "--listen=127.0.0.1:0", "--metrics=off"]
    command += ["--allow-unauthenticated", f"--state-dir={tmp_path}/state"]
    for _ in range(2):
        with run(command) as (_, address):
            assert answers(address) == want


def test_what_an_older_server_deletes_after_a_killed_migration_stays_deleted(tmp_path):
    state = tmp_path / "state"
    want = save_as_format_1(state, 300, 1)
    log = state / "catalogue.db-wal"
    command = [BIN / "attnd", "--device=cpu", "--listen=127.0.0.1:0", "--metrics=off"]
    with subprocess.Popen([*command, "--pool-bytes=64MiB", f"--state-dir={state}"]) as server:
        try:
            while server.poll() is None and not (log.exists() and log.stat().st_size > 70_000):
                pass
        finally:
            server.kill()
    for file in state.glob("*.session"):
        file.unlink()
        del want[file.stem]
    with serve("--state-dir", state) as address:
        assert want
        assert answers(address) == want
