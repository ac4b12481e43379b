"""Times a step through attnd beside the ways to take it in-process, and prints Markdown tables.

Each step starts from the model's own tensors, and ends with its result beside them.
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

import steps
import torch
from steps import DECODE, PREFILL, VIDEO, Load, LocalCache, Qkv, Step

import attnd

SWEEPS = [
    ("Decode, cached tokens", DECODE, "cached", [256, 1024, 4096, 16384, 65536, 262144, 1048576]),
    ("Video, cached tokens", VIDEO, "cached", [0, 4608, 27648, 110592, 442368]),
    ("Prefill, tokens", PREFILL, "tokens", [512, 2048, 8192, 32768]),
]
COLUMNS = [
    "GPU: in-process",
    "offloaded",
    "embedded",
    "server",
    "by gRPC",
    "CPU: in-process",
    "server",
    "by gRPC",
]
# Beyond these a side takes seconds, and has long since lost.
MOST_CPU_MULTIPLY_ADDS = 2e9
MOST_OFFLOADED_TOKENS = 300_000


def median_ms(step: Step, seconds: float) -> float:
    def finished() -> None:
        step()
        torch.cuda.synchronize()

    return steps.median_ms(finished, seconds)


def in_process_ms(load: Load, device: str, seconds: float, *, offloaded: bool) -> float | None:
    work = 2 * load.tokens * (load.cached + load.tokens) * load.heads * load.dim
    if device == "cpu" and work > MOST_CPU_MULTIPLY_ADDS:
        return None
    if offloaded and not 0 < load.cached <= MOST_OFFLOADED_TOKENS:
        return None
    cache, qkv = LocalCache(load, device, offloaded=offloaded), load.random(device)
    return median_ms(lambda: cache.step(*qkv), seconds)


def time_sides(clients: list[attnd.Client], load: Load, seconds: float) -> list[float | None]:
    """In the order of COLUMNS. The clients are embedded, on the server's host, and held to gRPC."""
    embedded, near, far = clients
    on_gpu, on_cpu = load.random("cuda"), load.random("cpu")

    def attnd_ms(session: attnd.Session, qkv: Qkv) -> float:
        return median_ms(steps.attnd_step(session, qkv), seconds)

    with steps.filled_session(embedded, load, "cuda") as session:
        embedded_ms = attnd_ms(session, on_gpu)
    with steps.filled_session(near, load, "cuda") as session:
        near_gpu, near_cpu = attnd_ms(session, on_gpu), attnd_ms(session, on_cpu)
        resumed = far.resume_session(session.id)
        far_gpu, far_cpu = attnd_ms(resumed, on_gpu), attnd_ms(resumed, on_cpu)
    return [
        in_process_ms(load, "cuda", seconds, offloaded=False),
        in_process_ms(load, "cuda", seconds, offloaded=True),
        embedded_ms,
        near_gpu,
        far_gpu,
        in_process_ms(load, "cpu", seconds, offloaded=False),
        near_cpu,
        far_cpu,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=Path("build/release/bin"), help="attnd's folder"
    )
    parser.add_argument("--seconds", type=float, default=0.3, help="of each timing")
    options = parser.parse_args()
    steps.use_library_beside(options.bin)
    with (
        steps.launch(options.bin, "--pool-bytes", "8GiB") as (_, address),
        attnd.embed(device="cuda") as embedded,
        attnd.connect(address) as near,
        attnd.connect(address, path="striped") as far,
    ):
        for title, load, field, sizes in SWEEPS:
            print(f"\n| {title} | {' | '.join(COLUMNS)} |\n" + "| --- " * (len(COLUMNS) + 1) + "|")
            for size in sizes:
                sized = dataclasses.replace(load, **{field: size})  # type: ignore[arg-type]
                times = time_sides([embedded, near, far], sized, options.seconds)
                cells = ("" if ms is None else f"{float(f'{ms:.3g}'):,g}" for ms in times)
                print(f"| {size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
