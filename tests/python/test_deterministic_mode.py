"""PyTorch's deterministic mode, which a backward pass in the server can't promise to keep."""

import pytest
import torch

import attnd
from agreement import served  # noqa: F401
from attnd import compat

pytestmark = pytest.mark.usefixtures("served")

CUTS, ONE = torch.tensor([0, 64]), torch.ones(1, 1, 1, 1)
FUNCTIONS = {
    "forward": lambda x: compat.get_client().forward(attnd.Dense(), x, x, x).out,
    "sdpa": lambda x: compat.scaled_dot_product_attention(x, x, x),
    "flash": lambda x: compat.flash_attn_func(x, x, x),
    "moba": lambda x: compat.moba_attn_varlen(*[x.transpose(1, 2)[0]] * 3, CUTS, 64, 16, 2),
    "blocks": lambda x: compat.block_sparse_attn(x, x, x, ONE, CUTS[1:])[0],
    "neighborhood": lambda x: compat.liger_fused_neighborhood_attention(x, x, x),
    "linear": lambda x: compat.linear_attention(x, x, x),
    "gla": lambda x: compat.chunk_simple_gla(x, x, x)[0],
}


@pytest.fixture(autouse=True)
def _mode_off_afterwards():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_the_backward_pass_raises_or_with_warn_only_warns(name):
    function, x = FUNCTIONS[name], torch.randn(1, 1, 64, 8, requires_grad=True)
    before = function(x)
    (want,) = torch.autograd.grad(before.sum(), x, retain_graph=True)
    torch.use_deterministic_algorithms(True)
    out = function(x)
    assert out.equal(before)
    for result in (out, before):
        with pytest.raises(NotImplementedError, match="use_deterministic_algorithms"):
            result.sum().backward()
    torch.use_deterministic_algorithms(True, warn_only=True)
    with pytest.warns(UserWarning, match="use_deterministic_algorithms"):
        function(x).sum().backward()
    torch.testing.assert_close(x.grad, want)
