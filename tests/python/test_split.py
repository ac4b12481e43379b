"""A split session against an ordinary one, with every server well."""

import asyncio
import contextlib
import dataclasses
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import attnd
import attnd.split
from oracle import check
from splitting import DELTA, DENSE, LAYERS, Pair, addresses, assert_same, clients, tensors
from test_docs import run_snippets

__all__ = ["addresses", "clients"]  # Fixtures.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("servers", [1, 2, 3])
def test_every_kind_of_layer_agrees_with_one_server(client, clients, servers, dtype):
    layers = [dataclasses.replace(x, dtype=dtype) for x in LAYERS]
    with Pair(client, clients[:servers], layers) as pair:
        for index in range(len(layers)):
            pair.step(index, 128)
            pair.step(index, 64)
            pair.step(index, 128, replace=True)
            pair.step(index, 64 if isinstance(layers[index].op, attnd.Hierarchical) else 1)
        pair.assert_same_info()


def test_the_heads_come_back_in_their_order(clients):
    given = tensors(DENSE, 20)
    with attnd.split.create_session(clients, [DENSE]) as session:
        check(session.step(0, **given, return_lse=True), *given.values())


def test_the_other_steps_and_their_options(client, clients):
    windowed = dataclasses.replace(DENSE, op=attnd.Dense(window=64, sink_tokens=4))
    with Pair(client, clients, [windowed, DELTA]) as pair:
        given = tensors(windowed, 100)
        for session in (pair.whole, pair.split):
            assert session.store(0, given["k"], given["v"]).round_trip > 0
        pair.call("attend", 0, given["q"][:, :5], return_lse=True)
        pair.step(0, 3, sink_k=given["k"][:, 10:14], op=dataclasses.replace(windowed.op, scale=0.5))
        heads = windowed.query_heads
        pair.step(0, 2, bias=torch.randn(1, heads, 2, 105), alibi_slopes=torch.rand(heads))
        terms = {"bias": torch.randn(1, 1, 1, 105), "alibi_slopes": torch.rand(1, heads)}
        pair.call("attend", 0, given["q"][:, :5], **terms)
        pair.step(1, 7, initial_state=torch.randn(1, 12, 64, 64))
        pair.step(1, 0)
        recurrent = tensors(DELTA, 2)
        for session in (pair.whole, pair.split):  # The server says that it has no such step.
            with pytest.raises(attnd.InvalidArgumentError):
                session.attend(1, recurrent["q"], into=recurrent["v"])
        pair.assert_same_info()


@pytest.mark.parametrize("path", attnd.PATHS)
def test_large_steps_on_each_path(client, addresses, device, path):
    layer = dataclasses.replace(DENSE, op=attnd.Dense(causal=True, window=8))
    given = {name: x.to(device) for name, x in tensors(layer, 1500).items()}
    with contextlib.ExitStack() as stack:
        two = [stack.enter_context(attnd.connect(x, path=path)) for x in addresses[:2]]
        pair = stack.enter_context(Pair(client, two, [layer]))
        with torch.inference_mode():
            result = pair.call("step", 0, **given)
    slower = {"local_socket": "striped", "cuda_ipc": two[0].path}
    assert result.path == slower.get(path, path)
    assert result.out.device == given["q"].device


def test_numpy_and_into(client, clients):
    given = {name: x.numpy() for name, x in tensors(DENSE, 9).items()}
    into = {"out": np.empty_like(given["q"]), "lse": np.empty((1, 9, 12), np.float32)}
    with Pair(client, clients, [DENSE]) as pair:
        with pytest.raises(ValueError, match="overlaps an input"):
            pair.split.step(0, **given, into=given["q"])
        result = pair.split.step(0, **given, into=into)
        assert result.out is into["out"]
        assert result.lse is into["lse"]
        assert_same(result, pair.whole.step(0, **given, return_lse=True), client)
        assert isinstance(pair.call("step", 0, **given).out, np.ndarray)


def test_heads_and_memory_follow_the_weights(clients):
    with attnd.split.create_session(clients[:2], [DENSE], weights=[2, 1]) as session:
        session.step(0, **tensors(DENSE, 64))
        head = 64 * 128 * 4
        assert session.kv_heads(0) == [4, 2]
        assert [x.list_sessions()[0].pool_bytes for x in clients[:2]] == [4 * head, 2 * head]
        assert session.info().pool_bytes == 6 * head


