"""`flash_attn_with_kvcache`, whose cache is the caller's tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnd._core._pytorch import is_compiling, needs_autograd, untraced
from attnd.compat import _flash
from attnd.compat._common import PACKED, TOKEN_MAJOR, check_layout, check_pair, refuse
from attnd.compat._flash import Window
from attnd.compat._sequences import Numbers, Sequences, numbers
from attnd.operators import Dense


def attend(
    op: Dense,
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    window: Window,
    *,
    rotary: tuple[Tensor | None, Tensor | None, bool],
    cache_seqlens: Tensor | int | None,
    rows: Tensor | None,
    leftpad: Tensor | None,
    table: Tensor | None,
    table_name: str,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, Any]:
    """`rotary` has the cosines, the sines, and whether pairs are neighbours."""
    (k_cache, v_cache), (k, v) = caches, new
    check_layout(TOKEN_MAJOR if cu_seqlens_q is None else PACKED, q=q)
    check_layout(TOKEN_MAJOR, k_cache=k_cache, v_cache=v_cache)
    check_pair(k_cache, v_cache, 1)
    if needs_autograd((q, *caches, *new, more.get("qv"), more.get("alibi_slopes"))):
        refuse("a gradient through flash_attn_with_kvcache", "Call it under torch.no_grad().")
    count = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    if more.get("alibi_slopes") is not None:
        _flash.check_slopes(more["alibi_slopes"], count, q.shape[-2])
    if isinstance(cache_seqlens, int | np.integer):
        cache_seqlens = torch.full((count,), cache_seqlens, device="cpu")
    if rows is None:  # A cache may have more rows than the batch.
        if (held := len(k_cache if table is None else table)) < count:
            raise ValueError(f"q has {count} sequences, but the cache has {held}.")
        rows = torch.arange(count, device="cpu")

    if k is not None and v is not None and cache_seqlens is not None:
        check_layout(TOKEN_MAJOR if cu_seqlens_k_new is None else PACKED, k=k, v=v)
        write: Any = _append_now
        if is_compiling():
            from attnd.compat._compiled import append_to_cache as write
        places = cache_seqlens, rows, table, table_name, cu_seqlens_q, cu_seqlens_k_new
        in_order = window != (None, None, 0)
        q = write(q, k, v, *caches, *places, *rotary, rotary_seqlens, in_order)
        if cu_seqlens_k_new is None:
            cache_seqlens = cache_seqlens + k.shape[1]
        else:
            cache_seqlens = cache_seqlens + cu_seqlens_k_new.diff().to(cache_seqlens.device)
    elif any(x is not None for x in (k, v, *rotary[:2], cu_seqlens_k_new)):
        raise ValueError("New keys, and rotary_cos, need all of k, v and cache_seqlens.")
    more |= {"rows": rows, "leftpad": leftpad, "table": table, "table_name": table_name}
    more |= {"cu_seqlens_q": cu_seqlens_q, "seqused_k": cache_seqlens}
    return _flash.attend(op, (q, *caches), window, **more)


def append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    rows: Tensor,
    table: Tensor | None,
    table_name: str,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    rotary_seqlens: Tensor | None,
    in_order: bool,
) -> Tensor:
    """Writes k and v after each cached sequence, or raises and writes nothing. Returns a new q.

    With `cos`, it rotates k and q. Unless `in_order`, all queries take the first new position.
    """
    if cu_seqlens_k_new is not None:
        k, v = k[None], v[None]
    check_pair(k, v, 1)
    for name, x, cache in ("k", k, k_cache), ("v", v, v_cache):
        if (x.dtype, x.shape[2:], x.device) != (cache.dtype, cache.shape[2:], cache.device):
            raise ValueError(f"{name} has {_form(x)}, but its cache has {_form(cache)}.")
    turned = q.clone(memory_format=torch.contiguous_format)
    batched = turned if cu_seqlens_q is None else turned[None]
    queries = Sequences.find("q", batched.shape, cu_seqlens_q)
    new = Sequences.find("k_new", k.shape, cu_seqlens_k_new)
    if len(new.rows) != len(queries.rows):
        raise ValueError(f"q has {len(queries.rows)} sequences, but k has {len(new.rows)}.")
    held = numbers("cache_seqlens", cache_seqlens, new.rows * 0 + 2**30)
    used, leftpad = torch.from_numpy(held + new.lengths), torch.from_numpy(held)
    slots = Sequences.find(
        "k",
        k_cache.shape,
        None,
        used,
        rows=rows,
        leftpad=leftpad,
        table=table,
        table_name=table_name,
    )
    k, v = k[new.indices()], v[new.indices()]
    if cos is not None or sin is not None:
        first = held
        if rotary_seqlens is not None:
            first = numbers("rotary_seqlens", rotary_seqlens, held * 0 + 2**30)
        sequence, place = new.places()
        k = _rotate(k, first[sequence] + place, cos, sin, interleaved)
        (sequence, place), used_q = queries.places(), queries.indices()
        positions = first[sequence] + place * in_order
        batched[used_q] = _rotate(batched[used_q], positions, cos, sin, interleaved)
    where = slots.indices()
    k_cache[where], v_cache[where] = k, v
    return turned


_append_now = untraced(append)


def _form(x: Tensor) -> str:
    return f"{x.shape[2]} heads of {x.shape[3]}, in {x.dtype} on {x.device}"


def _rotate(
    x: Tensor, positions: Numbers, cos: Tensor | None, sin: Tensor | None, interleaved: bool
) -> Tensor:
    """The first channels of [1, tokens, heads, dim], in float32."""
    needed = [int(positions.max(initial=-1)) + 1, x.shape[3] // 2]
    if cos is None or sin is None or cos.ndim != 2 or cos.shape != sin.shape:
        raise ValueError("rotary_cos and rotary_sin must both be [positions, rotated dim / 2].")
    if len(cos) < needed[0] or cos.shape[1] > needed[1]:
        raise ValueError(
            f"rotary_cos is {list(cos.shape)}, but must have at least {needed[0]} positions, of at "
            f"most {needed[1]} pairs."
        )
    cos, sin = (y[torch.from_numpy(positions)][:, None].float() for y in (cos, sin))
    width, axis = 2 * cos.shape[2], -1 if interleaved else -2
    pairs = x[..., :width].float().unflatten(3, (-1, 2) if interleaved else (2, -1))
    a, b = pairs.unbind(axis)
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(3)
    return torch.cat([rotated.to(x.dtype), x[..., width:]], 3)
