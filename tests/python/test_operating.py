"""What an operator sees: tokens' names and quotas, the log, and attnctl's tables."""

import contextlib
import json
import os
import re
import subprocess
import time

import grpc
import numpy as np
import pytest

import attnd
from loads import LAYER
from oracle import qkv
from servers import BIN, StartError, serve

ALICE, BOB, ADMIN = (f"{x}-0123456789abcdef" for x in "abc")
FORGERY = '"\n2030-01-01 error: forged\x1b[2J'


@pytest.fixture
def tokens(tmp_path):
    lines = [
        f"{ALICE} name=alice sessions=2 bytes=1MiB ttl=1h",
        BOB,
        f"{ADMIN} name=ops role=admin",
    ]
    (tmp_path / "tokens").write_text("\n".join(lines))
    return ["--token-file", tmp_path / "tokens"]


def attnctl(address, *arguments, token=ADMIN):
    variables = os.environ | {"ATTND_ADDRESS": address, "ATTND_TOKEN": token}
    command = [BIN / "attnctl", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


def test_an_admin_sees_and_deletes_all_sessions_but_reads_none(tokens):
    with serve(*tokens) as address, contextlib.ExitStack() as stack:
        alice, bob, admin = (
            stack.enter_context(attnd.connect(address, token=x)) for x in (ALICE, BOB, ADMIN)
        )
        hers, his = (x.create_session([LAYER], client_state=b"private") for x in (alice, bob))
        assert {x.id: x.owner for x in admin.list_sessions()} == {
            hers.id: "alice",
            his.id: his.id.split(".")[1][:16],
        }
        (own,) = alice.info().owners
        assert own == attnd.Owner("alice", False, 1, own.bytes, 2, 1 << 20, 3600)
        assert [x.max_bytes for x in bob.info().owners] == [None]
        assert len(admin.info().owners) == 3

        seen = admin.resume_session(hers.id)
        assert seen.info().client_state == b""
        for call in (
            seen.fork,
            seen.sync,
            lambda: seen.step(0, *qkv(1)),
            lambda: seen.export(os.devnull),
            lambda: seen.set_client_state(b""),
            lambda: bob.resume_session(hers.id),
        ):
            with pytest.raises(attnd.NotFoundError):
                call()
        seen.delete()
        assert alice.info().owners[0].bytes == 0
        assert alice.list_sessions() == []


def test_an_admin_who_holds_anothers_session_renews_its_own_and_no_other(tokens):
    with (
        serve(*tokens, "--session-ttl", "2s") as address,
        attnd.connect(address, token=ADMIN) as admin,
    ):
        with attnd.connect(address, token=BOB) as bob:
            held = [admin.resume_session(bob.create_session([LAYER]).id)]
        held.append(admin.create_session([LAYER]))
        time.sleep(3)
        assert [x.id for x in admin.list_sessions()] == [held[1].id]


def test_an_import_brings_no_longer_ttl_from_another_server(tokens, tmp_path):
    with attnd.embed(device="cpu", session_ttl="1000h") as other:
        other.create_session([LAYER]).export(tmp_path / "snapshot")
    for default, longest in ("10m", 3600), ("2h", 7200):
        with (
            serve(*tokens, "--session-ttl", default) as address,
            attnd.connect(address, token=ALICE) as alice,
        ):
            assert alice.import_session(tmp_path / "snapshot").info().ttl == longest


def test_a_prefix_beyond_its_quota_costs_no_other_token_its_own(tokens):
    with (
        serve(*tokens, "--session-host-bytes", "2MiB") as address,
        attnd.connect(address, token=ALICE) as alice,
        attnd.connect(address, token=BOB) as bob,
    ):
        for client, size, fits in (bob, 1, True), (alice, 3 << 20, False):
            with client.create_session([LAYER]) as session:
                session.step(0, *qkv(1))
                assert session.keep_prefix(bytes(16), client_state=bytes(size)) == fits
        assert bob.find_prefix(bytes(16)) is not None


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_token_file_in_utf_16_is_refused_as_such(tmp_path, capfd, encoding):
    (tmp_path / "tokens").write_text(f"\ufeff{BOB}\r\n", encoding=encoding)
    with pytest.raises(StartError), serve("--token-file", tmp_path / "tokens"):
        pass
    assert "UTF-16" in capfd.readouterr().err


def test_prefixes_count_towards_a_quota_and_give_way_to_it(tokens):
    layer = attnd.Layer(attnd.Dense(), dtype="float32", query_heads=2, key_dim=64)
    k_and_v, hashes = np.ones((2, 1, 640, 2, 64), np.float32), bytes(16 * 640)  # 640 KiB.
    with serve(*tokens) as address, attnd.connect(address, token=ALICE) as alice:
        with alice.create_session([layer]) as session:
            session.store(0, *k_and_v)
            assert session.keep_prefix(hashes)
            with alice.find_prefix(hashes), pytest.raises(attnd.AttndError, match="sessions="):
                alice.find_prefix(hashes)
        assert [(x.sessions, x.bytes >> 16) for x in alice.info().owners] == [(0, 10)]
        with alice.create_session([layer]) as session:
            session.store(0, *k_and_v)
            assert alice.find_prefix(hashes) is None
        assert [(x.sessions, x.bytes) for x in alice.info().owners] == [(0, 0)]


def test_the_tables_show_owners_and_labels_as_text(tokens):
    with serve(*tokens) as address, attnd.connect(address, token=ALICE) as alice:
        first = alice.create_session([LAYER], labels={"job": "a", "note": FORGERY})
        second = first.fork(labels={"job": "b=c"})
        head, row = attnctl(address, "sessions", "--label", "job=a").stdout.splitlines()
        assert head.split()[-4:] == ["UNSHARED", "TIER", "OWNER", "LABELS"]
        assert row.endswith(r'alice  job=a,note="\"\\x0a2030-01-01 error: forged\\x1b[2J"')
        listed = attnctl(address, "sessions", "list", "--label", "job=b=c", "--json").stdout
        assert [x["labels"]["note"] for x in json.loads(listed)["sessions"]] == [FORGERY]
        low, high = sorted([first.id, second.id])
        for options, want in ((["--limit", "1"], [low]), (["--after", low], [high])):
            assert re.findall(r"local\.\S+", attnctl(address, "sessions", *options).stdout) == want
        assert re.search(r"alice +2 of 2 +.* of 1.0 MiB +1h", attnctl(address, "info").stdout)
        assert "alice" not in attnctl(address, "info", token=BOB).stdout
        assert "NAME=VALUE" in attnctl(address, "sessions", "--label", "job").stderr
        assert attnctl(address, "sessions", "delete", low, "--label", "job=z").returncode != 0
        assert len(alice.list_sessions()) == 2


def test_top_shows_the_load_between_two_readings():
    with serve() as address, attnd.connect(address) as client:
        session = client.create_session([LAYER])
        command = [BIN / "attnctl", "top", "--address", address, "--json", "--interval", "0.3"]
        with subprocess.Popen([*command, "--count", "3"], stdout=subprocess.PIPE) as top:
            while top.poll() is None:
                session.step(0, *qkv(1), replace=True)
            busy = [json.loads(line) for line in top.stdout]
        assert len(busy) == 3
        assert any(x["calls_per_second"] > 0 < x["mean_seconds"]["kernel"] for x in busy)
        assert {x["sessions"] for x in busy} == {1}
        idle = attnctl(address, "top", "--count", "1", "--interval", "0.05").stdout
        assert re.search(r"^calls +0.0/s", idle, re.MULTILINE)


def refuse_some(address):
    with pytest.raises(attnd.UnauthenticatedError):
        attnd.connect(address, token=f"{BOB}x")
    with attnd.connect(address, token=ALICE) as alice:
        for session_id in (BOB, FORGERY, *["local.none"] * 100):
            with pytest.raises(attnd.NotFoundError):
                alice.resume_session(session_id)
        with alice.create_session([LAYER]) as session, pytest.raises(attnd.ResourceExhaustedError):
            session.step(0, *qkv(10_000))
    with grpc.insecure_channel(address) as channel:
        call = channel.unary_unary("/attnd.v1.AttentionService/GetSession")
        with pytest.raises(grpc.RpcError):  # The id is not UTF-8.
            call(b"\x0a\x01\xff", metadata=[("authorization", f"Bearer {BOB}")])


def test_refusals_are_logged_as_json_at_a_bounded_rate_and_with_no_secret(tokens, capfd):
    with serve(*tokens, "--log-format", "json") as address:
        refuse_some(address)
    log = capfd.readouterr().err
    assert "0123456789abcdef" not in log
    lines = [json.loads(line) for line in log.splitlines()]
    assert all({"time", "level", "message"} <= set(x) for x in lines)
    refusals = [(x["level"], x["reason"], x.get("caller")) for x in lines if "reason" in x]
    assert ("warning", "UNAUTHENTICATED", None) in refusals
    assert ("warning", "QUOTA_EXCEEDED", "alice") in refusals
    assert 5 <= refusals.count(("info", "SESSION_NOT_FOUND", "alice")) <= 20
    (stranger,) = [x for x in lines if x.get("reason") == "UNAUTHENTICATED"][:1]
    assert stranger["method"] == "GetServerInfo"
    assert "127.0.0.1" in stranger["peer"]


@pytest.mark.parametrize(
    ("level", "shown"), [("info", {"info:", "warning:"}), ("warning", {"warning:"})]
)
def test_each_line_of_text_is_the_servers_own_and_of_the_chosen_level(tokens, capfd, level, shown):
    with serve(*tokens, "--log-level", level) as address:
        refuse_some(address)
    log = capfd.readouterr().err
    assert {line.split()[1] for line in log.splitlines()} == shown
    assert "\x1b" not in log
    assert re.search(r'warning: Refused a call reason="QUOTA_EXCEEDED" .* caller="alice"', log)
