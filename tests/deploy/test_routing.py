"""Where the proxy sends each call."""

import io
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import attnd
from cluster import REPLICAS
from streams import CAUSAL, DENSE, LARGE, WIDE, owner, qkv


@pytest.fixture
def clients(cluster):
    """By home."""
    made = [cluster.connect(retry=0) for _ in REPLICAS]
    yield {client.info().replica: client for client in made}
    for client in made:
        client.close()


def since(before, after):
    return {replica: after[replica] - before[replica] for replica in REPLICAS}


def test_clients_spread_and_each_step_goes_to_its_sessions_owner(cluster, clients):
    assert sorted(clients) == REPLICAS
    q, k, v = qkv(9)
    expected = clients["attnd-0"].forward(DENSE, q, k, v).out
    before = cluster.requests("StreamSteps")
    for steps, replica in enumerate(REPLICAS, 2):
        with clients[replica].create_session([WIDE]) as session:
            assert owner(session) == replica
            theirs = clients["attnd-0"].resume_session(session.id)
            for t in range(steps):
                out = theirs.step(0, q[:, [t]], k[:, [t]], v[:, [t]]).out
                np.testing.assert_allclose(out, expected[:, [t]], atol=1e-6)
    counts = since(before, cluster.requests("StreamSteps"))
    assert counts == {"attnd-0": 2, "attnd-1": 3, "attnd-2": 4}


def test_one_clients_stateless_calls_spread(cluster, clients):
    before = cluster.requests("Forward")
    for _ in range(12):
        clients["attnd-0"].forward(DENSE, *qkv(1))
    assert since(before, cluster.requests("Forward")) == dict.fromkeys(REPLICAS, 4)


def test_one_clients_sessions_and_buffers_can_share_a_call(clients):
    client, (q, k, v) = clients["attnd-1"], qkv(2)
    with client.create_session([WIDE]) as a, client.create_session([WIDE]) as b:
        out = attnd.Batch({a: 1, b: 1}).step(0, q, client.upload(k), client.upload(v)).out
    np.testing.assert_array_equal(out, v)  # Each has one key.


def test_stripes_reach_the_owner_and_give_the_bits_of_one_message(cluster, clients):
    q, k, v = qkv(LARGE * 4)
    with cluster.connect(path="inline") as plain, plain.create_session([WIDE]) as session:
        expected = session.step(0, q, k, v).out
    before = cluster.requests("WriteBuffer")
    with clients["attnd-2"].create_session([WIDE]) as session:
        result = clients["attnd-0"].resume_session(session.id).step(0, q, k, v)
    assert result.path == "striped"
    np.testing.assert_array_equal(result.out, expected)
    chunks = since(before, cluster.requests("WriteBuffer"))
    assert chunks == {"attnd-0": 0, "attnd-1": 0, "attnd-2": 9}


def test_attnctl_stripes_a_call_and_a_batch_of_sessions(cluster, clients, tmp_path):
    q, k, v = qkv(2 * LARGE, batch=2)
    save_file({"q": q, "k": k, "v": v}, tmp_path / "in")
    expected = clients["attnd-0"].forward(DENSE, q, k, v)
    assert expected.path == "striped"
    files = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    for more in ([], ["--chunks", f"{2 * LARGE - 1},1"]):
        before = cluster.requests("WriteBuffer")
        done = cluster.attnctl("run", "--op", CAUSAL, *files, *more)
        assert done.returncode == 0, done.stderr
        np.testing.assert_allclose(load_file(tmp_path / "out")["out"], expected.out, atol=1e-6)
        chunks = sorted(since(before, cluster.requests("WriteBuffer")).values())
        assert chunks[:2] == [0, 0]
        assert chunks[2] > 1


def test_a_listing_is_of_one_replica(cluster, clients):
    with clients["attnd-1"].create_session([WIDE]) as session:
        for replica, client in clients.items():
            expected = [session.id] if replica == "attnd-1" else []
            assert [x.id for x in client.list_sessions()] == expected
            listing = json.loads(cluster.attnctl("sessions", "--json", replica=replica).stdout)
            assert [x["id"] for x in listing.get("sessions", [])] == expected
        for _ in REPLICAS:
            assert session.id in cluster.attnctl("sessions", "show", session.id).stdout


def test_a_session_moves_home_or_where_told(cluster, clients, tmp_path, monkeypatch):
    with clients["attnd-0"].create_session([WIDE]) as session:
        session.step(0, *qkv(4 * LARGE))
        assert cluster.attnctl("sessions", "export", session.id, tmp_path / "s").returncode == 0
        session.export(snapshot := io.BytesIO())
        expected = session.step(0, *qkv(1, seed=1)).out

    before = cluster.requests("GetServerInfo")
    at_home = cluster.attnctl("sessions", "import", tmp_path / "s").stdout.strip()
    greetings = since(before, cluster.requests("GetServerInfo"))
    assert [x for x in REPLICAS if greetings[x]] == [at_home.partition(".")[0]]
    assert cluster.attnctl("sessions", "delete", at_home).returncode == 0
    for _ in REPLICAS:
        with clients["attnd-1"].import_session(io.BytesIO(snapshot.getvalue())) as session:
            assert owner(session) == "attnd-1"

    imported = cluster.attnctl("sessions", "import", tmp_path / "s", replica="attnd-1")
    monkeypatch.setenv("ATTND_REPLICA", "attnd-2")
    with cluster.connect() as client:
        moved = [client.resume_session(imported.stdout.strip())]
        moved.append(client.import_session(io.BytesIO(snapshot.getvalue())))
        assert [owner(x) for x in moved] == ["attnd-1", "attnd-2"]
        for session in moved:
            with session:
                np.testing.assert_array_equal(session.step(0, *qkv(1, seed=1)).out, expected)


@pytest.mark.parametrize(
    ("name", "complaint"), [("attnd-3", "is for replica"), ("attnd 0", "only letters, digits")]
)
def test_a_replica_that_is_not_there_is_refused(cluster, monkeypatch, name, complaint):
    assert complaint in cluster.attnctl("info", replica=name).stderr
    monkeypatch.setenv("ATTND_REPLICA", name)
    with pytest.raises((attnd.UnavailableError, ValueError), match=complaint):
        cluster.connect()


def test_refusals_pass_through_whole(cluster, clients):
    with pytest.raises(attnd.UnauthenticatedError):
        cluster.connect(token="")
    session = clients["attnd-1"].create_session([WIDE])
    session.delete()
    with pytest.raises(attnd.NotFoundError) as refusal:
        clients["attnd-0"].resume_session(session.id)
    assert refusal.value.metadata == {"session_id": session.id}
