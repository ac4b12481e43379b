"""Calls that the client makes again by itself, and those that it must not."""

import asyncio
import contextlib
import io
from unittest import mock

import grpc
import pytest

import attnd
from attnd import errors
from attnd._remote import _channel, _link, _transport
from attnd.v1 import attention_service_pb2 as pb
from loads import DENSE, LAYER, assert_same, large, mapped, same
from oracle import qkv
from proxies import relay
from servers import launch, serve
from test_snapshots import RECURRENT


@contextlib.contextmanager
def on_first_pause(action):
    """Calls `action` when a client first waits to retry. It must do so."""
    pending = [action]

    def pausing(sleep):
        async def pause(link, seconds):
            if pending:
                pending.pop()()
            await sleep(link, seconds)

        return pause

    with (
        mock.patch.object(_link.BlockingLink, "sleep", pausing(_link.BlockingLink.sleep)),
        mock.patch.object(_link.AsyncLink, "sleep", pausing(_link.AsyncLink.sleep)),
    ):
        yield
    assert not pending


@pytest.fixture
def pauses(monkeypatch):
    """The seconds of each wait to retry, which pass at once."""
    waited = []

    async def sleep(link, seconds):
        waited.append(seconds)

    monkeypatch.setattr(_link.BlockingLink, "sleep", sleep)
    monkeypatch.setattr(_transport, "time", mock.Mock(monotonic=lambda: sum(waited)))
    return waited


@pytest.mark.parametrize("path", ["inline", "shared_memory"])
@pytest.mark.usefixtures("grpc_library")
def test_a_generation_gives_the_same_bits_across_restarts(client, device, tmp_path, path):
    steps = [(index, qkv(tokens)) for tokens in (300, 1, 300) for index in (0, 1)]
    steps = [(index, q, k, q if index else v) for index, (q, k, v) in steps]
    with client.create_session([LAYER, RECURRENT]) as session:
        want = [session.step(*step) for step in steps]

    with contextlib.ExitStack() as servers:

        def start(listen="127.0.0.1:0"):
            flags = ("--state-dir", tmp_path)
            return servers.enter_context(serve(*flags, device=device, listen=listen))

        async def finish():
            async with await attnd.aio.connect(address, path=path) as aio:
                resumed = await aio.resume_session(session.id)
                results = [await resumed.step(*steps[4])]
                servers.close()
                with on_first_pause(lambda: start(address)):
                    return [*results, await resumed.step(*steps[5])]

        address = start()
        with attnd.connect(address, path=path) as other:
            session = other.create_session([LAYER, RECURRENT])
            got = [session.step(*step) for step in steps[:2]]
            servers.close()
            with on_first_pause(lambda: start(address)):
                got += [session.step(*step) for step in steps[2:4]]
        got += asyncio.run(finish())
    for ours, theirs in zip(got, want, strict=True):
        assert_same(ours, theirs)


def test_no_step_builds_on_one_that_a_crash_took(tmp_path):
    flags = ("--state-dir", tmp_path)
    with serve(*flags) as address:
        client = attnd.connect(address)
        session = client.create_session([LAYER])
        session.step(0, *qkv(5))
    with launch(*flags, listen=address) as (process, _):
        session.step(0, *qkv(1))
        process.kill()
    with serve(*flags, listen=address), client:
        assert session.info().layers[0].length == 5
        with pytest.raises(attnd.FailedPreconditionError, match="last checkpoint"):
            session.step(0, *qkv(1))


def test_an_export_and_an_import_wait_for_the_server(tmp_path):
    flags, file = ("--state-dir", tmp_path), io.BytesIO()
    with contextlib.ExitStack() as servers:
        address = servers.enter_context(serve(*flags))
        with attnd.connect(address) as client:
            session = client.create_session([LAYER])
            session.step(0, *qkv(5))
            for call in (session.export, client.import_session):
                servers.close()
                with on_first_pause(lambda: servers.enter_context(serve(*flags, listen=address))):
                    call(file)
                file.seek(0)
            assert [x.tokens for x in client.list_sessions()] == [5, 5]


