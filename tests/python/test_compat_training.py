"""A small hybrid language model learns to copy, with its attention local or in the server."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from agreement import served  # noqa: F401
from attnd import compat
from oracle import scan

pytestmark = pytest.mark.also_embedded

VOCABULARY, HALF, WIDTH, HEADS, STEPS = 8, 5, 32, 2, 60


def local_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    return [x.float() for x in scan(q, k, v, g, beta)]


class Model(nn.Module):
    def __init__(self, delta_rule, sdpa):
        super().__init__()
        self.delta_rule, self.sdpa = delta_rule, sdpa
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(2 * HALF, WIDTH)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.gates, self.head = nn.Linear(WIDTH, 2 * HEADS), nn.Linear(WIDTH, VOCABULARY)

    def heads(self, layer, x):
        normed = functional.layer_norm(x, [WIDTH])
        return self.qkv[layer](normed).unflatten(2, (3, HEADS, -1)).unbind(2)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight[: tokens.shape[1]]
        decay, beta = self.gates(x).sigmoid().chunk(2, -1)
        out, _ = self.delta_rule(*self.heads(0, x), decay.log(), beta, use_qk_l2norm_in_kernel=True)
        x = x + out.flatten(2)
        out = self.sdpa(*(y.transpose(1, 2) for y in self.heads(1, x)), is_causal=True)
        return self.head(x + out.transpose(1, 2).flatten(2))


def losses(*attention):
    torch.manual_seed(0)
    model, curve = Model(*attention), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(STEPS):
        text = torch.randint(VOCABULARY, (16, HALF)).repeat(1, 2)
        loss = functional.cross_entropy(model(text[:, :-1])[:, HALF - 1 :].mT, text[:, HALF:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


@pytest.mark.usefixtures("served")
def test_training_follows_the_local_loss_curve():
    local = losses(local_delta_rule, functional.scaled_dot_product_attention)
    remote = losses(compat.chunk_gated_delta_rule, compat.scaled_dot_product_attention)
    gap = max(abs(a - b) for a, b in zip(local, remote, strict=True))
    print(f"The loss went from {remote[0]:.3f} to {remote[-1]:.3f}, within {gap:.1e} of local.")
    assert remote[-1] < remote[0] / 10, "only attention can copy"
    assert gap < 1e-3
