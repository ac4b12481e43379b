"""Where a server is and how a client gets in: the options, TLS and token of every connection."""

from __future__ import annotations

import ipaddress
import os
import re
import ssl
from pathlib import Path

import grpc

from attnd._core._snapshots import FilePath

DEFAULT_ADDRESS = "127.0.0.1:8471"

_UNIX = ("unix:", "unix-abstract:")
_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    # Pings keep an idle stream open behind a proxy. The server allows them at this rate.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    # gRPC's own retries would hold on to each request.
    "grpc.enable_retries": 0,
    # By default a channel may wait two minutes to notice that its server is back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Each channel gets its own connection, so one's large tensors don't hold up another's.
    "grpc.use_local_subchannel_pool": 1,
}


def resolve(address: str | None) -> str:
    return address or os.environ.get("ATTND_ADDRESS") or DEFAULT_ADDRESS


def is_local(address: str) -> bool:
    if address.startswith(_UNIX):
        return True
    host = address.rpartition("/")[2].rpartition(":")[0].strip("[]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return ip.is_loopback or ip.is_unspecified


class Dialer:
    """Immutable. The arguments are those of `connect`, and their files are read once, here."""

    def __init__(
        self,
        address: str | None,
        token: str | None = None,
        tls_ca: FilePath | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
    ) -> None:
        self.address = resolve(address)
        self._options = [
            *_OPTIONS.items(),
            ("grpc.enable_http_proxy", int(not is_local(self.address))),
        ]
        self.token = _token(_setting(token, "ATTND_TOKEN"))
        self._authorization = (("authorization", f"Bearer {self.token}"),) if self.token else ()
        self.replica = _replica(_setting(None, "ATTND_REPLICA"))
        """The replica of the calls that name none."""
        self.allows_native = _is_on("ATTND_NATIVE")
        ca = _setting(tls_ca, "ATTND_TLS_CA")
        cert, key = _setting(tls_cert, "ATTND_CLIENT_CERT"), _setting(tls_key, "ATTND_CLIENT_KEY")
        if bool(cert) != bool(key):
            raise ValueError(
                "tls_cert and tls_key ($ATTND_CLIENT_CERT and $ATTND_CLIENT_KEY) go together, "
                f"but only {'tls_cert' if cert else 'tls_key'} is set."
            )
        if cert and not ca:
            raise ValueError(
                "tls_cert is set, but TLS is off. Set tls_ca ($ATTND_TLS_CA) to the file of the "
                "authority that signed the server's certificate, or to 'system'."
            )
        self._tls = None
        self.pems: tuple[bytes, bytes, bytes] | None = None
        """With TLS: the roots, and the client's certificate and key. Each may be empty."""
        if ca and not self.address.startswith(_UNIX):
            roots, chain, secret = self.pems = (_roots(ca), *_identity(cert, key))
            self._tls = grpc.ssl_channel_credentials(roots or None, secret or None, chain or None)

    def channel(self) -> grpc.Channel:
        if self._tls is None:
            return grpc.insecure_channel(self.address, self._options)
        return grpc.secure_channel(self.address, self._tls, self._options)

    def async_channel(self) -> grpc.aio.Channel:
        if self._tls is None:
            return grpc.aio.insecure_channel(self.address, self._options)
        return grpc.aio.secure_channel(self.address, self._tls, self._options)

    def metadata(self, replica: str) -> tuple[tuple[str, str], ...]:
        """What every call must carry."""
        if not (replica := replica or self.replica):
            return self._authorization
        return (("attnd-replica", replica), *self._authorization)


def _setting(given: FilePath | None, variable: str) -> str:
    return os.environ.get(variable, "") if given is None else os.fsdecode(given)


def _replica(name: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_-]*", name):
        raise ValueError(
            f"$ATTND_REPLICA is {name!r}, but a name has only letters, digits, - and _."
        )
    return name


def _is_on(variable: str) -> bool:
    if (value := os.environ.get(variable) or "on") not in ("on", "off"):
        raise ValueError(f"${variable} is {value!r}, but must be on or off.")
    return value == "on"


def _token(token: str) -> str:
    # gRPC's own complaint would quote the token.
    if not re.fullmatch("[!-~]*", token):
        raise ValueError(
            "The token must be printable ASCII with no spaces. Does it end in a line break?"
        )
    return token


def _roots(ca: str) -> bytes:
    """Left to itself, gRPC would trust the roots in its wheel instead of the system's."""
    if ca == "system":
        roots = ssl.create_default_context().get_ca_certs(binary_form=True)
        return "".join(map(ssl.DER_cert_to_PEM_cert, roots)).encode()
    pem = Path(ca).read_bytes()
    if b"-----BEGIN CERTIFICATE-----" not in pem:
        raise ValueError(f"tls_ca is {ca}, which holds no PEM certificate.")
    return pem


def _identity(cert: str, key: str) -> tuple[bytes, bytes]:
    """The chain and the key. If they were unfit, gRPC would only say that it can't connect."""
    if not cert:
        return b"", b""
    pems = Path(cert).read_bytes(), Path(key).read_bytes()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, password="")
    except ssl.SSLError as problem:
        raise ValueError(
            f"tls_cert is {cert} and tls_key is {key}, but they must be a PEM certificate and its "
            f"unencrypted key. OpenSSL says: {problem}"
        ) from None
    return pems
