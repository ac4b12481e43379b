"""The client of attnd, a server that holds attention state and computes attention.

    with attnd.connect() as client:
        out = client.forward(attnd.Dense(causal=True), q, k, v).out

Tensors are NumPy arrays or PyTorch tensors, laid out as [batch, tokens, heads, dim].
`attnd.connect("embedded")` runs the same calls in this process, with no server.
`attnd.aio` is this client for asyncio, and `attnd.compat` has other packages' attention functions.
`attnd.transformers` and `attnd.wan` keep a model's cache in the server, `attnd.diffusers` moves a
pipeline's attention there, and `attnd.split` spreads a session over several servers.
"""

from attnd import aio
from attnd._core._deadline import timeout
from attnd.buffer import Buffer, BufferTensor
from attnd.client import Client, connect, embed
from attnd.errors import (
    AttndError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
)
from attnd.info import LayerInfo, Limits, Load, Owner, ServerInfo, SessionInfo
from attnd.layer import Layer
from attnd.operators import (
    BlockSparse,
    DeltaRule,
    Dense,
    GatedLinear,
    Hierarchical,
    Linear,
    Moba,
    Neighborhood,
    Operator,
    SlidingTile,
    VideoSparse,
)
from attnd.paths import PATHS, Path
from attnd.result import Gradients, Result
from attnd.session import Batch, Session
from attnd.times import StageTimes, format_times

__all__ = [
    "PATHS",
    "AttndError",
    "Batch",
    "BlockSparse",
    "Buffer",
    "BufferTensor",
    "Client",
    "DeltaRule",
    "Dense",
    "FailedPreconditionError",
    "GatedLinear",
    "Gradients",
    "Hierarchical",
    "InvalidArgumentError",
    "Layer",
    "LayerInfo",
    "Limits",
    "Linear",
    "Load",
    "Moba",
    "Neighborhood",
    "NotFoundError",
    "Operator",
    "Owner",
    "Path",
    "ResourceExhaustedError",
    "Result",
    "ServerInfo",
    "Session",
    "SessionInfo",
    "SlidingTile",
    "StageTimes",
    "UnauthenticatedError",
    "UnavailableError",
    "VideoSparse",
    "aio",
    "connect",
    "embed",
    "format_times",
    "timeout",
]
