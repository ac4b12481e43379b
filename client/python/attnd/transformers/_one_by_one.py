"""Runs packed documents one at a time, where a mask and our scans can't keep them apart."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnd.transformers import _rotary
from attnd.transformers._pass import Arguments
from attnd.transformers._refusal import refuse

_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "mm_token_type_ids")
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")


def needs_own_passes(model: Any, arguments: Arguments, scans: Collection[nn.Module]) -> bool:
    """`scans` are the model's recurrent layers whose `forward` is ours."""
    config = model.config
    if arguments.get("position_ids") is None and not getattr(config, "rope_parameters", None):
        return True  # Its absolute positions would run on from one document into the next.
    if _rotary.follows_length(config):
        return True  # The longest document would choose the frequencies of all.
    if getattr(config, "token_dropout", False):
        return True  # ESM scales its embeddings by the share of mask tokens in the row.
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention", *(["linear_attention"] if scans else [])}:
        return True
    ours = {part for scan in scans for part in scan.modules()}
    convolves = any(isinstance(x, nn.Conv1d) and x not in ours for x in model.modules())
    return convolves or bool(getattr(model, "_is_stateful", False) and not scans)


def run_each(forward: Callable[..., Any], arguments: Arguments, documents: Tensor) -> Any:
    """Gives what `forward` would for the whole batch, if no document saw another."""
    outputs = []
    for row, numbers in enumerate(documents):
        ends = numbers.bincount().cumsum(0).tolist()
        parts = [slice(*x) for x in zip([0, *ends], ends, strict=False)]
        outputs.append([forward(**_cut(arguments, row, x) | {"return_dict": True}) for x in parts])
    first = outputs[0][0]
    joined = type(first)(**{x: _join(x, [[y[x] for y in row] for row in outputs]) for x in first})
    return joined.to_tuple() if arguments.get("return_dict") is False else joined


def _cut(arguments: Arguments, row: int, columns: slice) -> dict[str, Any]:
    cut = dict(arguments)
    for name, x in arguments.items():
        if name == "position_ids" and x is not None:
            x = torch.atleast_2d(x)
            cut[name] = x[..., row % x.shape[-2], None, columns]
        elif name in _BY_TOKEN and isinstance(x, Tensor):
            cut[name] = x[row % len(x), None, columns]
        elif isinstance(x, Tensor | dict | list) and name not in _FOR_THE_LOSS:
            refuse(f"`{name}` with packed documents in this model", "Pad the batch instead.")
    return cut


def _join(name: str, rows: Sequence[Sequence[Any]]) -> Any:
    """One field of the outputs, given that of each document in each row."""
    first = rows[0][0]
    if isinstance(first, tuple | list):
        layers = range(len(first))
        return tuple(_join(name, [[x[n] for x in row] for row in rows]) for n in layers)
    if first is None:
        return None
    if name == "pooler_output":  # It is made of a row's first token.
        return torch.cat([row[0] for row in rows])
    if name == "router_logits" and first.ndim == 2:
        return torch.cat([x for row in rows for x in row])
    if name not in ("last_hidden_state", "hidden_states", "router_logits"):
        refuse(f"the output `{name}` with packed documents", "Pad the batch instead.")
    return torch.cat([torch.cat(list(row), 1) for row in rows])
