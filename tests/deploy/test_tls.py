"""A proxy that serves TLS."""

import pytest

import attnd
from cluster import Cluster, certify
from streams import LARGE, WIDE, qkv


def test_clients_that_trust_the_proxy_get_through_and_no_others(tmp_path):
    certify(tmp_path / "tls.crt", tmp_path / "tls.crt.key")
    with Cluster(tmp_path, "tls.secretName=certificate") as cluster:
        cluster.start()  # Which has attnctl reach each server.
        with (
            cluster.connect(tls_ca=tmp_path / "tls.crt") as client,
            client.create_session([WIDE]) as session,
        ):
            assert session.step(0, *qkv(LARGE)).path == "striped"
        with pytest.raises(attnd.UnavailableError):
            cluster.connect()
