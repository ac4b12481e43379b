"""Times attnd's CPU softmax beside PyTorch's, in float32, and prints a Markdown table."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import peers
from cpu_table import compare
from torch.nn.attention import SDPBackend

MUST = 0.7
# As in rows.cc: the head-major shapes of q and of k, and whether the row is causal.
ROWS = {
    "dense-fp32": ((1, 4, 1024, 128), (1, 4, 4096, 128), False),
    "dense-causal-fp32": ((1, 8, 2048, 64), (1, 2, 2048, 64), True),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/release/bin/attnd_bench"))
    args = parser.parse_args()
    calls = {
        name + "-backward" * backward: peers.sdpa(
            SDPBackend.FLASH_ATTENTION, *row, backward=backward, device="cpu"
        )
        for name, row in ROWS.items()
        for backward in (False, True)
    }
    return 0 if compare(args.program, calls, MUST) else 1


if __name__ == "__main__":
    sys.exit(main())
