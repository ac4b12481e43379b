"""A split session stays usable, and right, when a call fails on only some of its servers."""

import asyncio
import contextlib
import dataclasses
import io
import random

import pytest

import attnd
import attnd.split
from attnd import errors
from attnd._core import _waiting
from attnd._remote import _router, _transport
from interrupts import interrupted_everywhere
from servers import serve
from splitting import DELTA, DENSE, FLAGS, Pair, addresses, assert_same, clients, tensors

__all__ = ["addresses", "clients"]  # Fixtures.

WINDOWED = dataclasses.replace(DENSE, op=attnd.Dense(causal=True, window=20, sink_tokens=4))
LAYERS = [DENSE, DELTA, WINDOWED]


@contextlib.contextmanager
def failing(clients, *, taken, problem=None, methods=("Step", "TruncateSession")):
    """These clients' steps and truncations fail, before the server takes them or after.

    Yields a function for each that sends it late.
    """
    broken, late, problem = [x._executor for x in clients], [], problem or errors.unanswered()

    def wrap(send):
        async def call(transport, work, **options):
            if transport not in broken or work.method not in methods:
                return await send(transport, work, **options)
            late.append(lambda: _waiting.finish(send(transport, work)))
            if taken:
                await send(transport, work)
            raise problem

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_router, "compute", wrap(_router.compute))
        patch.setattr(_transport.Transport, "call", wrap(_transport.Transport.call))
        with pytest.raises(type(problem)):
            yield late


@pytest.fixture
def pair(client, clients):
    """Each layer has had 100 tokens, and then 10."""
    with Pair(client, clients, LAYERS) as pair:
        for layer in range(3):
            pair.step(layer, 100)
            pair.step(layer, 10)
        yield pair


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("broken", [slice(0, 1), slice(2, 3), slice(0, 3)], ids=str)
def test_a_step_that_failed_can_be_sent_again(pair, clients, broken, taken, replace):
    for layer, spec in enumerate(LAYERS):
        with failing(clients[broken], taken=taken):
            pair.split.step(layer, **tensors(spec, 90), replace=replace)
        info = pair.split.info().layers[layer]
        assert info.length == pair.split.length(layer) == (100 if replace else 110)
        pair.step(layer, 7, replace=replace)
        pair.step(layer, 8, replace=True)
        pair.step(layer, 1)


def test_a_failed_append_is_seen_by_no_later_call(pair, clients):
    for layer, spec in enumerate(LAYERS):
        with failing(clients[1:2], taken=False) as late:
            pair.split.step(layer, **tensors(spec, 90))
    pair.call("attend", 2, tensors(WINDOWED, 1)["q"])
    with pytest.raises(attnd.FailedPreconditionError, match="late duplicate"):
        late[0]()
    with pair.fork() as fork:
        for each in (pair, fork):
            with pytest.raises(attnd.FailedPreconditionError, match="can't be replaced"):
                each.split.step(0, **tensors(DENSE, 1), replace=True)
            for layer in range(3):
                each.step(layer, 2)


def test_nothing_builds_on_a_failed_replacement(pair, clients):
    with failing(clients[1:2], taken=False):
        pair.split.step(0, **tensors(DENSE, 5), replace=True)
    q = tensors(DENSE, 1)["q"]
    for call in (pair.split.fork, lambda: pair.split.attend(0, q), lambda: pair.step(0, 1)):
        with pytest.raises(attnd.FailedPreconditionError, match="truncate the layer to 100"):
            call()
    pair.call("truncate", 100, [0])
    pair.step(0, 1)


def test_an_interrupt_is_such_a_failure(pair, clients):
    with failing(clients[:1], taken=True, problem=KeyboardInterrupt()):
        pair.split.step(1, **tensors(DELTA, 30))
    pair.step(1, 5)
    pair.step(1, 1)


