"""What was given no ttl lasts while its handle is held. Every expiry is logged."""

import asyncio
import io
import subprocess
import sys
import time

import attnd
import attnd.split
from loads import LAYER
from oracle import qkv
from servers import serve
from test_recovery import wait_until

TTL = ("--session-ttl", "2s")


def ids(client):
    return {x.id for x in client.list_sessions()}


def test_handles_keep_what_was_given_no_ttl(capfd):
    with serve(*TTL) as address, attnd.connect(address) as client:
        with attnd.connect(address) as closed:
            left, resumed = (closed.create_session([LAYER]) for _ in range(2))
        created, timed = client.create_session([LAYER]), client.create_session([LAYER], ttl=2)
        files = {}
        for session in (created, timed):
            session.export(file := io.BytesIO())
            files[session] = io.BytesIO(file.getvalue())
        held = [created, created.fork(), client.resume_session(resumed.id)]
        held.append(client.import_session(files[created]))
        doomed = [
            timed,
            timed.fork(),
            created.fork(ttl=2),
            client.import_session(files[timed]),
            left,
        ]
        split = attnd.split.create_session([client, client], [LAYER])
        buffer, dropped = client.create_buffer(8), client.create_session([LAYER]).id
        dropped_buffer = client.create_buffer(8).id

        time.sleep(5)
        assert ids(client) == {x.id for x in held} | set(split.id.split(","))
        assert (client.info().buffers, buffer.read()) == (1, bytes(8))
        assert created.info().idle >= 5
        for session in (*held, split):
            session.step(0, *qkv(1))
    log = capfd.readouterr().err
    for expired in (dropped, dropped_buffer, *(x.id for x in doomed)):
        assert f"{expired} expired" in log


def test_any_call_makes_a_forked_child_renew_what_it_inherited():
    program = """
import os, sys, threading, time
import attnd
client = attnd.connect(sys.argv[1])
layer = attnd.Layer(attnd.Dense(), dtype="float32", query_heads=1, key_dim=64)
session = client.create_session([layer])
if os.fork() == 0:
    assert threading.active_count() == 1
    client.info()
    time.sleep(4)
    print(len(client.list_sessions()), flush=True)
    os._exit(0)
client.close()
os.wait()
"""
    with serve(*TTL) as address:
        command = [sys.executable, "-c", program, address]
        done = subprocess.run(command, capture_output=True, timeout=60)
    assert done.stdout == b"1\n", done.stderr


def test_an_asyncio_handle_keeps_its_session_through_a_restart(tmp_path):
    flags = (*TTL, "--state-dir", tmp_path, "--unclaimed-ttl", "1s")

    async def main():
        with serve(*flags) as address:
            client = await attnd.aio.connect(address)
            held, timed = [await client.create_session([LAYER], ttl=x) for x in (None, 2)]
        with serve(*flags, listen=address), attnd.connect(address) as other:
            async with client:
                time.sleep(4)  # The event loop is busy.
                assert ids(other) == {held.id} != {timed.id}
            wait_until(lambda: not ids(other))

    asyncio.run(main())
