"""Kills a server of its own at random moments, under load and while it starts.

    python tests/python/crashes.py --kills 200

Its sessions are several times the pool and the host cache. After each kill every session must be
whole, at a point that it has been at since its last sync, and no deleted one may be back. A handle
from before the kill must be refused or be right. It needs Linux and NumPy.
"""

import argparse
import collections
import contextlib
import dataclasses
import io
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import attnd
from servers import BIN, launch
from soak_client import DIM, FULL, HEADS, LAYERS, RECURRENT, History, taken, tolerance

USERS, MOST_SESSIONS, MOST_TOKENS = 4, 4, 400
LABELS = {"test": "crashes"}
EMPTY = History(np.empty((2, 0, HEADS, DIM), np.float32))


@dataclasses.dataclass
class Twin:
    """A session, and each state that it has had since its last sync, or may have now."""

    session: attnd.Session
    states: list[tuple[History, ...]]
    must_survive: bool = False
    in_doubt: bool = False
    notes: list[bytes] = dataclasses.field(default_factory=lambda: [b""])
    """The same for its `client_state`."""


def error(history, layer, q, out):
    """As a share of the layer's tolerance."""
    want = history.attend(layer, q)
    return np.linalg.norm(out - want) / np.linalg.norm(want) / tolerance(layer)


def is_right(history, layer, q, out):
    return error(history, layer, q, out) <= 1


class User:
    def __init__(self, seed, counts):
        self.chance, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.twins, self.deleted, self.counts = [], set(), counts

    def qkv(self, tokens):
        return self.numbers.standard_normal((3, 1, tokens, HEADS, DIM), np.float32)

    def work(self, client):
        """Until the server is killed."""
        acts = {self.step: 10, self.truncate: 1, self.sync: 4, self.fork: 1, self.delete: 0.3}
        acts[self.update] = 1
        with contextlib.suppress(attnd.UnavailableError):
            while True:
                if not self.twins:
                    self.twins.append(
                        Twin(client.create_session(LAYERS, labels=LABELS), [len(LAYERS) * (EMPTY,)])
                    )
                twin = self.chance.choice(self.twins)
                (act,) = self.chance.choices(list(acts), acts.values())
                longest = max(x.length for x in twin.states[-1])
                if len(self.twins) > MOST_SESSIONS or longest > MOST_TOKENS:
                    act = self.delete
                twin.in_doubt = True
                act(twin)
                twin.in_doubt = False
                self.counts[act.__name__] += 1

    def note(self, twin, layer, history):
        now = twin.states[-1]
        twin.states.append((*now[:layer], history, *now[layer + 1 :]))

    def step(self, twin):
        layer, replace = self.chance.randrange(len(LAYERS)), self.chance.random() < 0.3
        q, k, v = self.qkv(self.chance.choice([1, 20, 70]))
        self.note(twin, layer, history := twin.states[-1][layer].stepped(k, v, replace))
        out = twin.session.step(layer, *taken(layer, q, k, v), replace=replace).out
        assert is_right(history, layer, q, out), "a wrong result"

    def truncate(self, twin):
        history = twin.states[-1][FULL]
        self.note(twin, FULL, history.truncated(length := self.chance.randint(0, history.length)))
        twin.session.truncate(length, [FULL])

    def update(self, twin):
        twin.notes.append(self.chance.randbytes(16))
        twin.session.set_client_state(twin.notes[-1])

    def sync(self, twin):
        twin.session.sync()
        twin.states, twin.notes, twin.must_survive = twin.states[-1:], twin.notes[-1:], True

    def fork(self, twin):
        self.twins.append(Twin(twin.session.fork(), twin.states[-1:], notes=twin.notes[-1:]))

    def delete(self, twin):
        twin.must_survive = False
        twin.session.delete()
        self.twins = [x for x in self.twins if x is not twin]
        self.deleted.add(twin.session.id)

    def recover(self, client, alive):
        assert not alive & self.deleted, "a deleted session came back"
        assert all(x.session.id in alive for x in self.twins if x.must_survive), "a sync was lost"
        self.twins = [x for x in self.twins if x.session.id in alive]
        for twin in self.twins:
            resumed = client.resume_session(twin.session.id)
            note = resumed.info().client_state
            assert note in twin.notes, "a client_state from before the last sync"
            self.counts["client_state went back"] += note != twin.notes[-1]
            if not twin.in_doubt:
                self.try_old_handle(twin, note)
            twin.session, twin.in_doubt, twin.notes = resumed, False, [note]
            state = self.state_of(twin.session, twin.states)
            assert state, "a session is in no state that it has had since its last sync"
            self.counts["went back" if state is not twin.states[-1] else "lost nothing"] += 1
            twin.states, twin.must_survive = [state], True

    def try_old_handle(self, twin, note):
        if not (history := twin.states[-1][FULL]).length:
            return
        for _ in range(500):  # Its channel has to connect again.
            try:
                out = twin.session.attend(FULL, q := self.qkv(1)[0]).out
            except attnd.FailedPreconditionError:
                self.counts["old handle refused"] += 1
            except attnd.UnavailableError:
                time.sleep(0.02)
                continue
            else:
                assert is_right(history, FULL, q, out), "a call built on what was lost"
                assert note == twin.notes[-1], "a client_state was lost with no error"
            return
        raise AssertionError("an old client never connected again")

    def state_of(self, session, states):
        """The nearest, or None if that is wrong. Two that differ in one token may both pass."""
        layers, probes = session.info().layers, []
        steps = [(layer, False) for layer in range(len(LAYERS))]
        if layers[RECURRENT].previous_start:  # It keeps a second state.
            steps.append((RECURRENT, True))
        for layer, replace in steps:
            q, k, v = self.qkv(20)
            with session.fork() as fork:
                out = fork.step(layer, *taken(layer, q, k, v), replace=replace).out
            probes.append((layer, (k, v, replace), q, out))

        def errors(state):
            return [error(state[n].stepped(*step), n, q, out) for n, step, q, out in probes]

        def bounds(layers):
            return [(x.previous_start, x.length) for x in layers]

        alike = [(x, errors(x)) for x in reversed(states) if bounds(x) == bounds(layers)]
        nearest, its_errors = min(alike, key=lambda x: sum(x[1]), default=(None, []))
        return nearest if all(x <= 1 for x in its_errors) else None


