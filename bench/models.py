"""Times dense attention at the shapes of real models, beside the fastest of PyTorch's backends.

attnd's times include the host's planning, and the peers' do not. It fails unless every row is at
least 0.9 times as fast as its peer or within 10 microseconds of it, and their geometric mean is at
least 1.05. With --portable the peer is FlashAttention-2, or the memory-efficient backend where that
refuses, and every row must reach 0.6.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import peers
import torch
from peers import BACKENDS
from timers import REST_SECONDS, Ours


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    queries: int
    keys: int
    heads: tuple[int, int]  # Of queries, and of keys and values.
    dims: tuple[int, int]  # Of queries and keys, and of values.
    causal: bool = False
    dtype: str = "bfloat16"

    def row(self, call: str) -> str:
        """Its name for attnd_bench."""
        sizes = self.batch, self.queries, self.keys, *self.heads, *self.dims
        return ":".join([call, "causal" if self.causal else "full", self.dtype, *map(str, sizes)])

    def describe(self) -> str:
        def pair(sizes: tuple[int, int], between: str) -> str:
            return between.join(f"{size:,}" for size in dict.fromkeys(sizes))

        words = [
            f"{self.batch} × {pair((self.queries, self.keys), ' × ')}",
            f"{pair(self.heads, '/')} × {pair(self.dims, '/')}",
        ]
        return ", ".join(
            words + ["causal"] * self.causal + [self.dtype] * (self.dtype != "bfloat16")
        )


STATELESS = [
    Shape("Llama 1B", 4, 4096, 4096, (32, 8), (64, 64), causal=True),
    Shape("Phi-3", 2, 4096, 4096, (32, 32), (96, 96), causal=True),
    Shape("Qwen-VL's encoder", 4, 4096, 4096, (16, 16), (80, 80)),
    Shape("DiT-XL", 32, 1024, 1024, (16, 16), (72, 72), dtype="float16"),
    Shape("Stable Diffusion", 4, 4096, 4096, (8, 8), (40, 40), dtype="float16"),
    Shape("MiniLM", 128, 256, 256, (12, 12), (32, 32), dtype="float16"),
    Shape("DeepSeek", 1, 4096, 4096, (32, 32), (192, 128), causal=True),
    Shape("Gemma", 2, 4096, 4096, (16, 8), (256, 256), causal=True),
    Shape("ViT-B", 256, 197, 197, (12, 12), (64, 64)),
    Shape("Llama 8B, short prompts", 64, 512, 512, (32, 8), (128, 128), causal=True),
    Shape("Llama 8B, one prompt", 1, 1024, 1024, (32, 8), (128, 128), causal=True),
    Shape("Flux", 1, 4608, 4608, (24, 24), (128, 128)),
    Shape("Wan's cross-attention", 1, 32760, 512, (12, 12), (128, 128)),
    Shape("Self Forcing", 1, 4680, 32760, (12, 12), (128, 128)),
    Shape("GPT-2", 8, 1024, 1024, (12, 12), (64, 64), causal=True, dtype="float32"),
]
DECODE = [
    Shape("Llama 8B", 1, 1, 2048, (32, 8), (128, 128), causal=True),
    Shape("Llama 8B", 1, 1, 16384, (32, 8), (128, 128), causal=True),
    Shape("Llama 8B", 8, 1, 4096, (32, 8), (128, 128), causal=True),
    Shape("Llama 8B", 256, 1, 512, (32, 8), (128, 128), causal=True),
    Shape("Qwen 7B", 4, 1, 32768, (28, 4), (128, 128), causal=True),
    Shape("gpt-oss", 32, 1, 8192, (64, 8), (64, 64), causal=True),
    Shape("Qwen3-Next", 16, 1, 8192, (16, 2), (256, 256), causal=True),
    Shape("Phi-3", 16, 1, 4096, (32, 32), (96, 96), causal=True),
    Shape("Llama 8B, 8 draft tokens", 16, 8, 8192, (32, 8), (128, 128), causal=True),
]


def rows() -> Iterator[tuple[Shape, str]]:
    for shape in STATELESS:
        yield shape, "forward"
        yield shape, "backward"
    for shape in DECODE:
        yield shape, "attend"


def peer_times(shape: Shape, call: str) -> dict[str, float]:
    """The milliseconds of each of PyTorch's backends that takes the shape."""
    q = shape.batch, shape.heads[0], shape.queries, shape.dims[0]
    k = shape.batch, shape.heads[1], shape.keys, shape.dims[0]
    # PyTorch's causal mask starts at the first key, so its decode goes without one.
    causal = shape.causal and call != "attend"
    times = {}
    for name, backend in BACKENDS.items():
        with suppress(RuntimeError):
            run = peers.sdpa(
                backend,
                q,
                k,
                causal,
                backward=call == "backward",
                dtype=getattr(torch, shape.dtype),
                value_dim=shape.dims[1],
            )
            time.sleep(REST_SECONDS)
            times[name] = peers.median_ms(run)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/attnd_bench"))
    parser.add_argument("--portable", action="store_true", help="time the portable path")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU, and PyTorch finds none")
    warnings.simplefilter("ignore")  # Each backend says why it refuses a shape.
    if args.portable:
        del BACKENDS["cuDNN"]

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(
        "| Model | Work | Call | attnd ms | Peer | Peer ms | Speed-up |",
        "| --- " * 7 + "|",
        sep="\n",
    )
    speed_ups, missed = [], 0
    with closing(Ours(args.program)) as ours:
        for shape, call in rows():
            time.sleep(REST_SECONDS)
            ms = ours.time(shape.row(call) + "-waited" + "-portable" * args.portable)
            times = peer_times(shape, call)
            peer = next(iter(times)) if args.portable else min(times, key=times.__getitem__)
            speed_ups.append(speed_up := times[peer] / ms)
            if args.portable:
                missed += speed_up < 0.6
            else:
                missed += speed_up < 0.9 and ms - times[peer] > 0.01
            work = f"{shape.name} | {shape.describe()} | {call}"
            print(
                f"| {work} | {ms:.3f} | {peer} | {times[peer]:.3f} | {speed_up:.2f} |", flush=True
            )
    mean = statistics.geometric_mean(speed_ups)
    print(
        f"\n{missed} of {len(speed_ups)} rows miss their target. The geometric mean is {mean:.2f}."
    )
    return int(missed > 0 or (mean < 1.05 and not args.portable))


if __name__ == "__main__":
    sys.exit(main())
