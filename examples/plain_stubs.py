"""A session through nothing but generated stubs, as a client in any language would open one."""

import os
import struct

import grpc

from attnd.v1 import attention_service_pb2 as pb
from attnd.v1.attention_service_pb2_grpc import AttentionServiceStub
from attnd.v1.operator_pb2 import Dense, Operator
from attnd.v1.session_pb2 import LayerSpec
from attnd.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Tensor


def token(x: float, y: float) -> Tensor:
    """[batch, tokens, heads, dim], little-endian."""
    return Tensor(dtype=DATA_TYPE_FLOAT32, shape=[1, 1, 1, 2], data=struct.pack("<2f", x, y))


with grpc.insecure_channel(os.environ.get("ATTND_ADDRESS", "127.0.0.1:8471")) as channel:
    stub = AttentionServiceStub(channel)
    causal = Operator(dense=Dense(causal=True))
    layer = LayerSpec(op=causal, dtype=DATA_TYPE_FLOAT32, query_heads=1, key_dim=2)
    session = stub.CreateSession(pb.CreateSessionRequest(layers=[layer])).session

    # All keys are equal, so each result is the mean of the values so far.
    for position, value in enumerate([token(2, 10), token(4, 20), token(6, 60)]):
        entry = pb.StepEntry(session_id=session.id, position=position)
        step = pb.StepRequest(layer=0, entries=[entry], q=token(1, 0), k=token(0, 1), v=value)
        x, y = struct.unpack("<2f", stub.Step(step).outputs.out.data)
        print(f"{x:.1f} {y:.1f}")

    stub.DeleteSession(pb.DeleteSessionRequest(session_ids=[session.id]))