def run(kills, seed=0, device="cpu"):
    chance, counts = random.Random(seed), collections.Counter()
    users = [User(chance.getrandbits(32), counts) for _ in range(USERS)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(USERS) as threads:
        flags = ("--state-dir", f"{folder}/state", "--host-cache-bytes", "512KiB")
        address, last = f"unix:{folder}/socket", None
        while True:
            started = time.monotonic()
            with launch(*flags, device=device, pool="512KiB", listen=address) as (server, _):
                start_seconds = time.monotonic() - started
                client = attnd.connect(address, retry=0, path="inline")
                alive = {x.id for x in client.list_sessions(labels=LABELS)}
                for user in users:
                    user.recover(client, alive)
                if last is not None:
                    last.close()
                if counts["kills"] >= kills:
                    for session_id in alive:
                        client.resume_session(session_id).export(io.BytesIO())
                        client.resume_session(session_id).delete()
                    client.close()
                    return counts
                working = [threads.submit(user.work, client) for user in users]
                # Now and then it lasts until idle sessions' checkpoints fall due.
                time.sleep(chance.uniform(3, 4) if chance.random() < 0.03 else chance.random() / 2)
                server.kill()
                for future in working:
                    future.result()
            counts["kills"] += 1
            last = client
            if chance.random() < 0.3:
                command = [BIN / "attnd", "--listen", address, "--metrics", "off", *flags]
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                with subprocess.Popen([*command, "--device", device], **quiet) as starting:
                    time.sleep(chance.uniform(0.5, 1) * start_seconds)
                    starting.kill()
                counts["kills during a start"] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200, help="under load")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for event, count in sorted(run(options.kills, options.seed, options.device).items()):
        print(f"{count:9} {event}")
    print("passed")


if __name__ == "__main__":
    sys.exit(main())
