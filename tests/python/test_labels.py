"""Sessions' labels, and listing by them."""

import asyncio
import contextlib
import io

import pytest

import attnd
from loads import LAYER

pytestmark = pytest.mark.also_embedded

AWKWARD = 'a "b",c=d\\\n\x00\x1b[2J 会话 \'; DROP TABLE sessions; --'


def test_forks_and_snapshots_carry_them(client):
    labels = {"user": AWKWARD, "example.com/job": "7"}
    with client.create_session([LAYER], labels=labels) as session:
        session.export(file := io.BytesIO())
        with (
            session.fork() as fork,
            session.fork(labels={"user": "", "beam": "2"}) as changed,
            client.import_session(io.BytesIO(file.getvalue())) as copy,
        ):
            assert [x.info().labels for x in (session, fork, copy)] == [labels] * 3
            assert changed.info().labels == {"example.com/job": "7", "beam": "2"}
            assert len(client.list_sessions(labels={"user": AWKWARD})) == 3


def test_pages_of_a_listing_hold_each_match_once(client):
    with contextlib.ExitStack() as stack:
        sessions = [
            stack.enter_context(
                client.create_session([LAYER], labels={"a": f"{n % 2}", "b": f"{n % 3}"})
            )
            for n in range(30)
        ]
        want = sorted(x.id for x in sessions[::6])
        pages, after = [], ""
        while page := client.list_sessions(labels={"a": "0", "b": "0"}, limit=2, after=after):
            pages.append([x.id for x in page])
            after = page[-1].id
        assert pages == [want[:2], want[2:4], want[4:]]
        assert client.list_sessions(labels={"a": "0", "c": "0"}) == []


def test_asyncio_has_them_too(address):
    async def main():
        async with (
            await attnd.aio.connect(address) as client,
            await client.create_session([LAYER], labels={"a": "1"}) as session,
            await session.fork(labels={"b": "2"}) as fork,
        ):
            (listed,) = await client.list_sessions(labels={"b": "2"})
            assert (listed.id, listed.labels) == (fork.id, {"a": "1", "b": "2"})

    asyncio.run(main())


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        ({f"n{n}": "x" for n in range(17)}, "17 labels"),
        ({"a b": "x"}, "label name"),
        ({"n" * 64: "x"}, "label name"),
        ({"n": "é" * 65}, "130 bytes"),
        ({"n": 7}, "must be strings"),
        (["n=x"], "must be a dict"),
    ],
)
def test_unfit_ones_are_refused(client, labels, complaint):
    with client.create_session([LAYER]) as session:
        for call in (
            client.list_sessions,
            session.fork,
            lambda **x: client.create_session([LAYER], **x),
        ):
            with pytest.raises((ValueError, TypeError), match=complaint):
                call(labels=labels)


def test_an_empty_filter_and_a_fork_beyond_the_limit_are_refused(client):
    with pytest.raises(attnd.InvalidArgumentError, match="0 bytes"):
        client.list_sessions(labels={"user": ""})
    with (
        client.create_session([LAYER], labels={f"n{n}": "x" for n in range(16)}) as session,
        pytest.raises(attnd.InvalidArgumentError, match="17 labels"),
    ):
        session.fork(labels={"more": "x"})
