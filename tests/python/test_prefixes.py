"""Prefixes that the server keeps and finds, by hashes."""

import contextlib
import hashlib
import time

import pytest
import torch

import attnd
from servers import serve

SHAPE = {"dtype": "float32", "query_heads": 1, "key_dim": 64}
FULL = attnd.Layer(attnd.Dense(causal=True), **SHAPE)
WINDOW = attnd.Layer(attnd.Dense(causal=True, window=8), **SHAPE)
SCAN = attnd.Layer(attnd.Linear(), **SHAPE)
PAGE = 64 * 128 * 4


def hashes(text):
    return b"".join(hashlib.md5(text[: n + 1].encode()).digest() for n in range(len(text)))


def qkv(text):
    rows = torch.randn(128, 3, 1, 1, 64, generator=torch.Generator().manual_seed(0))
    return rows[[ord(x) for x in text]].permute(1, 2, 0, 3, 4).contiguous()


def keep(client, *steps, layers=(FULL,), **options):
    with client.create_session(layers) as session:
        for text in steps:
            for layer in range(len(layers)):
                session.step(layer, *qkv(text))
        return session.keep_prefix(hashes("".join(steps)), **options)


def found(client, text):
    if (session := client.find_prefix(hashes(text))) is None:
        return 0
    with session:
        return session.length(0)


@pytest.fixture
def keeper(client):
    yield client
    client.forget_prefixes()
    assert (client.info().prefixes, client.info().prefix_used_bytes) == (0, 0)


@pytest.mark.also_embedded
def test_the_longest_beginning_is_found_and_attends_as_if_it_had_been_stepped(keeper):
    start = 70 * "a"
    for text in (start + "bcd", start + "bxyz", "other"):
        assert keep(keeper, text, client_state=text.encode())
    assert [found(keeper, x) for x in (start + "bxq", start + "bcde", "aa", "q")] == [72, 73, 2, 0]
    for rest in ("bx" + "12", "bx" + "34"):  # The first leaves the prefix as it was.
        want = keeper.forward(FULL.op, *qkv(start + rest)).out[:, -2:]
        with keeper.find_prefix(hashes(start + rest)) as session:
            assert session.info().client_state.endswith(b"bxyz")
            assert torch.allclose(session.step(0, *qkv(rest[2:])).out, want, atol=1e-5)


@pytest.mark.also_embedded
def test_a_prefix_is_cut_only_as_far_as_its_layers_can_go_back(keeper):
    for steps in (["ab"], ["ab", "cd"], ["ab", "cd", "ef"]):
        keep(keeper, *steps, layers=[FULL, SCAN])
    assert [found(keeper, x) for x in ("a", "abc", "abcdeX", "abcdefg")] == [0, 2, 4, 6]
    keep(keeper, "whole", only_whole=True)
    assert [found(keeper, x) for x in ("whol", "wholes")] == [0, 5]
    keep(keeper, 200 * "w", "xyz", layers=[WINDOW])
    assert [found(keeper, x) for x in (199 * "w", 200 * "w" + "x!")] == [0, 201]


@pytest.mark.also_embedded
def test_a_prefix_that_another_covers_is_not_kept_beside_it(keeper):
    for text in ("abc", "abcdef", "abcd", "abcdef"):
        assert keep(keeper, text)
    assert (keeper.info().prefixes, keeper.info().prefix_used_bytes) == (1, PAGE)


@pytest.mark.also_embedded
def test_hashes_that_are_not_the_sessions_are_refused(keeper):
    with keeper.create_session([FULL, FULL]) as session:
        session.step(0, *qkv("abc"))
        with pytest.raises(attnd.InvalidArgumentError, match="3 tokens, but layer 1"):
            session.keep_prefix(hashes("abc"))
        with pytest.raises(attnd.InvalidArgumentError, match="16 for each"):
            session.keep_prefix(b"short")
        keeper.resume_session(session.id).step(1, *qkv("abc"))
        with pytest.raises(attnd.FailedPreconditionError, match="another writer"):
            session.keep_prefix(hashes("abc"))
    with pytest.raises(attnd.InvalidArgumentError, match="16 for each"):
        keeper.find_prefix(b"")


def test_the_least_recently_used_make_room_within_the_bound():
    with attnd.embed(device="cpu", prefix_bytes=2 * PAGE) as client:
        assert all(keep(client, x) for x in "ab")
        assert found(client, "a")
        assert keep(client, "c")
        assert not keep(client, 129 * "d")
        assert [found(client, x) for x in "abcd"] == [1, 0, 1, 0]


@pytest.mark.parametrize("tier", ["pool", "state folder", "host"])
def test_prefixes_give_way_to_sessions(tier, tmp_path):
    limits = {
        "pool": {"pool_bytes": 4 * PAGE, "host_cache_bytes": 0},
        "state folder": {"state_dir": tmp_path, "state_bytes": 4 * PAGE},
        "host": {"session_host_bytes": 40_000},
    }
    state = bytes(10_000)
    with attnd.embed(device="cpu", prefix_bytes="1GiB", **limits[tier]) as client:
        assert all(keep(client, x, client_state=state) for x in "abc")
        with client.create_session([FULL], client_state=2 * state) as session:
            session.step(0, *qkv(3 * 64 * "x"))
            assert client.info().prefixes == 1
        assert [found(client, x) for x in "abc"] == [0, 0, 1]


def test_a_session_that_fills_the_pool_can_write_to_the_page_that_its_prefix_shares():
    limits = {"pool_bytes": 2 * PAGE, "host_cache_bytes": 0, "prefix_bytes": "1GiB"}
    with attnd.embed(device="cpu", **limits) as client, client.create_session([FULL]) as session:
        session.step(0, *qkv(100 * "a"))
        assert session.keep_prefix(hashes(100 * "a"))
        session.step(0, *qkv("b"))
        assert client.info().prefixes == 0


def test_an_unused_prefix_expires():
    with attnd.embed(device="cpu", prefix_ttl=0.05) as client:
        assert keep(client, "a")
        time.sleep(0.1)
        assert not found(client, "a")
        assert client.info().prefix_used_bytes == 0


def test_only_its_own_token_finds_or_forgets_a_prefix(tmp_path):
    tokens = [16 * "a", 16 * "b"]
    (tmp_path / "tokens").write_text("\n".join(tokens))
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(serve("--token-file", tmp_path / "tokens"))
        ours, again, theirs = (
            stack.enter_context(attnd.connect(address, token=x)) for x in (tokens[0], *tokens)
        )
        assert keep(ours, "secret")
        assert not found(theirs, "secret")
        theirs.forget_prefixes()
        assert found(again, "secret") == 6
        with ours.find_prefix(hashes("secret")) as session, pytest.raises(attnd.NotFoundError):
            theirs.resume_session(session.id)
