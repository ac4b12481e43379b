"""A stream with nothing to say. The other tests run between these two."""

import queue
import time

import grpc
import pytest

from attnd.v1 import attention_service_pb2 as pb
from attnd.v1.attention_service_pb2_grpc import AttentionServiceStub
from cluster import TOKEN, Cluster

# Past the server's first ping, and past every timeout of the proxy's that is for something else.
IDLE_SECONDS = 35


@pytest.fixture(scope="session")
def idle_stream(tmp_path_factory):
    """A plain stub's, since our clients would quietly open another."""
    with (
        Cluster(tmp_path_factory.mktemp("idle")) as cluster,
        grpc.insecure_channel(cluster.start().address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        requests, metadata = queue.SimpleQueue(), [("authorization", f"Bearer {TOKEN}")]
        replies = AttentionServiceStub(channel).StreamSteps(
            iter(requests.get, None), None, metadata
        )

        def exchange():
            requests.put(pb.StreamStepsRequest())
            return next(replies)

        yield exchange, exchange(), time.monotonic()
        requests.put(None)


def test_a_stream_answers(idle_stream):
    _, first, _ = idle_stream
    assert first.refusal.reason == "INVALID_ARGUMENT"


@pytest.mark.last
def test_it_survives_idling(idle_stream):
    exchange, first, opened = idle_stream
    time.sleep(max(0, opened + IDLE_SECONDS - time.monotonic()))
    assert exchange() == first
