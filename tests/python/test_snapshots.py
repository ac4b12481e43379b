"""Sessions to files and back."""

import asyncio
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import attnd
from attnd._core import _snapshots, _waiting
from interrupts import interrupted_everywhere
from loads import LAYER, assert_same
from oracle import qkv
from servers import serve

pytestmark = pytest.mark.also_embedded

RECURRENT = attnd.Layer(
    attnd.GatedLinear(), dtype="float32", query_heads=4, kv_heads=2, key_dim=64, value_heads=4
)
TOKENS = 5000  # Three chunks.


@pytest.fixture
def stored():
    return qkv(0, TOKENS)[1:]


@pytest.fixture
def session(client, stored):
    with client.create_session([LAYER], client_state=b"mine") as session:
        session.store(0, *stored)
        yield session


def snapshot(session):
    session.export(file := io.BytesIO())
    return file.getvalue()


def test_a_session_moves_to_another_server_and_gives_the_same_bits(client, device, tmp_path):
    def step(session, tensors, **options):
        q, k, v = tensors
        return session.step(0, q, k, v, **options), session.step(1, q, k, q, **options)

    path, steps = tmp_path / "s.safetensors", [(qkv(2), True), (qkv(70), False)]
    with (
        serve("--replica", "other", device=device) as address,
        attnd.connect(address) as other,
        client.create_session([LAYER, RECURRENT], client_state=b"mine") as session,
    ):
        step(session, qkv(100))
        step(session, qkv(7))
        assert session.export(path) == path.stat().st_size
        moved = other.import_session(str(path))
        assert moved.id.startswith("other.")
        assert (moved.info().layers, moved.info().client_state) == (session.info().layers, b"mine")
        for tensors, replace in steps:
            got, want = (step(x, tensors, replace=replace) for x in (moved, session))
            assert_same(got[0], want[0])
            assert_same(got[1], want[1])
    assert list(tmp_path.iterdir()) == [path]


def test_safetensors_finds_what_was_stored(session, stored, tmp_path):
    session.export(tmp_path / "s")
    tensors = load_file(tmp_path / "s")
    for name, want in zip(["layers.0.keys", "layers.0.values"], stored, strict=True):
        assert tensors[name].shape == (-(-TOKENS // 64), 2, 64, 64)
        tokens = tensors[name].transpose(1, 2).flatten(0, 1)
        assert tokens[:TOKENS].equal(want[0])
        assert tokens[TOKENS:].equal(torch.zeros(-TOKENS % 64, 2, 64))


def test_files_are_written_and_read_in_chunks(client, session):
    sizes = []

    class Grudging(io.BytesIO):
        def write(self, data):
            sizes.append(len(data))
            return super().write(data[:1_000_000])

        def read(self, size=-1):
            sizes.append(size)
            return super().read(min(size, 1_000_000))

    file = Grudging()
    assert session.export(file) == file.tell() > 2 * _snapshots.CHUNK_BYTES
    file.seek(0)
    with client.import_session(file) as copy:
        assert snapshot(copy) == file.getvalue()
    assert all(0 < size <= 2 << 20 for size in sizes)


def test_a_failed_export_leaves_the_path_as_it_was(client, session, tmp_path):
    (path := tmp_path / "s").write_bytes(b"old")
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        session.export(path)
    session.delete()
    for target in (path, tmp_path / "new"):
        with pytest.raises(attnd.NotFoundError):
            session.export(target)
    assert [(x, x.read_bytes()) for x in tmp_path.iterdir()] == [(path, b"old")]


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # A file that was opened and never returned.
def test_an_interrupt_anywhere_replaces_every_path_or_none_and_leaves_no_other(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]

    async def write(files):
        return sum(file.write(b"new") for file in files)

    def export():
        _waiting.finish(_snapshots.write_whole(_waiting.Waiter(), paths, write))

    for _ in interrupted_everywhere(export):
        assert sorted(tmp_path.iterdir()) in ([], paths)
        for path in list(tmp_path.iterdir()):
            assert path.read_bytes() == b"new"
            path.unlink()
    assert [x.stat().st_mode & 0o777 for x in paths] == [0o600] * 2


def test_a_link_or_a_pipe_stays_what_it_is(session, tmp_path):
    want, link, pipe = snapshot(session), tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("file")
    session.export(link)
    assert link.is_symlink()
    assert (tmp_path / "file").read_bytes() == want
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(pipe.read_bytes)
        session.export(pipe)
    assert read.result() == want


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[:-1],
        lambda x: b"\xff" * 8 + x[8:],
        lambda x: x[:3_000_000] + bytes([x[3_000_000] ^ 1]) + x[3_000_001:],
    ],
    ids=["empty", "short", "header", "bit"],
)
def test_a_damaged_snapshot_is_refused_and_leaves_nothing(client, session, damage):
    data, free = damage(snapshot(session)), client.info().pool_free_bytes

    async def main():
        async with await attnd.aio.connect(client.address) as aio:
            await aio.import_session(io.BytesIO(data))

    for load in (lambda: client.import_session(io.BytesIO(data)), lambda: asyncio.run(main())):
        with pytest.raises(attnd.InvalidArgumentError) as refusal:
            load()
        assert refusal.value.reason == "BAD_SNAPSHOT"
    assert (client.info().sessions, client.info().pool_free_bytes) == (1, free)


def test_a_files_own_error_reaches_the_caller(client, session, tmp_path):
    broken = mock.Mock()
    broken.write.side_effect = OSError("no room")
    broken.read.side_effect = [snapshot(session)[:100_000], OSError("bad sector")]
    with pytest.raises(OSError, match="no room"):
        session.export(broken)
    with pytest.raises(OSError, match="bad sector"):
        client.import_session(broken)
    with pytest.raises(FileNotFoundError):
        client.import_session(tmp_path / "none")
    with pytest.raises(IsADirectoryError):
        session.export(tmp_path)
    with pytest.raises(TypeError, match="binary file"):
        session.export(io.StringIO())
    with pytest.raises(TypeError, match="binary file"):
        client.import_session(b"bytes")
    assert [x.id for x in client.list_sessions()] == [session.id]


def test_asyncio_exports_imports_and_cancels(client, session, tmp_path):
    path, began, cancelled = tmp_path / "s", threading.Event(), threading.Event()
    write = _snapshots.Writer.write

    def held_up(*arguments):
        began.set()
        cancelled.wait(60)
        write(*arguments)

    async def main():
        async with await attnd.aio.connect(client.address) as aio:
            resumed = await aio.resume_session(session.id)
            with mock.patch.object(_snapshots.Writer, "write", held_up):
                task = asyncio.create_task(resumed.export(path))
                await asyncio.to_thread(began.wait, 60)
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
                cancelled.set()
            assert list(tmp_path.iterdir()) == []
            await resumed.export(path)
            async with await aio.import_session(path) as copy:
                assert (await copy.info()).tokens == TOKENS

    asyncio.run(main())
    assert path.read_bytes() == snapshot(session)
