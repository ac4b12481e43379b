"""What a user would write in attnd's place: grpcio and PyTorch, with raw bytes on one stream."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import queue
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import grpc
import torch
from steps import Load, LocalCache, Step

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.max_frame_size", 2**24 - 1),
    ("grpc.http2.lookahead_bytes", 8 << 20),
]


def _to_bytes(x: torch.Tensor) -> memoryview:
    return x.contiguous().cpu().view(torch.uint8).numpy().data


def _from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.bfloat16)


def _attend(requests: Iterator[bytes], _context: object) -> Iterator[bytes]:
    """The first message describes the load, and each of the others is a step's q, k and v."""
    load = Load(**json.loads(next(requests)))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cache = LocalCache(load, device)
    shapes = load.shapes()
    sizes = [math.prod(shape) for shape in shapes]
    staged = torch.empty(sum(sizes), dtype=torch.bfloat16, device=device)
    q, k, v = map(torch.Tensor.view, staged.split(sizes), shapes)
    for request in requests:
        staged.copy_(_from_bytes(request))
        yield bytes(_to_bytes(cache.step(q, k, v)))


def serve(parent: Connection) -> None:
    """Sends its parent its address, and serves until it is ended."""
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    handlers: Any = {"Attend": grpc.stream_stream_rpc_method_handler(_attend)}
    server = grpc.server(
        ThreadPoolExecutor(64),
        [grpc.method_handlers_generic_handler("Peer", handlers)],
        options=_OPTIONS,
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(f"127.0.0.1:{port}")
    server.wait_for_termination()


@contextlib.contextmanager
def baseline_step(address: str, load: Load) -> Iterator[tuple[Step, str]]:
    """Yields what takes a step, and its path. In the peer's favour, its request is made once."""
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    qkv = load.random("cpu")
    request = b"".join(map(_to_bytes, qkv))
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    requests.put(json.dumps(dataclasses.asdict(load)).encode())
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        attend: Any = channel.stream_stream("/Peer/Attend")
        replies = attend(iter(requests.get, None))

        def step() -> torch.Tensor:
            requests.put(request)
            return _from_bytes(next(replies)).view(qkv[0].shape)

        try:
            yield step, "inline"
        finally:
            requests.put(None)
