"""Draws each softmax operator's attention weights, as a running server computes them.

With one-hot values, a query's output is its row of weights. docs/operators.md has these pictures:

    python examples/patterns.py docs/patterns
"""

from __future__ import annotations

import argparse
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import attnd

KEYS = 96
DIM = 16
ZOOM = 3  # Pixels on each side of a weight.
UNSEEN, FAINT, STRONG = (255, 255, 255), (222, 235, 247), (8, 64, 140)


def patterns() -> dict[str, tuple[attnd.Operator, int, dict[str, Any]]]:
    """Each picture's operator, its number of queries, and its other inputs."""
    row, column = np.indices((1, 12, 12))[1:]
    block_map = (abs(row - column) <= 1) | (column % 5 == 0)
    sizes = np.array([8, 8, 5] * 4, np.int32)
    frames = attnd.Hierarchical(
        keep_ratio=0.3, block_size=4, frame_tokens=12, keep_frames=3, sink_frames=1, near_frames=1
    )
    tiles = attnd.SlidingTile(tile_tokens=4, grid=[4, 5], windows=[[3, 3]], text_tokens=8)
    return {
        "dense": (attnd.Dense(causal=True, window=32, sink_tokens=4), KEYS, {}),
        "neighborhood": (attnd.Neighborhood(grid=[8, 12], size=[3, 5]), KEYS, {}),
        "sliding_tile": (tiles, KEYS, {}),
        "block_sparse": (
            attnd.BlockSparse(block_size=8),
            KEYS,
            {"block_map": block_map, "block_sizes": sizes},
        ),
        "hierarchical": (frames, 24, {}),
        "video_sparse": (attnd.VideoSparse(top_k=3, block_size=8), KEYS, {}),
        "moba": (attnd.Moba(chunk_tokens=12, top_k=2), KEYS, {}),
    }


def weights(client: attnd.Client, name: str) -> NDArray[np.float32]:
    """[queries, keys]. Queries and keys are small, so that no weight is too faint to see."""
    op, queries, inputs = patterns()[name]
    random = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
    q, k = (0.5 * random.randn(1, n, 1, DIM).astype(np.float32) for n in (queries, KEYS))
    v = np.eye(KEYS, dtype=np.float32)[None, :, None]
    return np.asarray(client.forward(op, q, k, v, **inputs).out[0, :, 0], np.float32)


def picture(matrix: NDArray[np.float32]) -> NDArray[np.uint8]:
    """A shade for each weight, against the greatest of its row, and zero for a key not seen."""
    shades = np.ceil(254 * (matrix / matrix.max(axis=1, keepdims=True))).astype(np.uint8)
    return np.pad(shades.repeat(ZOOM, axis=0).repeat(ZOOM, axis=1), 1, constant_values=255)


def png(shades: NDArray[np.uint8]) -> bytes:
    palette = np.array([UNSEEN, *np.linspace(FAINT, STRONG, 254), (140, 140, 140)], np.uint8)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", shades.shape[1], shades.shape[0], 8, 3, 0, 0, 0),
        b"PLTE": palette.tobytes(),
        b"IDAT": zlib.compress(np.pad(shades, ((0, 0), (1, 0))).tobytes(), 9),  # Rows unfiltered.
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws each softmax operator's weights.")
    parser.add_argument("folder", type=Path, help="where to write NAME.png")
    parser.add_argument("--address", help="by default $ATTND_ADDRESS, or else 127.0.0.1:8471")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    with attnd.connect(args.address) as client:
        for name in patterns():
            (args.folder / f"{name}.png").write_bytes(png(picture(weights(client, name))))


if __name__ == "__main__":
    main()
