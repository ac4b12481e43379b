"""Calls with many bytes and little arithmetic, and ways to compare what they give."""

import dataclasses

import ml_dtypes
import numpy as np
import torch

import attnd
from attnd._remote import _channel, _dialer
from attnd.v1 import attention_service_pb2 as pb
from oracle import qkv

DENSE = attnd.Dense()
LAYER = attnd.Layer(DENSE, dtype="float32", query_heads=4, kv_heads=2, key_dim=64)
WINDOW = attnd.Dense(causal=True, window=4)
LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "strided": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "offset": lambda x: torch.cat([x + 1, x])[1:],
    "lazily-negated": lambda x: torch.complex(x, -x).conj().imag,
    "fortran": lambda x: np.asfortranarray(x.numpy()),
    "reversed": lambda x: x.flip(1).numpy()[:, ::-1],
    "big-endian": lambda x: x.numpy().astype(">f4"),
    "read-only": lambda x: np.broadcast_to(x.numpy(), x.shape),
}


def medium(dtype=torch.float32):
    """Enough for shared memory, but not for stripes."""
    return qkv(512, 16, dtype=dtype)


def large():
    """q and out are 2.5 MiB each, which is more than a chunk."""
    return qkv(2560, 48)


def to_numpy(x):
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()


def bits(x):
    """The type, shape and bytes of an array of either library."""
    x = to_numpy(x.detach().cpu()) if isinstance(x, torch.Tensor) else x
    return x.dtype.name, x.shape, np.ascontiguousarray(x, x.dtype.name).tobytes()


def same(got, want):
    return bits(got) == bits(want)


def tensors_of(result):
    fields = (field.name for field in dataclasses.fields(result))
    found = {name: getattr(result, name) for name in fields if name not in ("times", "path")}
    return {name: x for name, x in found.items() if x is not None}


def assert_same(got, want, *, exact=True):
    """Of two results. A GPU's gradients aren't exact from one call to the next."""
    got, want = tensors_of(got), tensors_of(want)
    assert got.keys() == want.keys()
    for name, x in got.items():
        if exact:
            assert same(x, want[name]), name
        else:
            torch.testing.assert_close(torch.as_tensor(x).cpu(), want[name], rtol=1e-4, atol=1e-4)


def settled(client):
    """The server's info, once what the client has dropped is deleted."""
    client._executor.upkeep.flush()
    return client.info()


def mapped(client, x):
    twin = client.empty_like(x)
    twin[...] = x
    return twin


def delete_behind_its_back(client, ids):
    request = pb.DeleteBufferRequest(buffer_ids=ids).SerializeToString()
    channel = _channel.Channel(_dialer.Dialer(client.address))
    channel.call("DeleteBuffer", request, "")
    channel.close()
