"""Wears at a server of its own with clients that are killed, cancel, race and send bad requests.

    python tests/python/soak.py --minutes 10

In the last quarter of the run the server is also sent SIGHUP now and then, and started again. It
fails on a wrong result, on a lost session, on growth in the server's resident memory before that
quarter, or if a page or buffer is still held once the clients are gone. It needs Linux and NumPy.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import attnd
from servers import launch

TTL_SECONDS = 20
POOL, HOST_CACHE = "8MiB", "8MiB"  # The sessions need more, so they use every tier.
MEAN_SECONDS_BETWEEN_KILLS = 2
SECONDS_BETWEEN_HANGUPS = 10
SHARE_WITH_HANGUPS = 0.25
ALLOWED_GROWTH = 0.05


def resident_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024


class Server(contextlib.ExitStack):
    def __init__(self, device):
        super().__init__()
        self.device, self.address, self.hangups = device, "127.0.0.1:0", 0
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.flags = ["--state-dir", folder, "--host-cache-bytes", HOST_CACHE]
        self.flags += [f"--session-ttl={TTL_SECONDS}s", f"--unclaimed-ttl={TTL_SECONDS}s"]
        self.start()

    def start(self):
        started = launch(*self.flags, device=self.device, pool=POOL, listen=self.address)
        self.process, self.address = self.enter_context(started)

    def hang_up(self):
        self.process.send_signal(signal.SIGHUP)
        if self.process.wait() == 0:
            self.hangups += 1
            self.start()


def wear(server, log, options):
    """Gives the server's resident memory in each second, the kills, and what else went wrong."""
    chance, memory, kills = random.Random(options.seed), [], 0

    def start():
        program = Path(__file__).with_name("soak_client.py")
        arguments = map(str, [server.address, options.clients, TTL_SECONDS, chance.getrandbits(32)])
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        return subprocess.Popen([sys.executable, program, *arguments], stdout=log, env=environment)

    workers = []
    try:
        workers.extend(start() for _ in range(options.processes))
        end = time.monotonic() + 60 * options.minutes
        next_hangup = end - 60 * options.minutes * SHARE_WITH_HANGUPS
        while time.monotonic() < end:
            time.sleep(1)
            if time.monotonic() > next_hangup:
                server.hang_up()
                next_hangup = time.monotonic() + SECONDS_BETWEEN_HANGUPS
            if any(process.poll() is not None for process in (server.process, *workers)):
                return memory, kills, ["A process ended by itself. Its stderr says why."]
            if not server.hangups:
                memory.append(resident_mib(server.process))
            if chance.random() < 1 / MEAN_SECONDS_BETWEEN_KILLS:
                victim = workers.pop(chance.randrange(len(workers)))
                victim.kill()
                victim.wait()
                workers.append(start())
                kills += 1
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return memory, kills, []


def check_memory(memory):
    every = max(1, len(memory) // 20)
    print(f"resident MiB, every {every} s:", *(f"{x:.0f}" for x in memory[::every]))
    if not (third := len(memory) // 3):
        return ["The run was too short to judge memory."]
    middle, last = (statistics.median(x) for x in (memory[third:-third], memory[-third:]))
    print(f"median resident MiB: {middle:.1f} in the middle third, {last:.1f} in the last")
    return ["Resident memory grew."] if last > middle * (1 + ALLOWED_GROWTH) else []


def check_that_all_is_freed(address):
    with attnd.connect(address) as client:
        end = time.monotonic() + 6 * TTL_SECONDS
        while True:
            info = client.info()
            held = {
                "sessions": info.sessions,
                "pool bytes": info.pool_bytes - info.pool_free_bytes,
                "parked bytes": info.host_cache_used_bytes + info.state_used_bytes,
                "buffers": info.buffers,
                "buffer bytes": info.host_buffer_bytes + info.device_buffer_bytes,
            }
            if not any(held.values()) or time.monotonic() > end:
                break
            time.sleep(0.5)
    print("held at the end:", held)
    return ["Something was never freed."] if any(held.values()) else []


def check_results(log):
    log.seek(0)
    counts = collections.Counter(json.loads(line) for line in log)
    for event, count in sorted(counts.items()):
        print(f"{count:9} {event}")
    wrong = sum(count for event, count in counts.items() if event.startswith("WRONG"))
    print("wrong results:", wrong)
    if not counts["append"] or not counts["two writers"]:
        return ["No step, or no race, was checked."]
    return ["Results were wrong."] if wrong else []


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--clients", type=int, default=4, help="in each process")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup the server would ignore it too.

    with tempfile.TemporaryFile("a+") as log, Server(options.device) as server:
        memory, kills, faults = wear(server, log, options)
        clients = options.processes * options.clients
        print(f"{clients} clients; {kills} processes killed; {server.hangups} restarts by SIGHUP")
        faults += check_results(log) + check_memory(memory)
        if server.process.poll() is None:
            faults += check_that_all_is_freed(server.address)
    if server.process.returncode:
        faults.append(f"The server exited with {server.process.returncode}.")
    print(*(f"FAILED: {fault}" for fault in faults), "" if faults else "passed", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
