"""Switches one model to attnd and back, and tells its layers where the server is."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Remote

IMPLEMENTATION = "attnd"

Forwards = Mapping[str, Callable[..., Any]]
"""What replaces `forward` in layers that bypass the attention registry, by their class's name."""


class Binding:
    """A switched model. Blocks may nest or overlap, and the last to end restores it."""

    def __init__(self, model: PreTrainedModel, forwards: Forwards) -> None:
        self.model = model
        self.remotes: list[Remote] = []
        with contextlib.ExitStack() as undo:
            undo.enter_context(_switched_configs(model))
            for module in model.modules():
                _BINDINGS[module] = self
                undo.callback(_BINDINGS.pop, module, None)
                if forward := forwards.get(type(module).__name__):
                    undo.enter_context(_replaced_forward(module, forward))
            self.restore = undo.pop_all().close


_BINDINGS: dict[Module, Binding] = {}
_LOCK = threading.Lock()


@contextlib.contextmanager
def bind(model: PreTrainedModel, remote: Remote, forwards: Forwards) -> Iterator[None]:
    with _LOCK:
        binding = _BINDINGS.get(model) or Binding(model, forwards)
        binding.remotes.append(remote)
    try:
        yield
    finally:
        with _LOCK:
            binding.remotes.remove(remote)
            if not binding.remotes:
                binding.restore()


def binding_of(module: Module) -> Binding:
    if module not in _BINDINGS:
        raise ValueError(
            f"This {type(module).__name__} is set to attend through attnd, but its model is in no "
            "ServerCache's or ServerAttention's `with` block. Copy models outside such a block."
        )
    return _BINDINGS[module]


def unwrap(model: Module) -> PreTrainedModel:
    """The model itself, or the one inside a wrapper such as PEFT's."""
    modules = model.modules() if isinstance(model, Module) else ()
    inner = next((x for x in modules if isinstance(x, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model is a {type(model).__name__}, not a model of transformers.")
    if inner.config.is_encoder_decoder:
        refuse("encoder-decoder models")
    return inner


@contextlib.contextmanager
def _switched_configs(model: PreTrainedModel) -> Iterator[None]:
    """Other models may share a config, so this one gets copies. A vision tower isn't switched."""
    text = type(model.config.get_text_config(decoder=True))
    holders = {
        x: x.config for x in model.modules() if isinstance(vars(x).get("config"), PreTrainedConfig)
    }
    for module, config in holders.items():
        is_decoder = isinstance(module, PreTrainedModel) and isinstance(config, text)
        if is_decoder and not module._can_set_attn_implementation():  # type: ignore[operator]
            refuse(f"{type(module).__name__}, which has attention code of its own")
        if is_decoder and getattr(config, "output_attentions", False):
            refuse("a config with `output_attentions`", "The server returns no weights.")
    copies: dict[int, tuple[Any, Any, dict[str, Any]]] = {}

    def switched(config: Any) -> Any:
        if id(config) not in copies:
            own = copy.copy(config)
            parts = {name: x for name, x in vars(own).items() if isinstance(x, PreTrainedConfig)}
            vars(own).update({name: switched(part) for name, part in parts.items()})
            if isinstance(own, text):
                own._attn_implementation_internal = IMPLEMENTATION
            copies[id(config)] = config, own, dict(vars(own))
        return copies[id(config)][1]

    try:
        for module, config in holders.items():
            module.config = switched(config)
        yield
    finally:
        for module, config in holders.items():
            module.config = config
        for config, own, before in copies.values():  # Keep what the block set, such as vocab_size.
            changed = vars(own).items()
            vars(config).update({k: v for k, v in changed if k not in before or v is not before[k]})


@contextlib.contextmanager
def _replaced_forward(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    # Where accelerate has wrapped `forward` to fetch the weights, replace what its wrapper calls.
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    before = vars(module).get(name)
    setattr(module, name, MethodType(forward, module))
    try:
        yield
    finally:
        delattr(module, name)
        if before is not None:
            setattr(module, name, before)
