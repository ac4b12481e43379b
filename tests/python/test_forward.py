import grpc
import numpy as np
import pytest
import torch

import attnd
from oracle import TOLERANCE, attention, causal, check, error, qkv

pytestmark = pytest.mark.also_embedded

CAUSAL = attnd.Dense(causal=True)
EVERY_KEY = torch.tensor(True)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dense(client, dtype):
    q, k, v = qkv(70, 150, batch=2, dtype=dtype)
    result = client.forward(CAUSAL, q, k, v, return_lse=True)
    assert result.lse is not None
    check(result, q, k, v)


def test_dense_defaults_to_every_key_and_no_lse(client):
    q, k, v = qkv(20)
    result = client.forward(attnd.Dense(), q, k, v)
    assert result.lse is None
    check(result, q, k, v, EVERY_KEY)


def test_every_parameter_of_dense_counts(client):
    q, k, v = qkv(100)
    op = attnd.Dense(causal=True, window=30, sink_tokens=3, softcap=2, scale=0.3)
    check(client.forward(op, q, k, v), q, k, v, causal(100, 100, 30, 3), scale=0.3, softcap=2)


def test_packed_sequences_with_offsets_in_a_list_and_in_int64(client):
    q, k, v = qkv(30, 50)
    offsets = {"cu_seqlens": [0, 10, 30], "cu_seqlens_k": torch.tensor([0, 25, 50])}
    visible = torch.block_diag(causal(10, 25), causal(20, 25))
    check(client.forward(CAUSAL, q, k, v, **offsets), q, k, v, visible)


def test_key_ranges(client):
    q, k, v = qkv(2, 9)
    result = client.forward(attnd.Dense(), q, k, v, key_ranges=[[[[0, 3]], [[5, 9]]]])
    check(result, q, k, v, torch.stack([torch.arange(9) < 3, torch.arange(9) >= 5]))


def test_block_sparse(client):
    q, k, v = qkv(128, 192, dtype=torch.bfloat16)
    block_map = torch.tensor([[True, False, True], [False, True, False]]).expand(4, 2, 3)
    op = attnd.BlockSparse()
    result = client.forward(op, q, k, v, block_map=block_map, block_sizes=[64, 64, 10])
    visible = block_map.repeat_interleave(64, 1).repeat_interleave(64, 2)
    check(result, q, k, v, visible & (torch.arange(192) < 138))


def test_hierarchical_attends_the_block_that_matches(client):
    q, k, v = qkv(64, 256)
    q += 1
    k[:, 64:128] += 1
    result = client.forward(attnd.Hierarchical(keep_ratio=0.25, frame_tokens=64), q, k, v)
    check(result, q, k, v, torch.arange(256) // 64 == 1)


def test_moba_sees_its_own_chunk_and_the_one_that_matches(client):
    q, k, v = qkv(10, 100)
    q += 1
    k[:, 25:50] += 1
    result = client.forward(attnd.Moba(chunk_tokens=25, top_k=2), q, k, v, return_lse=True)
    check(result, q, k, v, torch.arange(100) // 25 % 2 == 1)


def test_video_sparse_with_a_closed_gate_attends_the_block_that_matches(client):
    q, k, v = qkv(32, 96)
    q += 1
    k[:, 32:64] += 1
    op = attnd.VideoSparse(top_k=1, block_size=32)
    sizes = {"block_sizes": [32, 20, 5], "query_block_sizes": [9]}
    result = client.forward(op, q, k, v, gate=torch.zeros_like(q), **sizes)
    check(result, q, k, v, (torch.arange(96) >= 32) & (torch.arange(96) < 52))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_backward_with_and_without_the_forwards_results(client, dtype):
    q, k, v = qkv(70, 90, dtype=dtype)
    d_out, d_lse = torch.randn_like(q), torch.randn(1, 70, 4)
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    torch.autograd.backward(attention(*leaves), [d_out.double(), d_lse.double()])
    result = client.forward(CAUSAL, q, k, v, return_lse=True)
    for known in ({}, {"out": result.out, "lse": result.lse}):
        got = client.backward(CAUSAL, q, k, v, d_out, d_lse=d_lse, **known)
        for gradient, leaf in zip((got.d_q, got.d_k, got.d_v), leaves, strict=True):
            assert gradient.dtype == dtype
            assert error(gradient, leaf.grad) <= 2 * TOLERANCE[dtype]


def test_a_request_and_a_reply_over_4_mib(client):
    q, k, v = qkv(8192, 8)
    assert q.nbytes > 4 * 2**20
    out = client.forward(attnd.Dense(), q, k, v).out
    assert error(out, attention(q, k, v, EVERY_KEY)[0]) <= TOLERANCE[q.dtype]


def test_times(client):
    times = client.forward(CAUSAL, *qkv(64)).times
    assert min(times) >= 0
    assert times.kernel > 0
    assert times.receive <= times.total <= times.round_trip


def test_a_refusal_is_typed_and_carries_the_servers_words(client):
    with pytest.raises(attnd.InvalidArgumentError, match="5 heads") as refusal:
        client.forward(CAUSAL, *qkv(8, heads=12, kv_heads=5))
    assert isinstance(refusal.value, ValueError)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.reason.isupper()
    q, k, v = qkv(8)
    check(client.forward(CAUSAL, q, k, v), q, k, v)


@pytest.mark.parametrize(
    "zeros", [torch.zeros, lambda n: np.zeros(n, "f4")], ids=["torch", "numpy"]
)
def test_destinations_may_interleave_but_not_overlap(client, zeros):
    tensors, memory = qkv(4), zeros(4 * 4 * 65)
    want = client.forward(CAUSAL, *tensors, return_lse=True)
    fused = memory.reshape(1, 4, 4, 65)
    out = fused[..., :64]
    for into in (
        {"out": memory[:1024].reshape(out.shape), "lse": memory[1023:1039].reshape(1, 4, 4)},
        {"out": out, "lse": fused[..., 63]},
    ):
        with pytest.raises(ValueError, match=r"into\['out'\] overlaps into\['lse'\]"):
            client.forward(CAUSAL, *tensors, into=into)
    assert not memory.any()
    if not torch.is_tensor(memory):
        tensors = [x.numpy() for x in tensors]
    client.forward(CAUSAL, *tensors, into={"out": out, "lse": fused[..., 64]})
    assert torch.as_tensor(fused).equal(torch.cat([want.out, want.lse[..., None]], -1))