def test_sinks_that_moved_on_only_some_servers_must_be_sent_again(pair, clients):
    sink_k = tensors(WINDOWED, 4)["k"]
    with failing(clients[1:2], taken=False):
        pair.split.step(2, **tensors(WINDOWED, 3), sink_k=sink_k)
    for call in (pair.split.fork, lambda: pair.step(2, 3)):
        with pytest.raises(attnd.FailedPreconditionError, match="Send a step with sink_k"):
            call()
    pair.step(2, 3, sink_k=sink_k)
    pair.step(2, 3)


def test_mixed_sinks_are_still_known_after_each_part_is_exported_by_itself(pair, clients):
    with failing(clients[1:2], taken=False):
        pair.split.step(2, **tensors(WINDOWED, 3), sink_k=tensors(WINDOWED, 4)["k"])
    pair.split.truncate(110)
    files = [io.BytesIO() for _ in clients]
    for client, part, file in zip(clients, pair.split.id.split(","), files, strict=True):
        client.resume_session(part).export(file)
        file.seek(0)
    with (
        attnd.split.import_session(clients, files) as imported,
        pytest.raises(attnd.FailedPreconditionError, match="Send a step with sink_k"),
    ):
        imported.step(2, **tensors(WINDOWED, 3))


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("mended", [False, True])
def test_a_session_with_mixed_sinks_is_resumed_as_such(pair, clients, tokens, mended):
    sink_k = tensors(WINDOWED, 4)["k"]
    with failing(clients[1:2], taken=False):
        pair.split.step(2, **tensors(WINDOWED, tokens), sink_k=-sink_k)
    if mended:  # The parts then agree on their lengths and serials.
        pair.split.truncate(110)
    pair.split = attnd.split.resume_session(clients, pair.split.id)
    assert pair.split.length(2) == 110
    with pytest.raises(attnd.FailedPreconditionError, match="Send a step with sink_k"):
        pair.step(2, 3)
    pair.step(2, 3, sink_k=sink_k)


@pytest.mark.parametrize("replace", [False, True])
def test_sinks_alone_are_told_from_a_replacement_by_as_many_tokens(pair, clients, replace):
    sink_k, given = tensors(WINDOWED, 4)["k"], tensors(WINDOWED, 10 if replace else 0)
    with pytest.raises(attnd.InvalidArgumentError):
        pair.split.step(2, **given, sink_k=sink_k[:, :3])
    for _ in range(1 if replace else 2):  # The second attempt begins with a truncation.
        with failing(clients[1:2], taken=False):
            pair.split.step(2, **given, sink_k=-sink_k, replace=replace)
    pair.split = attnd.split.resume_session(clients, pair.split.id)
    assert pair.split.length(2) == (100 if replace else 110)
    pair.whole.truncate(pair.split.length(2), [2])
    pair.step(2, 3, sink_k=sink_k)


def test_two_writers_never_leave_a_mixed_layer(pair, clients):
    other = attnd.split.resume_session(clients, pair.split.id)
    with failing(clients[1:], taken=False):
        pair.split.step(0, **tensors(DENSE, 2))
    with pytest.raises(attnd.FailedPreconditionError, match="another writer"):
        other.step(0, **tensors(DENSE, 2))
    pair.split = attnd.split.resume_session(clients, pair.split.id)
    assert pair.split.length(0) == 110
    pair.step(0, 2)
    for call in (lambda: other.attend(0, tensors(DENSE, 1)["q"]), lambda: other.truncate(5, [0])):
        with pytest.raises(attnd.FailedPreconditionError, match="nother writer"):
            call()
    pair.step(0, 2)


def lengths_of_parts(clients, session, layer):
    ids = session.id.split(",")
    return [x.resume_session(part).length(layer) for x, part in zip(clients, ids, strict=True)]


