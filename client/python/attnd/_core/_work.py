"""A call that has tensors, described without saying how they will travel."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from attnd._core import _arrays
from attnd._core._arrays import Kind, Shape
from attnd._core._executor import replica_of
from attnd.buffer import BufferTensor
from attnd.inputs import Into, Tensor
from attnd.v1.tensor_pb2 import DATA_TYPE_FLOAT32, DataType

INDICES = frozenset(
    {"cu_seqlens", "cu_seqlens_k", "key_ranges", "block_sizes", "query_block_sizes", "dropout_seed"}
)
DIFFERENTIABLE = ("q", "k", "v", "gate", "g", "beta", "initial_state", "bias")

Forms: TypeAlias = dict[str, tuple[DataType, Shape]]
"""The type and shape of each result."""


class Operand:
    """An input, or a result, whose `value` is None unless the caller said where it goes."""

    __slots__ = ("dtype", "name", "shape", "size", "value")

    def __init__(self, name: str, value: Any, dtype: DataType, shape: Shape) -> None:
        self.name, self.value, self.dtype, self.shape = name, value, dtype, shape
        self.size = _arrays.size_of(dtype, shape)


@dataclass(slots=True)
class Work:
    method: str
    head: bytes
    """The request, less its tensors."""
    inputs: dict[str, Operand]
    results: list[Operand]
    """Empty if the inputs are too malformed to tell, which the server will then put into words."""
    replica: str
    """The one that must take the call, or "" for any."""
    kind_of_op: str
    """As operator.proto names it."""
    repeatable: bool = True
    """False once an attempt that failed may have overwritten an input."""

    @property
    def kind(self) -> Kind:
        """The kind of array in which new results come."""
        q = self.inputs["q"].value
        return q._kind if type(q) is BufferTensor else _arrays.kind_of(q)

    async def save_what_it_overwrites(self) -> None:
        """For the backward passes that still need the buffers' ranges to which results go."""
        for x in self.results:
            if type(x.value) is BufferTensor:
                await x.value.buffer._before_write(x.value.offset, x.size)


def inputs(tensors: Mapping[str, Any]) -> dict[str, Operand]:
    operands = {}
    for name, x in tensors.items():
        if type(x) is BufferTensor:
            operands[name] = Operand(name, x, x._data_type, x.shape)
        elif x is not None:
            x = _arrays.as_int32(name, x) if name in INDICES else _arrays.adopt(name, x)
            operands[name] = Operand(name, x, _arrays.check(name, x), x.shape)
    return operands


def destinations(into: Into) -> dict[str, Tensor]:
    if into is None:
        return {}
    if type(into) is BufferTensor or _arrays.is_array(into):
        return {"out": into}
    if not isinstance(into, Mapping):
        raise TypeError(f"into is a {type(into).__name__}, not a tensor or a dict of them by name.")
    return {name: x for name, x in into.items() if x is not None}


def results(forms: Forms, into: Mapping[str, Tensor]) -> list[Operand]:
    if not forms:
        return []
    for name, x in into.items():
        if name not in forms:
            raise ValueError(f"into names {name!r}, but the call's results are {', '.join(forms)}.")
        check_destination(f"into[{name!r}]", x, *forms[name])
    if len(into) > 1:  # A server sees only copies of arrays. It does check ranges of its buffers.
        for (name, x), (other, y) in itertools.combinations(into.items(), 2):
            if _arrays.overlap(x, y):
                raise ValueError(
                    f"into[{name!r}] overlaps into[{other!r}]. Give each result memory of its own."
                )
    return [Operand(name, into.get(name), *form) for name, form in forms.items()]


def check_destination(name: str, x: Tensor, dtype: DataType, shape: Shape) -> None:
    """The server sees only where a destination starts, so it can't do this."""
    if isinstance(x, BufferTensor):
        given = x._data_type
    else:
        given = _arrays.check(name, x)
        _arrays.check_writable(name, x)
    if given != dtype or x.shape != shape:
        raise ValueError(
            f"{name} is {_arrays.NAMES[given]} {list(x.shape)}, "
            f"but must be {_arrays.NAMES[dtype]} {list(shape)}."
        )


def outputs(
    q: Operand | None, v: Shape, *, recurrent: str, sequences: int, lse: bool, state: bool
) -> Forms:
    """`v` is its shape. `recurrent` is the operator's kind if it is so, and else empty."""
    if q is None or len(q.shape) != 4 or len(v) != 4 or sequences < 0:
        return {}
    if recurrent and not v[2]:  # As when a step only attends.
        return {}
    shapes = output_shapes(q.shape, v, recurrent, sequences)
    forms: Forms = {"out": (q.dtype, shapes["out"])}
    if lse:
        forms["lse"] = (DATA_TYPE_FLOAT32, shapes["lse"])
    if state:
        forms["state"] = (DATA_TYPE_FLOAT32, shapes["state"])
    return forms


def output_shapes(q: Shape, v: Shape, recurrent: str, sequences: int) -> dict[str, Shape]:
    batch, tokens, heads, dim = q
    return {
        "out": (batch, tokens, v[2] if recurrent else heads, v[3]),
        "lse": (batch, tokens, heads),
        "state": (sequences, v[2], dim, v[3] + (recurrent == "linear")),
    }


def differentiated(given: Mapping[str, Any], d_bias: bool) -> list[str]:
    """The inputs whose gradients a backward call returns, in their order."""
    names = [name for name, x in given.items() if x is not None and name in DIFFERENTIABLE]
    return [name for name in names if d_bias or name != "bias"]


def gradients(given: Mapping[str, Operand], d_bias: bool) -> Forms:
    if "q" not in given:
        return {}
    names = sorted(differentiated(given, d_bias), key=DIFFERENTIABLE.index)
    return {f"d_{x}": (given[x].dtype, given[x].shape) for x in names}


def owner(given: Mapping[str, Operand], wanted: list[Operand]) -> str:
    """The replica that holds the buffers of a stateless call, or "" if it names none."""
    values = (x.value for x in (*given.values(), *wanted))
    replicas = sorted({replica_of(x.buffer.id) for x in values if type(x) is BufferTensor})
    if len(replicas) > 1:
        raise ValueError(f"These tensors are in the replicas {replicas}, but a call goes to one.")
    return replicas[0] if replicas else ""