@pytest.mark.parametrize("code", [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED], ids=str)
def test_a_call_whose_reply_is_lost_is_sent_again_unchanged(client, code, monkeypatch):
    monkeypatch.setenv("ATTND_NATIVE", "off")  # So that a step is a call, whose bytes are noted.

    async def main(address):
        async with (
            await attnd.aio.connect(address, path="inline") as aio,
            await aio.create_session([LAYER]) as session,
        ):
            await session.step(0, *qkv(5))
            await session.truncate(3)
            assert (await session.info()).tokens == session.length(0) == 3

    with relay(client.address) as proxy:
        proxy.loss = code
        proxy.lose += ["Step", "TruncateSession"]
        asyncio.run(main(proxy.address))
    for method in ("Step", "TruncateSession"):
        first, second = proxy.sent(method)
        assert first == second
    assert pb.TruncateSessionRequest.FromString(first).truncations[0].serial == 2


@pytest.mark.parametrize("retry", [0, 3, None])
def test_the_pauses_grow_and_end_with_the_retry_time(address, pauses, retry):
    with (
        attnd.connect(address, **({} if retry is None else {"retry": retry})) as client,
        mock.patch.object(_channel.Channel, "call", side_effect=errors.unanswered()),
        pytest.raises(attnd.UnavailableError),
    ):
        client.list_sessions()
    assert sum(pauses) == pytest.approx(60 if retry is None else retry)
    if retry != 0:
        assert (pauses[0], max(pauses)) == (0.01, 0.5)


def test_what_no_wait_would_mend_is_not_retried(client, pauses, tmp_path):
    with pytest.raises(attnd.UnavailableError) as refusal:
        client.resume_session(f"elsewhere.{'0' * 32}")
    assert refusal.value.reason == "WRONG_REPLICA"
    with pytest.raises(attnd.UnavailableError):
        attnd.connect(f"unix:{tmp_path}/none")
    with pytest.raises(ValueError, match="retry is -1"):
        attnd.connect(client.address, retry=-1)
    session = client.create_session([LAYER])
    with mock.patch.object(_channel.Channel, "call", side_effect=errors.unanswered()):
        with pytest.raises(attnd.UnavailableError):
            client.info(timeout=1)
        with pytest.raises(KeyboardInterrupt), session:
            raise KeyboardInterrupt
    session.delete()
    assert pauses == []


def test_closing_the_client_ends_its_retries():
    with serve() as address:
        client = attnd.connect(address)
    with on_first_pause(client.close), pytest.raises(ValueError, match="is closed"):
        client.info()


def test_a_transfer_that_has_begun_is_not_retried(client, pauses):
    def download(*_):
        yield pb.ExportSessionResponse(data=b"begun").SerializeToString()
        raise errors.unanswered()

    with (
        client.create_session([LAYER]) as session,
        mock.patch.object(_channel.Channel, "download", download),
        mock.patch.object(_channel.Channel, "upload", side_effect=errors.unanswered()),
    ):
        with pytest.raises(attnd.UnavailableError):
            session.export(file := io.BytesIO())
        with pytest.raises(attnd.UnavailableError):
            client.import_session(io.BytesIO(b"snapshot"))
    assert (file.getvalue(), pauses) == (b"begun", [])


@pytest.mark.parametrize(
    ("path", "place", "lost", "spoils"),
    [
        ("inline", lambda client, x: x.clone(), "Forward", False),
        ("inline", lambda client, x: client.upload(x), "Forward", True),
        ("shared_memory", mapped, "Forward", True),
        ("striped", lambda client, x: x.clone(), "Forward", False),
        ("striped", lambda client, x: x.clone(), "ReadBuffer", True),
    ],
)
@pytest.mark.usefixtures("grpc_library")
def test_a_call_that_may_have_overwritten_its_input_is_not_retried(
    client, path, place, lost, spoils
):
    q, k, v = large()
    want = client.forward(DENSE, q, k, v).out
    with relay(client.address) as proxy, attnd.connect(proxy.address, path=path) as other:

        def forward(x, into):
            proxy.lose.append(lost)
            out = other.forward(DENSE, x, k, v, into=into).out
            return other.download(out) if isinstance(out, attnd.BufferTensor) else out

        x = place(other, q)
        assert same(forward(x, place(other, q)), want)
        if spoils:
            with pytest.raises(attnd.UnavailableError) as failure:
                forward(x, x)
            assert failure.value.code == grpc.StatusCode.UNAVAILABLE
        else:
            assert same(forward(x, x), want)
        assert len(proxy.sent("Forward")) == 4 - spoils