def test_layers_with_one_kv_head_take_turns(client, clients):
    with Pair(client, clients, [dataclasses.replace(DENSE, kv_heads=1)] * 6) as pair:
        heads = np.array([pair.split.kv_heads(layer) for layer in range(6)])
        assert heads.sum(0).tolist() == [2, 2, 2]
        for layer in range(6):
            pair.step(layer, 5 + layer)
        pair.call("truncate", 3, [1, 5])
        for layer in range(6):
            pair.step(layer, 2)
        pair.assert_same_info()


def test_forks_and_truncation(client, clients):
    with Pair(client, clients, [DENSE, DELTA], client_state=b"a\nb", ttl=99) as pair:
        for tokens in (70, 10):
            pair.step(0, tokens)
            pair.step(1, tokens)
        with pair.fork() as fork:
            fork.step(1, 4, replace=True)
            for length in (75, 81):  # The recurrent layer, and then both, can't go there.
                for session in (fork.whole, fork.split):
                    with pytest.raises(attnd.FailedPreconditionError) as refusal:
                        session.truncate(length)
                    assert refusal.value.reason == "CANNOT_TRUNCATE"
            fork.assert_same_info()
            fork.call("truncate", 70)
            fork.call("truncate", 20, [0])
            fork.call("set_client_state", b"other")
            for each in (fork, pair):
                each.step(0, 3)
                each.step(1, 3)
                each.assert_same_info()
        assert pair.split.info().client_state == b"a\nb"


def test_another_client_resumes_or_imports_it(client, clients, tmp_path):
    with Pair(client, clients, [DENSE, DELTA], client_state=b"kept") as pair:
        for layer in (0, 1, 0, 1):
            pair.step(layer, 9)
        first, pair.split = pair.split, attnd.split.resume_session(clients, pair.split.id)
        pair.step(0, 5, replace=True)
        with pytest.raises(attnd.FailedPreconditionError):
            first.step(0, **tensors(DENSE, 1))
        paths = [tmp_path / f"{i}.safetensors" for i in range(3)]
        assert pair.split.export(paths) == sum(x.stat().st_size for x in paths)
        pair.split.delete()
        pair.split = attnd.split.import_session([clients[2], clients[0], clients[0]], paths)
        pair.step(0, 2)
        pair.step(1, 2, replace=True)
        pair.assert_same_info()


@pytest.mark.parametrize("imported", [False, True])
def test_parts_of_two_copies_are_refused(clients, tmp_path, imported):
    two, paths = clients[:2], [tmp_path / "a", tmp_path / "b"]
    with attnd.split.create_session(two, [DENSE], client_state=b"kept") as session:
        session.export(paths)
        copy = (lambda: attnd.split.import_session(two, paths)) if imported else session.fork
        with copy() as left, copy() as right:
            ids = [x.id.split(",")[server] for server, x in enumerate((left, right))]
            for each in (left, right):
                each.step(0, **tensors(DENSE, 3))
                assert attnd.split.resume_session(two, each.id).info().client_state == b"kept"
            for client, part, path in zip(two, ids, paths, strict=True):
                client.resume_session(part).export(path)
            with pytest.raises(ValueError, match="different sessions"):
                attnd.split.resume_session(two, ",".join(ids))
            with pytest.raises(ValueError, match="different sessions"):
                attnd.split.import_session(two, paths)


def test_parts_that_do_not_belong_together_are_refused(clients):
    def export(session):
        session.export(files := [io.BytesIO(), io.BytesIO()])
        return [x.getvalue() for x in files]

    two = clients[:2]
    with attnd.split.create_session(two, [DENSE]) as session:
        early = export(session)
        session.step(0, **tensors(DENSE, 5))
        late = export(session)
        with session.fork() as left, session.fork() as right:
            for fork in (left, right):
                fork.step(0, **tensors(DENSE, 3))
            forks = [export(left)[0], export(right)[1]]
        with pytest.raises(ValueError, match="2 parts, but there are 3 clients"):
            attnd.split.resume_session(clients, session.id)
    with attnd.split.create_session(two, [DENSE]) as session:
        other = export(session)
    with two[0].create_session([DENSE]) as session:
        session.export(ordinary := io.BytesIO())
    for files, words in [
        (late[::-1], "in their order"),
        ([early[0], late[1]], "not of one export"),
        (forks, "not of one export"),
        ([early[0], other[1]], "different sessions"),
        ([early[0], ordinary.getvalue()], "a whole session"),
        ([late[0], late[1][:-9]], "snapshot"),
    ]:
        with pytest.raises(ValueError, match=words):
            attnd.split.import_session(two, [io.BytesIO(x) for x in files])


