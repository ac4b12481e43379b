"""PyTorch's deterministic mode and FlashAttention's flag select a deterministic backward pass."""

import pytest
import torch

import attnd
from agreement import served  # noqa: F401
from attnd import compat
from attnd._core import _calls
from attnd.compat import flash_attn_3, flash_attn_4

pytestmark = [pytest.mark.usefixtures("served"), pytest.mark.also_embedded]

CUTS, ONE = torch.tensor([0, 64]), torch.ones(1, 1, 1, 1)
FUNCTIONS = {
    "forward": lambda x: compat.get_client().forward(attnd.Dense(), x, x, x).out,
    "sdpa": lambda x: compat.scaled_dot_product_attention(x, x, x),
    "causal": lambda x: compat.scaled_dot_product_attention(x, x, x, is_causal=True),
    "masked": lambda x: compat.scaled_dot_product_attention(x, x, x, torch.arange(64) % 2 == 0),
    "flash": lambda x: compat.flash_attn_func(x, x, x),
    "moba": lambda x: compat.moba_attn_varlen(*[x.transpose(1, 2)[0]] * 3, CUTS, 64, 16, 2),
    "blocks": lambda x: compat.block_sparse_attn(x, x, x, ONE, CUTS[1:])[0],
    "neighborhood": lambda x: compat.liger_fused_neighborhood_attention(x, x, x),
    "linear": lambda x: compat.linear_attention(x, x, x),
    "gla": lambda x: compat.chunk_simple_gla(x, x, x)[0],
}


@pytest.fixture
def asked(monkeypatch):
    """Whether each backward call asked to be deterministic."""
    flags, backward = [], _calls.backward

    def record(executor, op, *rest):
        flags.append(op.deterministic)
        return backward(executor, op, *rest)

    monkeypatch.setattr(_calls, "backward", record)
    yield flags
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_mode_at_the_backward_pass_decides(name, asked):
    x = torch.randn(1, 1, 64, 8, requires_grad=True)
    loss = FUNCTIONS[name](x).sum()
    (want,) = torch.autograd.grad(loss, x, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    loss.backward()
    assert asked == [False, True]
    torch.testing.assert_close(x.grad, want)


@pytest.mark.parametrize("name", ["sdpa", "causal", "masked"])
def test_a_compiled_graph_obeys_it(name, asked):
    x = torch.randn(1, 1, 64, 8, requires_grad=True)
    torch.use_deterministic_algorithms(True)
    torch.compile(FUNCTIONS[name], fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert asked == [True]


@pytest.mark.parametrize("module", [compat, flash_attn_3, flash_attn_4])
def test_flash_attentions_flag(module, asked):
    x = torch.randn(1, 300, 2, 8, requires_grad=True)
    results = [module.flash_attn_func(x, x, x, causal=True, deterministic=True) for _ in range(2)]
    outs = [result[0] if isinstance(result, tuple) else result for result in results]
    first, second = (torch.autograd.grad(out.sum(), x)[0] for out in outs)
    assert asked == [True, True]
    assert first.equal(second)
