"""A process of soak.py's: clients that act at random, check each result, and run until killed.

Each event is a line of JSON on stdout, and a fault is one that starts with WRONG.
"""

import asyncio
import contextlib
import dataclasses
import functools
import io
import json
import os
import random
import sys

import grpc
import numpy as np

import attnd
from attnd._remote import _arenas, _channel, _dialer
from attnd.v1 import attention_service_pb2 as pb
from attnd.v1 import tensor_pb2

HEADS, DIM, WINDOW, SINKS = 2, 32, 48, 4
MOST_TOKENS, MOST_SESSIONS = 800, 3
AWAY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
FULL, WINDOWED, RECURRENT, INT8, LATENT = range(5)
LATENT_VALUE_DIM = 24
SHAPE = {"dtype": "float32", "query_heads": HEADS, "key_dim": DIM}
LAYERS = [
    attnd.Layer(attnd.Dense(causal=True), **SHAPE),
    attnd.Layer(
        attnd.Dense(causal=True, window=WINDOW, sink_tokens=SINKS), rollback_tokens=32, **SHAPE
    ),
    attnd.Layer(attnd.GatedLinear(), **SHAPE),
    attnd.Layer(attnd.Dense(causal=True), cache_dtype="int8", **SHAPE),
    attnd.Layer(attnd.Dense(causal=True), latent=True, value_dim=LATENT_VALUE_DIM, **SHAPE),
]
HADAMARD = functools.reduce(np.kron, (DIM.bit_length() - 1) * [[[1, 1], [1, -1]]]) / DIM**0.5


def tolerance(layer):
    return 1e-2 if layer == INT8 else 1e-4  # A GPU multiplies an int8 layer's in bfloat16.


def rounded(x):
    """What an int8 layer makes of keys or values. Its scales have 8 significant bits."""
    x = x @ HADAMARD
    fraction, exponent = np.frexp(np.abs(x).max(-1, keepdims=True) / 127)
    scale = np.ldexp(np.ceil(fraction * 256), exponent - 8)
    return (np.round(x / scale) * scale) @ HADAMARD


def taken(layer, *tensors):
    """Without the last, which is v, if the layer takes none."""
    return tensors[:-1] if layer == LATENT else tensors


def report(event):
    os.write(1, f"{json.dumps(event)}\n".encode())  # In one piece, whenever the kill comes.


@dataclasses.dataclass(frozen=True)
class History:
    """The oracle's layer: every key and value, as [2, tokens, heads, dim]."""

    kv: np.ndarray
    previous_start: int = 0

    @property
    def length(self):
        return self.kv.shape[1]

    def stepped(self, k, v, replace):
        start = self.previous_start if replace else self.length
        return History(np.concatenate([self.kv[:, :start], np.concatenate([k, v])], 1), start)

    def truncated(self, length):
        return History(self.kv[:, :length], min(self.previous_start, length))

    def attend(self, layer, q):
        q, k, v = (x.astype(np.float64).swapaxes(0, 1) for x in (q[0], *self.kv))
        if layer == INT8:
            k, v = rounded(k), rounded(v)
        elif layer == LATENT:
            v = k[..., :LATENT_VALUE_DIM]
        key = np.arange(self.length)
        age = key[-q.shape[1] :, None] - key
        visible = (age >= 0) & ((layer != WINDOWED) | (age < WINDOW) | (key < SINKS))
        scores = q @ k.swapaxes(1, 2) * DIM**-0.5
        weights = visible * (scores if layer == RECURRENT else np.exp(scores))
        if layer != RECURRENT:
            weights /= weights.sum(2, keepdims=True)
        return (weights @ v).swapaxes(0, 1)[None]


@dataclasses.dataclass
class Twin:
    """A session, and what the oracle says that it holds."""

    session: attnd.aio.Session
    layers: list[History]


@contextlib.contextmanager
def refused(kind):
    """Yields a list, which gets the refusal."""
    try:
        yield (caught := [])
    except kind as refusal:
        caught.append(refusal)
        return
    raise AssertionError(f"a bad request was taken, where {kind.__name__} was due")


async def patiently(call):
    """For the calls that the client doesn't repeat by itself when the server restarts."""
    for _ in range(100):
        with contextlib.suppress(attnd.UnavailableError):
            return await call()
        await asyncio.sleep(0.5)
    return await call()