def test_a_bad_session_is_refused(clients):
    for servers, layers, options, words in [
        ([], [DENSE], {}, "clients is empty"),
        (clients[0], [DENSE], {}, "must be a list"),
        (clients, [], {}, "layers is empty"),
        (clients, [dataclasses.replace(DENSE, kv_heads=2)], {}, "would get no head"),
        (clients, [dataclasses.replace(DENSE, kv_heads=9)], {}, "12, 9 and 9 heads"),
        (clients, [dataclasses.replace(DELTA, value_heads=9)], {}, "must divide v's"),
        (clients, [DENSE], {"weights": [1, 1]}, "one for each of 3"),
        (clients, [DENSE], {"weights": [1, 0, 1]}, "above 0"),
        (clients, [dataclasses.replace(DENSE, key_dim=0)], {}, "dim"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            attnd.split.create_session(servers, layers, **options)


def test_a_bad_call_changes_nothing(client, clients, tmp_path):
    given = tensors(DENSE, 4)
    with Pair(client, clients, [DENSE]) as pair:
        pair.step(0, 5)
        pair.step(0, 5)
        for change, kind in [
            ({"k": given["k"][:, :, :3]}, ValueError),
            ({"k": given["k"][0]}, ValueError),
            ({"v": given["v"][..., :32]}, attnd.InvalidArgumentError),
            ({"v": given["v"].half()}, attnd.InvalidArgumentError),
            ({"q": given["q"].double()}, TypeError),
            ({"q": None}, TypeError),
            ({"q": client.upload(given["q"])}, TypeError),
            ({"q": given["q"].clone().requires_grad_()}, NotImplementedError),
            ({"op": attnd.Linear()}, attnd.InvalidArgumentError),
            ({"return_state": True}, attnd.InvalidArgumentError),
            ({"gate": given["q"]}, TypeError),
        ]:
            for replace in (False, True):
                with pytest.raises(kind):
                    pair.split.step(0, **given | change, replace=replace)
        with pytest.raises(IndexError):
            pair.split.step(1, **given)
        with pytest.raises(ValueError, match="negative"):
            pair.split.truncate(-1)
        with pytest.raises(ValueError, match="twice"):
            pair.split.export([tmp_path / "a", tmp_path / "b", f"{tmp_path}/./a"])
        pair.assert_same_info()
        pair.step(0, 4, replace=True)


def test_threads_step_different_layers(client, clients):
    with Pair(client, clients, [DENSE, DELTA] * 2) as pair, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda layer: [pair.step(layer, 3) for _ in range(10)], range(4)))
        pair.assert_same_info()


def test_it_works_after_the_main_thread_has_ended(clients):
    script = f"""
import atexit, attnd.split
clients = [attnd.connect(x) for x in {[x.address for x in clients[:2]]}]
layer = attnd.Layer(attnd.Dense(), dtype="float32", query_heads=2, key_dim=8)
atexit.register(attnd.split.create_session(clients, [layer]).delete)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert [x.list_sessions() for x in clients] == [[]] * 3


def test_asyncio(client, clients):
    layers, aio = [DENSE, DELTA], attnd.split.aio

    async def both_layers(session, whole, **options):
        given = [tensors(layer, 6) for layer in layers]
        steps = [session.step(i, **x, **options) for i, x in enumerate(given)]
        for i, result in enumerate(await asyncio.gather(*steps)):
            assert_same(result, whole.step(i, **given[i], **options), client)

    async def main(whole):
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            three = [await enter(await attnd.aio.connect(x.address)) for x in clients]
            with pytest.raises(TypeError, match=r"attnd\.aio\.Client"):
                await aio.create_session(clients, layers)
            session = await enter(await aio.create_session(three, layers))
            await both_layers(session, whole)
            await both_layers(session, whole)
            await session.set_client_state(b"kept")
            fork = await enter(await session.fork())
            await fork.truncate(6)
            whole.truncate(6)
            await both_layers(await aio.resume_session(three, fork.id), whole)
            await fork.export(files := [io.BytesIO() for _ in three])
            files = [io.BytesIO(x.getvalue()) for x in files]
            copy = await enter(await aio.import_session(three, files))
            await both_layers(copy, whole, replace=True)
            q, k, v = tensors(DENSE, 3).values()
            await copy.store(0, k, v)
            whole.store(0, k, v)
            assert_same(await copy.attend(0, q), whole.attend(0, q), client)
            info = await copy.info()
            assert (info.tokens, info.client_state, session.length(0)) == (15, b"kept", 12)

    with client.create_session(layers) as whole:
        asyncio.run(main(whole))


def test_the_snippets_of_the_split_manual_run(clients, monkeypatch, tmp_path):
    monkeypatch.setenv("SERVERS", " ".join(x.address for x in clients[:2]))
    monkeypatch.chdir(tmp_path)
    for client in run_snippets("docs/split.md")["clients"]:
        client.close()
