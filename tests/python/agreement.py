"""Whether a function of attnd.compat gives the results and the gradients of another."""

import pytest
import torch

from attnd import compat
from oracle import TOLERANCE, error


@pytest.fixture
def served(client):
    """Points attnd.compat at the test's server."""
    compat.set_client(client)
    yield
    compat.set_client(None)


def evaluate(function, inputs, *, gradients=True):
    """Its results by position, and by name its float inputs' gradients under fixed weights."""
    floats = {n: x for n, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    leaves = {name: x.detach().clone().requires_grad_(gradients) for name, x in floats.items()}
    with torch.set_grad_enabled(gradients):
        returned = function(**inputs | leaves)
    results = dict(enumerate(returned if isinstance(returned, tuple) else [returned]))
    results = {place: x for place, x in results.items() if x is not None}
    if not gradients:
        return results
    generator, loss = torch.Generator().manual_seed(1), 0
    for x in results.values():
        loss += (x * torch.randn(x.shape, generator=generator).bfloat16().to(x)).sum()
    return results | dict(zip(leaves, torch.autograd.grad(loss, [*leaves.values()]), strict=True))


def assert_agree(ours, theirs, inputs, *, tolerance=2 * TOLERANCE[torch.float32], gradients=True):
    """Returns the two evaluations, for checks of type and layout."""
    got, want = (evaluate(f, inputs, gradients=gradients) for f in (ours, theirs))
    assert got.keys() == want.keys()
    errors = {name: error(got[name], want[name]) for name in want}
    print(f"The worst error is {max(errors.values()):.1e}.")
    assert all(value <= tolerance for value in errors.values()), errors
    return got, want
