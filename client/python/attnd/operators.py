"""Which attention to compute. The fields are those of proto/attnd/v1/operator.proto."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from attnd._core._pytorch import needs_autograd
from attnd.v1 import operator_pb2


@dataclass(frozen=True, kw_only=True)
class Operator:
    """The base of all operators. `scale` multiplies the scores, and defaults to 1 / sqrt(dim).

    `dropout` is the chance that a weight is zeroed, in a stateless call of Dense, Neighborhood,
    SlidingTile or BlockSparse. With `deterministic`, gradients have the same bits on every run.
    """

    kind: ClassVar[str]
    has_lse: ClassVar[bool] = True
    scale: float | None = None
    dropout: float = 0.0
    deterministic: bool = False

    def __post_init__(self) -> None:
        if needs_autograd(self._fields().values()):
            name = next(name for name, x in self._fields().items() if needs_autograd([x]))
            raise NotImplementedError(
                f"{name} requires a gradient, but an operator's fields are constants. Pass a "
                "number. To learn a scale, multiply q by it."
            )

    def _fields(self) -> dict[str, Any]:
        """As `vars`, which torch.compile can't always trace."""
        return {x.name: getattr(self, x.name) for x in fields(self)}

    def _parameters(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_proto(self) -> operator_pb2.Operator:
        try:
            parameters = self._parameters()
            common = {name: parameters.pop(name) for name in ("scale", "dropout", "deterministic")}
            common[self.kind] = parameters
            return operator_pb2.Operator(**common)
        except (TypeError, ValueError) as problem:
            raise ValueError(f"{self} has a field of the wrong type or size: {problem}") from None

    @staticmethod
    def from_proto(message: operator_pb2.Operator) -> Operator:
        kind = message.WhichOneof("kind")
        if kind not in KINDS:
            raise ValueError("The server uses an operator that this client lacks. Upgrade attnd.")
        parameters: dict[str, Any] = {
            field.name: tuple(value) if isinstance(value, Sequence) else value
            for field, value in getattr(message, kind).ListFields()
        }
        scale = message.scale if message.HasField("scale") else None
        return KINDS[kind](
            scale=scale, dropout=message.dropout, deterministic=message.deterministic, **parameters
        )


@dataclass(frozen=True, kw_only=True)
class Dense(Operator):
    """Every key, or with `window` the latest ones and the first `sink_tokens`.

    With `causal` the window ends at each query; without, all queries share the last one.
    With `softcap`, a scaled score s becomes softcap * tanh(s / softcap).
    """

    kind = "dense"
    causal: bool = False
    window: int = 0
    sink_tokens: int = 0
    softcap: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Neighborhood(Operator):
    """A window around each token of a raster-ordered `grid`, by default one axis.

    `size` (default 7) and `dilation` (default 1) have a value for each axis. At a border the window
    is cut off, as in Liger, or with `shift_borders` moved inward, as in NATTEN.
    """

    kind = "neighborhood"
    grid: Sequence[int] = ()
    size: Sequence[int] = ()
    dilation: Sequence[int] = ()
    shift_borders: bool = False


@dataclass(frozen=True, kw_only=True)
class BlockSparse(Operator):
    """The blocks that the call's `block_map` marks. Stateless and unpacked calls only."""

    kind = "block_sparse"
    block_size: int = 64


@dataclass(frozen=True, kw_only=True)
class Hierarchical(Operator):
    """Light Forcing: each block of queries picks past frames, then the best key blocks in them.

    It picks `keep_frames` frames, always with the first `sink_frames` and the last `near_frames`,
    and attends `keep_ratio` of all key blocks. With `window`, only that many of the latest keys
    exist, and the first `sink_tokens`.
    """

    kind = "hierarchical"
    keep_ratio: float
    block_size: int = 64
    frame_tokens: int = 1536
    keep_frames: int = 6
    sink_frames: int = 0
    near_frames: int = 0
    window: int = 0
    sink_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class VideoSparse(Operator):
    """FastVideo's VSA: attention among block means, times `gate`, plus the `top_k` blocks in full.

    Stateless calls only. It has no lse.
    """

    kind = "video_sparse"
    has_lse = False
    top_k: int
    block_size: int = 64


@dataclass(frozen=True, kw_only=True)
class SlidingTile(Operator):
    """FastVideo's STA: a video in tiles of `tile_tokens`, then `text_tokens` that every query sees.

    `grid` and each of `windows`, one for each head or one for all, count tiles on each axis.
    Stateless calls only.
    """

    kind = "sliding_tile"
    tile_tokens: int
    grid: Sequence[int]
    windows: Sequence[Sequence[int]]
    text_tokens: int = 0

    def _parameters(self) -> dict[str, Any]:
        return super()._parameters() | {"windows": [{"size": size} for size in self.windows]}


@dataclass(frozen=True, kw_only=True)
class Moba(Operator):
    """VMoBA: each query sees its own chunk, and the chunks whose mean key it scores highest.

    `top_k` counts its own. Without it, others join, at least one, until the picked chunks hold
    `threshold` of the scores. Stateless calls only.
    """

    kind = "moba"
    chunk_tokens: int
    top_k: int = 0
    threshold: float = 0.25


@dataclass(frozen=True, kw_only=True)
class Linear(Operator):
    """Causal linear attention with ELU + 1 features, normalised. `scale` has no effect.

    The state has one more column than v, for the normaliser.
    """

    kind = "linear"
    has_lse = False


@dataclass(frozen=True, kw_only=True)
class GatedLinear(Operator):
    """Simple GLA, or GLA if the call's `g` is per channel."""

    kind = "gated_linear"
    has_lse = False


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Operator):
    """DeltaNet, which needs `beta`. With `g`, Gated DeltaNet, or KDA if `g` is per channel."""

    kind = "delta_rule"
    has_lse = False
    normalize_qk: bool = False


KINDS: dict[str, type[Operator]] = {cls.kind: cls for cls in Operator.__subclasses__()}
RECURRENT = (Linear.kind, GatedLinear.kind, DeltaRule.kind)


def encode(op: Operator) -> operator_pb2.Operator:
    """`op` as a message, or a TypeError that says what an operator is."""
    if not isinstance(op, Operator):
        raise TypeError(f"op is {op!r}, not an operator such as attnd.Dense(causal=True).")
    return op.to_proto()


def recurrent_kind(op: operator_pb2.Operator) -> str:
    """The operator's kind, or "" if it is a softmax operator."""
    kind = op.WhichOneof("kind") or ""
    return kind if kind in RECURRENT else ""