class User:
    def __init__(self, client, channel, seed):
        self.client, self.channel = client, channel
        self.chance, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.twins = []

    async def run(self):
        weights = {
            self.append: 10,
            self.replace: 4,
            self.cancel: 3,
            self.race: 3,
            self.truncate: 2,
            self.fork: 2,
            self.move: 1,
            self.sync: 1,
            self.misbehave: 2,
            self.time_out: 1,
        }
        while True:
            if not self.twins:
                empty = History(np.empty((2, 0, HEADS, DIM), np.float32))
                self.twins = [Twin(await self.client.create_session(LAYERS), len(LAYERS) * [empty])]
            twin = self.chance.choice(self.twins)
            (act,) = self.chance.choices(list(weights), weights.values())
            try:
                report(await act(twin, self.chance.randrange(len(LAYERS))) or act.__name__)
            except Exception as problem:
                if getattr(problem, "reason", "") == "POOL_FULL":
                    report("pool full")
                else:
                    report(f"WRONG in {act.__name__}: {problem!r}")
                await self.drop(twin)
            for twin in list(self.twins):
                if max(x.length for x in twin.layers) > MOST_TOKENS:
                    await self.drop(twin)
            if len(self.twins) > MOST_SESSIONS:
                await self.drop(self.chance.choice(self.twins))

    async def drop(self, twin):
        self.twins = [x for x in self.twins if x is not twin]
        await twin.session.delete()

    def qkv(self):
        tokens = self.chance.choices([1, self.chance.randint(2, 70), 300], [10, 10, 1])[0]
        return self.numbers.standard_normal((3, 1, tokens, HEADS, DIM), np.float32)

    async def append(self, twin, layer, replace=False):
        q, k, v = self.qkv()
        out = (await twin.session.step(layer, *taken(layer, q, k, v), replace=replace)).out
        twin.layers[layer] = twin.layers[layer].stepped(k, v, replace)
        want = twin.layers[layer].attend(layer, q)
        error = np.linalg.norm(out - want) / np.linalg.norm(want)
        assert error <= tolerance(layer), f"layer {layer} is off by {error}"

    async def replace(self, twin, layer):
        await self.append(twin, layer, replace=True)

    async def cancel(self, twin, layer):
        """Whether or not the server took the cancelled step, another takes its place."""
        replace = self.chance.random() < 0.3
        try:
            async with asyncio.timeout(10 ** self.chance.uniform(-4, -1)):
                await self.append(twin, layer, replace)
        except TimeoutError:
            await self.append(twin, layer, replace)
            return "cancel"
        return "cancel, too late"

    async def race(self, twin, layer):
        """Two handles step at once. One is refused, and the other's result and tokens are right."""
        rival = Twin(await self.client.resume_session(twin.session.id), list(twin.layers))
        both = self.chance.sample([twin, rival], 2)
        steps = [self.append(x, layer, replace=self.chance.random() < 0.3) for x in both]
        ends = await asyncio.gather(*steps, return_exceptions=True)
        reasons = [getattr(x, "reason", repr(x)) if x else "taken" for x in ends]
        if "POOL_FULL" in reasons:
            raise ends[reasons.index("POOL_FULL")]
        assert sorted(reasons) == ["WRONG_VERSION", "taken"], reasons
        winner = both[reasons.index("taken")]
        twin.session, twin.layers = winner.session, winner.layers
        return "two writers"

    async def truncate(self, twin, layer):
        history, theirs = twin.layers[layer], (await twin.session.info()).layers[layer]
        assert (theirs.previous_start, theirs.length) == (history.previous_start, history.length)
        assert theirs.earliest <= (history.previous_start if layer in (WINDOWED, RECURRENT) else 0)
        length = self.chance.randint(theirs.earliest, history.length)
        if layer == RECURRENT:
            length = self.chance.choice([history.previous_start, history.length])
        await twin.session.truncate(length, [layer])
        twin.layers[layer] = history.truncated(length)

    async def fork(self, twin, layer):
        self.twins.append(Twin(await twin.session.fork(), list(twin.layers)))

    async def sync(self, twin, layer):
        await twin.session.sync()

    async def move(self, twin, layer):
        copy = await self.import_(await self.export(twin))
        self.twins.append(Twin(copy, list(twin.layers)))
        return "export and import"

    async def export(self, twin):
        async def attempt():
            await twin.session.export(file := io.BytesIO())
            return file.getvalue()

        return await patiently(attempt)

    async def import_(self, snapshot):
        return await patiently(lambda: self.client.import_session(io.BytesIO(snapshot)))

    async def misbehave(self, twin, layer):
        session, (q, k, v) = twin.session, self.qkv()
        caught = []
        match self.chance.randrange(4):
            case 0:
                with refused(attnd.InvalidArgumentError) as caught:
                    await session.step(layer, *taken(layer, q, k[..., 1:], v))
            case 1:
                with refused(attnd.FailedPreconditionError) as caught:
                    await session.truncate(twin.layers[layer].length + 1)
            case 2:
                snapshot = await self.export(twin)
                with refused(attnd.InvalidArgumentError):
                    await self.import_(snapshot[: self.chance.randrange(len(snapshot))])
            case 3:
                method = self.chance.choice(["Step", "Forward", "Backward", "CreateSession"])
                code = await self.send(method, self.chance.randbytes(self.chance.randint(1, 200)))
                assert code in (grpc.StatusCode.INVALID_ARGUMENT, *AWAY), f"{method} got {code}"
        if caught and caught[0].retried:  # An attempt got no answer, so the handle is in doubt.
            twin.session = await self.client.resume_session(session.id)
            return "bad request, across a restart"
        return "bad request"

    async def time_out(self, twin, layer):
        dtype = tensor_pb2.DATA_TYPE_FLOAT32
        q, k, v = ({"dtype": dtype, "shape": x.shape, "data": x.tobytes()} for x in self.qkv())
        inputs = {"q": q, "k": k, "v": v}
        request = pb.ForwardRequest(op={"dense": {}}, inputs=inputs).SerializeToString()
        code = await self.send("Forward", request, 10 ** self.chance.uniform(-3, 0))
        late = (grpc.StatusCode.DEADLINE_EXCEEDED, *AWAY)
        assert code in (grpc.StatusCode.OK, *late), code
        return "deadline" if code in late else "deadline, met"

    async def send(self, method, request, timeout=None):
        call = self.channel.unary_unary(_channel.SERVICE + method)(request, timeout=timeout)
        return await call.code()


async def main(address, clients, ttl, seed):
    _arenas.TTL_SECONDS = ttl  # Or a killed client's would outlast the run by a minute.
    chance, channel = random.Random(seed), _dialer.Dialer(address).async_channel()
    users = []
    for _ in range(clients):
        path = chance.choice(["inline", "local_socket", "shared_memory"])
        client = await patiently(functools.partial(attnd.aio.connect, address, path=path))
        users.append(User(client, channel, chance.getrandbits(32)))
    await asyncio.gather(*(user.run() for user in users))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
