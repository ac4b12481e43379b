"""The attention of Light Forcing's chunked video generation, on random tensors.

Each chunk of 3 frames passes through every layer several times as it is denoised. The first pass
appends its keys and values, and each later one replaces them, so the last is what later chunks see.
The sizes default to the real model's on a GPU server, and to smaller ones on a CPU server.
"""

import argparse
import dataclasses
import math
import sys
import time

import torch

import attnd

CHUNK_FRAMES = 3
HEAD_DIM = 128
BASE_RATIO, MEAN_RATIO = 0.02, 0.12
TOLERANCE = 1e-2


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int = 30
    heads: int = 12
    frame_tokens: int = 1536
    passes: int = 5
    chunks: int = 7


CPU_SIZE = Size(layers=2, heads=4, frame_tokens=256)


def keep_ratios(chunks: int) -> list[float]:
    """The first chunk is dense. Then one that ends at frame f keeps BASE_RATIO + b / sqrt(f).

    A chunk's cost grows with f, so b makes the mean ratio, weighted by f, MEAN_RATIO.
    """
    frames = [CHUNK_FRAMES * n for n in range(2, chunks + 1)]
    b = (MEAN_RATIO - BASE_RATIO) * sum(frames) / (sum(map(math.sqrt, frames)) or 1)
    return [1.0] + [BASE_RATIO + b / math.sqrt(f) for f in frames]


def run(client: attnd.Client, size: Size, check: bool) -> None:
    tokens = CHUNK_FRAMES * size.frame_tokens
    op = attnd.Hierarchical(
        keep_ratio=1.0, frame_tokens=size.frame_tokens, keep_frames=6, sink_frames=1, near_frames=2
    )
    spec = attnd.Layer(op, dtype=torch.bfloat16, query_heads=size.heads, key_dim=HEAD_DIM)

    # Noise is drawn once. Step n takes the tokens from n on, so no two steps are alike.
    chunk_steps = size.passes * size.layers
    shape = (3, 1, tokens + size.chunks * chunk_steps, size.heads, HEAD_DIM)
    # Where the server can share them, no step copies these: only references travel.
    device = "cuda" if client.path == "cuda_ipc" else "cpu"
    noise = client.empty(shape, torch.bfloat16, device=device)
    out = client.empty((1, tokens, size.heads, HEAD_DIM), torch.bfloat16, device=device)
    noise.copy_(torch.randn(shape, generator=torch.Generator().manual_seed(0)))

    times: list[attnd.StageTimes] = []
    keys, values = [], []  # What the last layer keeps of each chunk.
    with client.create_session([spec] * size.layers) as session:
        started = time.perf_counter()
        for chunk, ratio in enumerate(keep_ratios(size.chunks), start=1):
            op = dataclasses.replace(op, keep_ratio=ratio)
            for denoising_pass in range(size.passes):
                for layer in range(size.layers):
                    q, k, v = noise.narrow(2, len(times), tokens)
                    result = session.step(
                        layer, q, k, v, op=op, into=out, replace=denoising_pass > 0
                    )
                    times.append(result.times)
            keys.append(k)
            values.append(v)
            kernel = sum(t.kernel for t in times[-chunk_steps:]) / chunk_steps
            print(
                f"chunk {chunk}/{size.chunks}: {chunk * tokens:6} keys, ratio {ratio:.3f}, "
                f"kernel {1e3 * kernel:.3f} ms a step, {time.perf_counter() - started:.1f} s",
                flush=True,
            )
        seconds = time.perf_counter() - started
        held = session.info().pool_bytes

    print(f"\n{len(times)} steps in {seconds:.1f} s: {len(times) / seconds:.1f} steps/s")
    print(f"A step's tensors were {4 * q.nbytes / 1e6:.1f} MB, and its path was {result.path}.")
    print(f"The server held {held / 1e6:.1f} MB.\n")
    print(attnd.format_times(times))
    if check:
        compare(result.out, client.forward(op, q, torch.cat(keys, 1), torch.cat(values, 1)).out)


def compare(stepped: torch.Tensor, stateless: torch.Tensor) -> None:
    error = float((stepped.float() - stateless.float()).norm() / stateless.float().norm())
    print(f"\nThe last step differs from a stateless call by {error:.1e} (relative RMS).")
    if not error <= TOLERANCE:
        sys.exit(f"That is over the tolerance of {TOLERANCE}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="default: $ATTND_ADDRESS, or 127.0.0.1:8471")
    parser.add_argument("--path", choices=attnd.PATHS, help="the fastest one to take")
    parser.add_argument("--check", action="store_true", help="compare with a stateless call")
    for name, full in vars(Size()).items():
        default = f"default: {full} on a GPU, {getattr(CPU_SIZE, name)} on a CPU"
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help=default)
    args = parser.parse_args()
    given = {name: n for name in vars(Size()) if (n := getattr(args, name)) is not None}
    if any(n < 1 for n in given.values()):
        parser.error("sizes must be at least 1")

    try:
        with attnd.connect(args.address, path=args.path) as client:
            server = client.info()
            size = dataclasses.replace(CPU_SIZE if server.device == "cpu" else Size(), **given)
            print(f"{size} on {server.device} ({server.device_name})")
            run(client, size, args.check)
    except attnd.AttndError as problem:
        sys.exit(str(problem))


if __name__ == "__main__":
    main()
