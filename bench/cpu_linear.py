"""Times attnd's CPU scan beside the C code of fast-attn-kernels, and prints a Markdown table.

Both run causal linear attention in float32 on the same cores.
"""

from __future__ import annotations

import argparse
import ctypes
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from cpu_table import compare
from numpy.typing import NDArray

BATCH, HEADS, TOKENS, DIM = 1, 16, 8192, 64  # As the row linear-fp32 of scan_rows.cc.
CHUNK = 64
MUST = 2


def peer_calls(library: ctypes.CDLL) -> dict[str, Callable[[], object]]:
    """Forward comes first: backward reads the states that it saves."""
    chunks, shape = TOKENS // CHUNK, (BATCH, HEADS, TOKENS, DIM)
    random = np.random.default_rng(0)
    q, k, v, d_out = (random.standard_normal(shape, np.float32) for _ in range(4))
    out, d_q, d_k, d_v = (np.ones(shape, np.float32) for _ in range(4))
    states = np.ones((BATCH, HEADS, chunks, DIM, DIM), np.float32)
    normalisers = np.ones((BATCH, HEADS, chunks, DIM), np.float32)
    sizes = [ctypes.c_long(size) for size in (*shape, DIM, CHUNK, chunks)]

    def call(name: str, *arrays: NDArray[np.float32]) -> Callable[[], object]:
        return lambda: library[name](*(array.ctypes for array in arrays), *sizes)

    return {
        "linear-fp32": call("linear_attention_forward", q, k, v, out, states, normalisers),
        "linear-fp32-backward": call(
            "linear_attention_backward", q, k, v, d_out, states, normalisers, d_q, d_k, d_v
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="attns/linear_attn.c of fast-attn-kernels")
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/attnd_bench"))
    parser.add_argument("--cflags", default="-O3", help="for the peer; its own are the default")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "peer.so")
        flags = [*shlex.split(args.cflags), "-fopenmp", "-shared", "-fPIC"]
        if subprocess.run(["cc", *flags, args.source, "-o", built, "-lm"]).returncode:
            parser.error(f"cannot compile {args.source}")
        calls = peer_calls(ctypes.CDLL(str(built)))

    return 0 if compare(args.program, calls, MUST) else 1


if __name__ == "__main__":
    sys.exit(main())
