"""The operator and shape of one layer of a session."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from attnd import operators
from attnd._core import _arrays
from attnd.operators import Operator
from attnd.v1 import session_pb2

CacheType = Literal["int8"] | None


def cache_type(cache_dtype: CacheType) -> session_pb2.CacheType:
    if cache_dtype is None:
        return session_pb2.CACHE_TYPE_UNSPECIFIED
    if isinstance(cache_dtype, str) and cache_dtype == "int8":
        return session_pb2.CACHE_TYPE_INT8
    raise ValueError(f"cache_dtype is {cache_dtype!r}, but must be the string 'int8' or None.")


@dataclass(frozen=True)
class Layer:
    """`dtype` is float32, float16 or bfloat16: a name, a NumPy type or a PyTorch type.

    `kv_heads` defaults to `query_heads`, and `value_dim` to `key_dim`. A recurrent layer's v has
    `value_heads`, by default the larger of the other two counts. A softmax layer with a window
    keeps the keys that it takes to truncate `rollback_tokens`, even beyond its last step.

    With `cache_dtype="int8"` a softmax layer stores its keys and values in 8 bits. In a `latent`
    one each value is the first `value_dim` elements of its key, so steps bring k but no v.
    """

    op: Operator
    _: KW_ONLY
    dtype: _arrays.DType
    query_heads: int
    key_dim: int
    kv_heads: int | None = None
    value_dim: int | None = None
    value_heads: int | None = None
    rollback_tokens: int = 0
    cache_dtype: CacheType = None
    latent: bool = False

    def to_proto(self) -> session_pb2.LayerSpec:
        return session_pb2.LayerSpec(
            op=operators.encode(self.op),
            dtype=_arrays.data_type("The layer", self.dtype),
            query_heads=self.query_heads,
            kv_heads=self.kv_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            value_heads=self.value_heads,
            rollback_tokens=self.rollback_tokens,
            cache_dtype=cache_type(self.cache_dtype),
            latent=self.latent,
        )

    @staticmethod
    def from_proto(message: session_pb2.LayerSpec) -> Layer:
        return Layer(
            Operator.from_proto(message.op),
            dtype=_arrays.NAMES[message.dtype],
            query_heads=message.query_heads,
            kv_heads=message.kv_heads or message.query_heads,
            key_dim=message.key_dim,
            value_dim=message.value_dim or message.key_dim,
            value_heads=message.value_heads or None,
            rollback_tokens=message.rollback_tokens,
            cache_dtype="int8" if message.cache_dtype == session_pb2.CACHE_TYPE_INT8 else None,
            latent=message.latent,
        )
