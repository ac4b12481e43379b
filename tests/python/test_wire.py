"""The hand-made framing and the Python types, against the generated messages."""

import dataclasses

import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError

import attnd
from attnd import inputs
from attnd._core import _wire, _work
from attnd._remote import _messages
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import operator_pb2, session_pb2
from attnd.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Tensor


def tensor(x):
    return Tensor(dtype=DATA_TYPE_FLOAT32, shape=x.shape, data=x.tobytes())


def request(**tensors):
    return _messages.encode(_work.Work("Step", b"", _work.inputs(tensors), [], "", "dense"), {})


def reply(**outputs):
    step = pb.StepResponse(outputs=outputs, times={"kernel_seconds": 2})
    return pb.StreamStepsResponse(step=step).SerializeToString()


@pytest.mark.parametrize("size", [0, 1, 31, 32, 4096, 2**19])
def test_a_request_has_the_bytes_that_protobuf_gives(size):
    x = np.arange(size, dtype=np.float32)[None]
    parts = request(q=x, k=None, v=-x)
    assert b"".join(parts) == pb.StepRequest(q=tensor(x), v=tensor(-x)).SerializeToString()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_large_contiguous_payload_is_not_copied(convert):
    x = np.ones((300, 500), np.float32)
    payload = request(q=convert(x))[-1]
    assert np.shares_memory(np.asarray(payload), x)


def test_a_reply_may_come_in_pieces_and_with_unknown_fields():
    out, lse = np.ones((2, 40), np.float32), np.zeros(2, np.float32)
    unknown = b"\x78\x05" + b"\x7d1234" + b"\x7912345678" + b"\x7a\x02hi"
    data = reply(out=tensor(out)) + unknown + reply(lse=tensor(lse))
    message, payloads = _wire.parse(pb.StreamStepsResponse, data)
    assert payloads == {"out": out.tobytes(), "lse": lse.tobytes()}
    assert message.step.outputs.out == Tensor(dtype=DATA_TYPE_FLOAT32, shape=[2, 40])
    assert message.step.times.kernel_seconds == 2


def test_a_reply_that_is_cut_short_is_an_error():
    data = reply(out=tensor(np.ones(40, np.float32)))
    for size in range(1, len(data)):
        with pytest.raises(DecodeError):
            _wire.parse(pb.StreamStepsResponse, data[:size])


def names(cls):
    return {field.name for field in dataclasses.fields(cls)}


def test_the_python_types_have_every_field_of_the_protos():
    kinds = operator_pb2.Operator.DESCRIPTOR.oneofs_by_name["kind"].fields
    common = {x.name for x in operator_pb2.Operator.DESCRIPTOR.fields if x not in kinds}
    want = {kind.name: {*common, *kind.message_type.fields_by_name} for kind in kinds}
    assert {cls.kind: names(cls) for cls in attnd.Operator.__subclasses__()} == want
    for cls, message in [
        (attnd.Layer, session_pb2.LayerSpec),
        (attnd.LayerInfo, session_pb2.Layer),
        (attnd.SessionInfo, session_pb2.Session),
        (attnd.ServerInfo, pb.GetServerInfoResponse),
        (attnd.Limits, pb.Limits),
        (attnd.Load, pb.Load),
        (attnd.Owner, session_pb2.Owner),
    ]:
        assert names(cls) == set(message.DESCRIPTOR.fields_by_name)
    assert names(attnd.Result) == {"times", "path", *pb.Outputs.DESCRIPTOR.fields_by_name}
    assert names(attnd.Gradients) == {"times", "path", *pb.Gradients.DESCRIPTOR.fields_by_name}
    assert {*"qkv", *inputs.Inputs.__annotations__} == set(pb.Inputs.DESCRIPTOR.fields_by_name)
