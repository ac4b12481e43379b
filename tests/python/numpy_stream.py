"""Streams tokens from a toy model through the server on $ATTND_ADDRESS, with NumPy alone.

It fails unless the sync and the asyncio clients both give the tokens that NumPy does.
"""

import asyncio

import numpy as np

import attnd

HEADS, DIM, WORDS, PROMPT, TOKENS = 2, 32, 50, [3, 1, 4, 1, 5], 70
LAYER = attnd.Layer(attnd.Dense(causal=True), dtype="float32", query_heads=HEADS, key_dim=DIM)
random = np.random.default_rng(0)
EMBEDDING = random.standard_normal((3, 1, WORDS, HEADS, DIM), np.float32)
POSITION = random.standard_normal((3, 1, TOKENS, HEADS, DIM), np.float32)
READOUT = random.standard_normal((WORDS, HEADS * DIM), np.float32)


def qkv(text, start):
    return EMBEDDING[:, :, text[start:]] + POSITION[:, :, start : len(text)]


def choose(last_out):
    return int(np.argmax(READOUT @ last_out.ravel()))


def locally():
    text = PROMPT.copy()
    while len(text) < TOKENS:
        q, k, v = qkv(text, 0)[:, 0]
        weights = np.exp(np.einsum("hd,thd->th", q[-1], k) / DIM**0.5)
        text.append(choose(np.einsum("th,thd->hd", weights / weights.sum(0), v)))
    return text


def remotely():
    text, sent = PROMPT.copy(), 0
    with attnd.connect() as client, client.create_session([LAYER]) as session:
        while len(text) < TOKENS:
            out, sent = session.step(0, *qkv(text, sent)).out, len(text)
            text.append(choose(out[0, -1]))
    return text


async def awaited():
    text, sent = PROMPT.copy(), 0
    async with await attnd.aio.connect() as client, await client.create_session([LAYER]) as session:
        while len(text) < TOKENS:
            out, sent = (await session.step(0, *qkv(text, sent))).out, len(text)
            text.append(choose(out[0, -1]))
    return text


if __name__ == "__main__":
    assert remotely() == asyncio.run(awaited()) == locally()
    print(*locally())
