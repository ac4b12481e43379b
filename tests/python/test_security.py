"""TLS and tokens."""

import asyncio
import io
import shutil
import subprocess

import pytest

import attnd
from loads import DENSE, LAYER, assert_same, large, settled
from oracle import qkv
from servers import serve

MINE, THEIRS = "mine-0123456789abcdef", "theirs-0123456789abcdef"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two authorities, `ca` and `stranger`; a `server` and a `client` of the first; `tokens`."""
    if not shutil.which("openssl"):
        pytest.skip("there is no openssl program")
    folder = tmp_path_factory.mktemp("secrets")
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    authority = "-addext basicConstraints=critical,CA:TRUE"
    (folder / "empty.cnf").write_text("[req]\ndistinguished_name=none\n[none]\n")
    for name, more in {
        "ca": authority,
        "stranger": authority,
        "server": f"{signed} -addext subjectAltName=IP:127.0.0.1",
        "client": signed,
    }.items():
        command = (
            "openssl req -config empty.cnf -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 "
            f"-nodes -days 2 -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    (folder / "tokens").write_text(f"{MINE}\n{THEIRS}\n")
    return folder


def tls_flags(files):
    return ["--tls-cert", files / "server.pem", "--tls-key", files / "server.key"]


@pytest.fixture(scope="module")
def guarded(files):
    """The address of a server with TLS and tokens."""
    with serve(*tls_flags(files), "--token-file", files / "tokens") as address:
        yield address


@pytest.mark.parametrize("path", attnd.PATHS[:4])
@pytest.mark.usefixtures("grpc_library")
def test_every_path_and_call_carries_the_token(guarded, files, path):
    options = {"path": path, "token": MINE, "tls_ca": files / "ca.pem", "retry": 0}
    small, big = qkv(2), large()

    async def main():
        async with (
            await attnd.aio.connect(guarded, **options) as aio,
            await aio.import_session(io.BytesIO(file.getvalue())) as session,
        ):
            return await session.step(0, *small, replace=True), await aio.forward(DENSE, *big)

    with attnd.connect(guarded, **options) as client:
        assert client.path == path
        kept = client.upload(big[0])
        assert client.download(kept).equal(big[0])
        del kept
        assert settled(client).buffers == 0
        with client.create_session([LAYER]) as session:
            want = session.step(0, *small), client.forward(DENSE, *big)
            session.export(file := io.BytesIO())
            assert MINE not in repr((client, session, client.info(), vars(client._executor)))
    for ours, theirs in zip(asyncio.run(main()), want, strict=True):
        assert ours.path == theirs.path
        assert_same(ours, theirs)


@pytest.mark.parametrize("token", [None, "unknown-0123456789abcdef"])
def test_a_missing_or_unknown_token_is_refused(guarded, files, token):
    options = {"token": token, "tls_ca": files / "ca.pem"}
    with pytest.raises(attnd.UnauthenticatedError) as refusal:
        attnd.connect(guarded, **options)
    assert "0123456789" not in repr(vars(refusal.value))
    with pytest.raises(attnd.UnauthenticatedError):
        asyncio.run(attnd.aio.connect(guarded, **options))


def test_sessions_and_buffers_belong_to_their_token(guarded, files):
    with (
        attnd.connect(guarded, token=MINE, tls_ca=files / "ca.pem") as mine,
        attnd.connect(guarded, token=THEIRS, tls_ca=files / "ca.pem") as theirs,
        mine.create_session([LAYER]) as session,
    ):
        q, k, v = qkv(2)
        assert [x.id for x in mine.list_sessions()] == [session.id]
        assert theirs.list_sessions() == []
        for call in (
            lambda: theirs.resume_session(session.id),
            lambda: theirs.fork_sessions([session]),
            lambda: theirs.truncate_sessions({session: 0}),
            lambda: theirs.forward(DENSE, mine.upload(q), k, v),
        ):
            with pytest.raises(attnd.NotFoundError):
                call()


def test_tls_needs_the_right_authority(guarded, files, monkeypatch):
    monkeypatch.setenv("ATTND_TOKEN", MINE)
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "stranger.pem"))
    for ca in (None, files / "stranger.pem", "system"):
        with pytest.raises(attnd.UnavailableError, match="TLS"):
            attnd.connect(guarded, tls_ca=ca)
    monkeypatch.setenv("SSL_CERT_FILE", str(files / "ca.pem"))
    with attnd.connect(guarded, tls_ca="system") as client:
        assert client.list_sessions() == []


@pytest.mark.usefixtures("grpc_library")
def test_mutual_tls_from_the_environment(files, monkeypatch):
    with serve(*tls_flags(files), "--tls-client-ca", files / "ca.pem") as address:
        monkeypatch.setenv("ATTND_TLS_CA", str(files / "ca.pem"))
        with pytest.raises(attnd.UnavailableError):
            attnd.connect(address)
        with pytest.raises(attnd.UnavailableError):
            attnd.connect(address, tls_cert=files / "stranger.pem", tls_key=files / "stranger.key")
        monkeypatch.setenv("ATTND_CLIENT_CERT", str(files / "client.pem"))
        monkeypatch.setenv("ATTND_CLIENT_KEY", str(files / "client.key"))
        with attnd.connect(address, path="striped") as client:
            assert client.forward(DENSE, *large()).path == "striped"


def test_a_unix_address_stays_plain(files, tmp_path):
    with (
        serve("--token-file", files / "tokens", listen=f"unix:{tmp_path}/s") as address,
        attnd.connect(address, token=MINE, tls_ca=files / "ca.pem") as client,
        client.create_session([LAYER]) as session,
    ):
        assert session.step(0, *qkv(1)).path == "local_socket"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tls_ca": "ca.pem", "tls_cert": "client.pem"}, "only tls_cert is set"),
        ({"tls_ca": "ca.pem", "tls_key": "client.key"}, "only tls_key is set"),
        ({"tls_cert": "client.pem", "tls_key": "client.key"}, "Set tls_ca"),
        ({"tls_ca": "ca.pem", "tls_cert": "client.pem", "tls_key": "ca.key"}, "its unencrypted"),
        ({"tls_ca": "tokens"}, "no PEM certificate"),
        ({"tls_ca": "none.pem"}, "none.pem"),
        ({"token": f"{MINE}\n"}, "line break"),
    ],
)
def test_unfit_settings_are_explained(guarded, files, monkeypatch, options, complaint):
    monkeypatch.chdir(files)
    with pytest.raises((ValueError, FileNotFoundError), match=complaint) as error:
        attnd.connect(guarded, **options)
    assert MINE not in str(error.value)