def test_a_reader_undoes_no_step_of_another_handle(pair, clients):
    with failing(clients[1:2], taken=False):
        pair.split.step(0, **tensors(DENSE, 2))
    reader = attnd.split.resume_session(clients, pair.split.id)
    for read in (
        reader.fork,
        lambda: reader.export([io.BytesIO() for _ in clients]),
        lambda: reader.attend(0, tensors(DENSE, 1)["q"]),
        lambda: reader.step(0, **tensors(DENSE, 0)),
    ):
        with pytest.raises(attnd.FailedPreconditionError, match=r"truncate\(110, \[0\]\)"):
            read()
        assert lengths_of_parts(clients, reader, 0) == [112, 110, 112]
    reader.truncate(110, [0])
    pair.split = reader
    pair.call("attend", 0, tensors(DENSE, 1)["q"])


def test_a_step_that_only_looked_torn_is_kept(pair, clients):
    with failing(clients[1:2], taken=False) as late:
        pair.split.step(0, **tensors(DENSE, 2))
    other = attnd.split.resume_session(clients, pair.split.id)
    late[0]()
    other.export(files := [io.BytesIO() for _ in clients])
    with attnd.split.import_session(clients, [io.BytesIO(x.getvalue()) for x in files]) as copy:
        assert copy.length(0) == 112
    for write in (lambda: other.step(0, **tensors(DENSE, 1)), lambda: other.truncate(110, [0])):
        with pytest.raises(attnd.FailedPreconditionError, match="Another writer has changed"):
            write()
    assert lengths_of_parts(clients, other, 0) == [112] * 3


def test_a_failed_read_of_a_state_does_not_shut_out_the_writer(pair, clients):
    reader = attnd.split.resume_session(clients, pair.split.id)
    with failing(clients[1:2], taken=False):
        reader.step(1, **tensors(DELTA, 0), return_state=True)
    reader.step(1, **tensors(DELTA, 0), return_state=True)
    pair.step(1, 1)


def test_a_fork_that_fails_half_way_leaves_nothing(pair, clients):
    with failing(clients[1:2], taken=False, methods=["UpdateSession"]):
        pair.split.fork()
    assert [len(x.list_sessions()) for x in clients] == [1] * 3
    pair.split = attnd.split.resume_session(clients, pair.split.id)
    pair.step(0, 1)


def test_a_step_that_is_interrupted_anywhere_and_sent_again_is_stored_once(pair):
    given = tensors(DENSE, 1)
    for _ in interrupted_everywhere(lambda: pair.split.step(0, **given), every=7):
        pair.call("step", 0, **given)
    pair.whole.step(0, **given)
    pair.step(0, 1)


@pytest.mark.parametrize("taken", [False, True])
def test_a_truncation_that_failed_is_finished_by_the_next_call(pair, clients, taken):
    with failing(clients[1:2], taken=taken):
        pair.split.truncate(100)
    pair.whole.truncate(100)
    for layer in range(3):
        pair.step(layer, 2)
    pair.assert_same_info()


@pytest.mark.parametrize("second_failure", [False, True])
def test_resuming_goes_back_to_where_the_servers_agree(pair, clients, second_failure):
    for layer, spec in enumerate(LAYERS):
        with failing(clients[1:2], taken=False):
            pair.split.step(layer, **tensors(spec, 90))
        if second_failure:  # Only the server that has nothing to undo hears of it.
            with failing(clients[::2], taken=False):
                pair.split.step(layer, **tensors(spec, 90))
    pair.split = attnd.split.resume_session(clients, pair.split.id)
    for layer in range(3):
        assert pair.split.length(layer) == 110
        pair.step(layer, 2)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls_and_failures(pair, clients, seed):
    rng = random.Random(seed)
    for _ in range(40):
        layer = rng.randrange(3)
        replace = rng.random() < 0.3
        for _ in range(rng.choice([0, 1, 2])):
            with failing(rng.sample(clients, rng.randint(1, 3)), taken=rng.random() < 0.5):
                pair.split.step(layer, **tensors(LAYERS[layer], 70), replace=replace)
        pair.step(layer, rng.randint(1, 30), replace=replace)
        if rng.random() < 0.3:
            info = pair.whole.info().layers[layer]
            length = rng.choice([info.previous_start, info.length - (layer != 1)])
            pair.call("truncate", length, [layer])
        if rng.random() < 0.2:
            pair.split = attnd.split.resume_session(clients, pair.split.id)


