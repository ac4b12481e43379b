"""The client of attnd, a server that holds attention state and computes attention.

    with attnd.connect() as client:
        out = client.forward(attnd.Dense(causal=True), q, k, v).out

Tensors are NumPy arrays or PyTorch tensors, laid out as [batch, tokens, heads, dim].
`attnd.transformers` keeps a Hugging Face model's cache in the server.
"""

from attnd.client import Client, connect
from attnd.errors import (
    AttndError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from attnd.info import LayerInfo, Limits, ServerInfo, SessionInfo
from attnd.layer import Layer
from attnd.operators import BlockSparse, Dense, Hierarchical, Neighborhood, Operator, SlidingTile
from attnd.result import Result
from attnd.session import Batch, Session
from attnd.times import StageTimes, format_times

__all__ = [
    "AttndError",
    "Batch",
    "BlockSparse",
    "Client",
    "Dense",
    "FailedPreconditionError",
    "Hierarchical",
    "InvalidArgumentError",
    "Layer",
    "LayerInfo",
    "Limits",
    "Neighborhood",
    "NotFoundError",
    "Operator",
    "ResourceExhaustedError",
    "Result",
    "ServerInfo",
    "Session",
    "SessionInfo",
    "SlidingTile",
    "StageTimes",
    "UnavailableError",
    "connect",
    "format_times",
]
