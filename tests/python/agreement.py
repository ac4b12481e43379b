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


def assert_padding_is_idle(function, inputs, spare, axis):
    """Appends so many tokens of NaN to some inputs. Results and gradients may only gain zeros."""

    def grown(x, tokens, value):
        return torch.nn.functional.pad(x, (0, 0) * (x.ndim - axis - 1) + (0, tokens), value=value)

    def trimmed(**given):
        out, *rest = result if isinstance(result := function(**given), tuple) else [result]
        real, padding = out.split([out.shape[axis] - spare["q"], spare["q"]], axis)
        assert not padding.any()
        return real, *rest

    want = evaluate(function, inputs)
    got = evaluate(trimmed, inputs | {n: grown(inputs[n], x, torch.nan) for n, x in spare.items()})
    for name, x in want.items():
        torch.testing.assert_close(got[name], grown(x, spare[name], 0) if name in spare else x)
