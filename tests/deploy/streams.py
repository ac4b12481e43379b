"""A layer, and inputs for it."""

import numpy as np

import attnd

DENSE, CAUSAL = attnd.Dense(causal=True), '{"dense": {"causal": true}}'
# A token of q, k, v and out takes 128 KiB, so a step of 40 is striped but takes little arithmetic.
HEADS, DIM, LARGE = 64, 128, 40
WIDE = attnd.Layer(
    attnd.Dense(causal=True, window=64), dtype="float32", query_heads=HEADS, key_dim=DIM
)


def qkv(tokens, seed=0, batch=1):
    return np.random.default_rng(seed).random((3, batch, tokens, HEADS, DIM), np.float32) - 0.5


def owner(session):
    return session.id.partition(".")[0]
