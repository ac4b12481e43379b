import ml_dtypes
import numpy as np
import pytest
import torch

import attnd
from loads import LAYOUTS
from oracle import TOLERANCE, qkv
from servers import serve

CAUSAL = attnd.Dense(causal=True)
NUMPY = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}


def to_numpy(x):
    return x.float().numpy().astype(NUMPY[x.dtype])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_the_value_of_a_lone_key_comes_back_bit_for_bit(device, dtype):
    q, k, v = qkv(1, batch=50, heads=2, dtype=dtype)
    # Tensor cores take a float32 as two TF32 numbers, which may lack its last bits.
    flags = ["--code-path", "plain"] * (device == "cuda" and dtype == torch.float32)
    with serve(*flags, device=device) as address, attnd.connect(address) as client:
        assert client.forward(CAUSAL, q * 0, k, v).out.equal(v)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_numpy_gets_the_bits_that_torch_gets(client, dtype):
    tensors = qkv(33, dtype=dtype)
    want = client.forward(CAUSAL, *tensors, return_lse=True)
    got = client.forward(CAUSAL, *map(to_numpy, tensors), return_lse=True)
    for array, tensor in [(got.out, want.out), (got.lse, want.lse)]:
        np.testing.assert_array_equal(array, to_numpy(tensor), strict=True)
        assert array.flags.writeable
        assert array.flags.aligned


class Foreign:
    """An array of another library, which offers DLPack and nothing else."""

    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class OlderForeign(Foreign):
    """It knows only DLPack's first kind of capsule."""

    def __init__(self, x):
        super().__init__(x)
        self.__dlpack__ = lambda stream=None: x.__dlpack__(stream=stream)


@pytest.mark.also_embedded
@pytest.mark.parametrize("foreign", [Foreign, OlderForeign])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_any_array_that_offers_dlpack_is_an_input(client, device, dtype, foreign):
    def assert_same(got, want):
        assert torch.is_tensor(got) == (device == "cuda")
        assert got.equal(want) if device == "cuda" else np.array_equal(got, to_numpy(want))

    tensors = [LAYOUTS["transposed"](x.to(device)) for x in qkv(9, dtype=dtype)]
    cuts, arrays = torch.tensor([0, 4, 9], device=device), [foreign(x) for x in tensors]
    want = client.forward(CAUSAL, *tensors, cu_seqlens=cuts).out
    assert_same(client.forward(CAUSAL, *arrays, cu_seqlens=foreign(cuts)).out, want)
    assert_same(client.download(client.upload(arrays[0])), tensors[0])
    layer = attnd.Layer(CAUSAL, dtype=dtype, query_heads=4, kv_heads=2, key_dim=64)
    with client.create_session([layer]) as ours, client.create_session([layer]) as theirs:
        for _ in range(3):
            assert_same(ours.step(0, *arrays).out, theirs.step(0, *tensors).out)
    with pytest.raises(TypeError, match="into is a"):
        client.forward(CAUSAL, *tensors, into=foreign(want))
    with pytest.raises(TypeError, match=r"k is a \w+ that attnd can't read through DLPack"):
        client.forward(CAUSAL, arrays[0], foreign(tensors[1].requires_grad_()), arrays[2])


@pytest.mark.also_embedded
def test_a_backward_pass_sees_a_foreign_input_as_it_was(client, device):
    q, k, v = (x.to(device) for x in qkv(9))
    q.requires_grad_()
    want = torch.autograd.grad(client.forward(CAUSAL, q, k, v).out.sum(), q)
    out = client.forward(CAUSAL, q, Foreign(k), v).out
    k.zero_()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), want)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_in_memory_changes_nothing(client, layout):
    tensors = qkv(17)
    got = client.forward(CAUSAL, *map(LAYOUTS[layout], tensors)).out
    assert torch.as_tensor(got).equal(client.forward(CAUSAL, *tensors).out)


def test_tensors_on_a_gpu_get_results_there(client):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    tensors = qkv(17, dtype=torch.bfloat16)
    moved = [LAYOUTS["transposed"](x.cuda()) for x in tensors]
    got = client.forward(CAUSAL, *moved, cu_seqlens=torch.tensor([0, 17]).cuda(), return_lse=True)
    assert got.out.device == got.lse.device == moved[0].device
    assert got.out.cpu().equal(client.forward(CAUSAL, *tensors).out)


@pytest.mark.parametrize("convert", [torch.as_tensor, to_numpy])
def test_no_queries_give_an_empty_result(client, convert):
    assert client.forward(CAUSAL, *map(convert, qkv(0, 5))).out.shape == (1, 0, 4, 64)


def test_a_gradient_is_never_silently_lost(client):
    q, k, v = qkv(4)
    want = client.forward(CAUSAL, q, k, v).out
    k.requires_grad_()
    assert client.forward(CAUSAL, q, k, v).out.requires_grad
    with pytest.raises(NotImplementedError, match="k requires a gradient"):
        client.backward(CAUSAL, q, k, v, want)
    with torch.no_grad():
        assert client.forward(CAUSAL, q, k, v).out.equal(want)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"q": np.zeros((1, 4, 4, 64))}, TypeError, "q has the type float64"),
        ({"v": torch.zeros(1, 4, 2, 64).long()}, TypeError, "v has the type int64"),
        ({"k": [[1.0]]}, TypeError, "k is a list"),
        ({"cu_seqlens": [0, 3.5]}, TypeError, "cu_seqlens has the type float64"),
        ({"cu_seqlens": [0, 2**32 + 4]}, ValueError, "cu_seqlens holds 4294967300"),
        ({"op": attnd.Dense}, TypeError, "not an operator"),
        ({"op": attnd.Dense(window=2**40)}, ValueError, "window=1099511627776"),
    ],
)
def test_what_cannot_be_sent_is_named(client, change, kind, words):
    q, k, v = qkv(4)
    with pytest.raises(kind, match=words):
        client.forward(**{"op": CAUSAL, "q": q, "k": k, "v": v} | change)
