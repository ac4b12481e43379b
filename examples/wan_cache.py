"""Generates a video with a pipeline's own cache, and again with the cache in the server.

The pipeline is a stand-in with random weights. A real one takes the same `with WanCache(...)`.
"""

import argparse
import dataclasses
import sys

import torch

import attnd
from attnd.wan import WanCache
from wan_model import Config, Pipeline

FULL_SIZE = Config(heads=12, head_dim=128, rows=32, columns=48)
MODES = ("self-forcing", "rolling", "light-forcing", "long")


def configure(size: Config, mode: str, chunks: int) -> Config:
    sparse = {
        "sparsity_list": [0.0] + [0.75] * (chunks - 1),
        "frame_seq": size.rows * size.columns,
        "BLKQ": 64,
        "BLKK": 64,
        "keep_sink": 1,
    }
    if mode == "light-forcing":
        return dataclasses.replace(size, sparse_config=sparse | {"keep_frames": 6, "keep_near": 2})
    rolling = dataclasses.replace(size, local_attn_size=12, sink_size=1)
    if mode == "long":
        sparse |= {"keep_frames": 3, "keep_near": 1}
        return dataclasses.replace(rolling, long_video_gen=True, sparse_config=sparse)
    return rolling if mode == "rolling" else size


def run(client: attnd.Client, mode: str, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    config = configure(FULL_SIZE if args.full else Config(), mode, args.chunks)
    pipeline = Pipeline(config).to(args.device, getattr(torch, args.dtype))
    frames, dim = args.chunks * config.chunk_frames, config.heads * config.head_dim
    noise = torch.randn(1, frames, config.rows, config.columns, dim).to(next(pipeline.parameters()))

    local = pipeline.inference(noise).float()
    with WanCache(client, pipeline) as cache:
        served = pipeline.inference(noise).float()
        held = pipeline.kv_cache1.sessions[0].info().pool_bytes

    error = (served - local).norm() / local.norm()
    print(
        f"{mode}: {frames} frames differ by {error:.1e} (relative RMS). The server held "
        f"{held / 1e6:.1f} MB, and took {cache.paths.total()} steps by {', '.join(cache.paths)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="default: $ATTND_ADDRESS, or 127.0.0.1:8471")
    parser.add_argument("--mode", choices=MODES, help="default: each in turn")
    parser.add_argument("--chunks", type=int, default=7, help="of 3 frames each (default: 7)")
    parser.add_argument("--full", action="store_true", help="the real size of heads and frames")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="the model's")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    args = parser.parse_args()
    if args.chunks < 1:
        parser.error("--chunks must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU")

    try:
        with attnd.connect(args.address) as client:
            for mode in [args.mode] if args.mode else MODES:
                run(client, mode, args)
    except attnd.AttndError as problem:
        sys.exit(str(problem))


if __name__ == "__main__":
    main()