def test_one_full_server(client, clients, device):
    flags = (*FLAGS, "--max-sessions", "1")
    with serve(*flags, device=device, pool="4MiB") as address, attnd.connect(address) as small:
        servers = [clients[0], small]
        with Pair(client, servers, [DENSE]) as pair:
            pair.step(0, 10)
            _, k, v = tensors(DENSE, 3000).values()
            with pytest.raises(attnd.ResourceExhaustedError) as refusal:
                pair.split.store(0, k, v)
            assert refusal.value.reason == "POOL_FULL"
            assert address in refusal.value.__notes__[0]
            pair.step(0, 10)
            assert pair.split.info().pool_bytes == pair.whole.info().pool_bytes
            for call in (pair.split.fork, lambda: attnd.split.create_session(servers, [DENSE])):
                with pytest.raises(attnd.ResourceExhaustedError):
                    call()
                assert len(clients[0].list_sessions()) == 1


def test_one_server_stops_and_comes_back(client, clients, device, tmp_path):
    flags, paths = (*FLAGS, "--state-dir", tmp_path / "state"), [tmp_path / "a", tmp_path / "b"]
    with contextlib.ExitStack() as stack:
        with serve(*flags, device=device) as address:
            other = stack.enter_context(attnd.connect(address, retry=0))
            pair = stack.enter_context(Pair(client, [clients[0], other], LAYERS))
            pair.split.export(paths)
            exported = [x.read_bytes() for x in paths]
            for layer in range(3):
                pair.step(layer, 30)
        with pytest.raises(attnd.UnavailableError):
            pair.split.export(paths)
        assert [x.read_bytes() for x in paths] == exported
        assert not list(tmp_path.glob("*.partial"))
        for layer in (0, 1, 2, 0):
            with pytest.raises(attnd.UnavailableError):
                pair.step(layer, 5)
        with serve(*flags, device=device, listen=address), attnd.connect(address) as again:
            other._executor._retry = 60  # gRPC waits a moment before it dials again.
            for layer in range(3):
                pair.step(layer, 6)
            stack.close()
            assert again.list_sessions() == []


def test_a_lost_part_is_not_found_and_the_others_can_be_freed(pair, clients):
    clients[1].resume_session(pair.split.id.split(",")[1]).delete()
    for _ in range(2):
        with pytest.raises(attnd.NotFoundError):
            pair.step(0, 1)


@pytest.mark.parametrize("cancel", [False, True])
def test_asyncio_after_a_failure_or_a_cancellation(pair, clients, monkeypatch, cancel):
    compute = _router.compute

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            three = [await enter(await attnd.aio.connect(x.address)) for x in clients]
            session = await attnd.split.aio.resume_session(three, pair.split.id)

            async def only_the_first(transport, work):
                if transport is not three[0]._executor:
                    await asyncio.Event().wait()
                await compute(transport, work)
                task.cancel()

            with contextlib.ExitStack() as fault:
                if cancel:
                    patch = fault.enter_context(monkeypatch.context())
                    patch.setattr(_router, "compute", only_the_first)
                    fault.enter_context(pytest.raises(asyncio.CancelledError))
                else:
                    fault.enter_context(failing(three[1:], taken=False))
                await (task := asyncio.create_task(session.step(1, **tensors(DELTA, 30))))
            given = tensors(DELTA, 0)  # This only reads the state.
            got = await session.step(1, **given, return_state=True)
            assert_same(got, pair.whole.step(1, **given, return_state=True), pair.client)
            given = tensors(DELTA, 5)
            assert_same(await session.step(1, **given), pair.whole.step(1, **given), pair.client)

    asyncio.run(main())
