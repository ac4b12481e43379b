"""Switches one model to attnd and back, and tells its layers where the server is."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel

from attnd.transformers._refusal import refuse
from attnd.transformers._remote import Remote

IMPLEMENTATION = "attnd"
# Their hooks collect outputs, fetch weights, or do what the weights and adapters' settings say.
_KNOWN_HOOKS = ("transformers.", "torch.", "peft.", "accelerate.")


class Patch(NamedTuple):
    """A method to replace. `function` takes the module, the method as it was, and its arguments."""

    module: Module
    name: str
    function: Callable[..., Any]


Patches = Callable[[PreTrainedModel], Iterable[Patch]]


class Binding:
    """A switched model. Blocks may nest or overlap, and the last to end restores it."""

    def __init__(self, model: PreTrainedModel, patches: Patches) -> None:
        self.model = model
        self.remotes: list[Remote] = []
        self.was_reached = False
        """Whether a layer has called attnd."""
        self.own_layers = _own_layers(model)
        """The layers that attend with code of their own, and are traced."""
        self.has_own_code = bool(self.own_layers)
        self._hookless_at = -1
        with contextlib.ExitStack() as undo:
            undo.enter_context(_switched_configs(model, self.has_own_code))
            for module in model.modules():
                _BINDINGS[module] = self
                undo.callback(_BINDINGS.pop, module, None)
            for patch in patches(model):
                undo.enter_context(_patched(*patch))
            self.restore = undo.pop_all().close

    def has_hooks(self) -> bool:
        """Whether a forward hook may steer the model. One that only watches looks the same."""
        if (registered := RemovableHandle.next_id) == self._hookless_at:
            return False
        everywhere = torch.nn.modules.module
        tables = [everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks]
        tables += [
            y for x in self.model.modules() for y in (x._forward_pre_hooks, x._forward_hooks)
        ]
        if not all(_is_known(x) for table in tables for x in table.values()):
            return True
        self._hookless_at = registered
        return False


def _is_known(hook: object) -> bool:
    """PEFT's activated LoRA is not: later tokens decide which of a prompt's it adapts."""
    module = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    return module.startswith(_KNOWN_HOOKS) and "alora_offsets" not in getattr(hook, "keywords", {})


_BINDINGS: dict[Module, Binding] = {}
_LOCK = threading.Lock()


@contextlib.contextmanager
def bind(model: PreTrainedModel, remote: Remote, patches: Patches) -> Iterator[None]:
    with _LOCK:
        binding = _BINDINGS.get(model) or Binding(model, patches)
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
        raise _unbound(module)
    return _BINDINGS[module]


def _unbound(module: Module) -> ValueError:
    return ValueError(
        f"This {type(module).__name__} is set to attend through attnd, but its model is in no "
        "ServerCache's or ServerAttention's `with` block. Copy models outside such a block."
    )


def unwrap(model: Module) -> PreTrainedModel:
    """The model itself, or the one inside a wrapper such as PEFT's."""
    modules = model.modules() if isinstance(model, Module) else ()
    inner = next((x for x in modules if isinstance(x, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model is a {type(model).__name__}, not a model of transformers.")
    return inner


def _own_layers(model: PreTrainedModel) -> list[Module]:
    """The outermost modules that are named for attention, if the text's don't use the registry."""
    text = type(model.config.get_text_config(decoder=True))
    if any(
        _uses_registry(x) and isinstance(getattr(x, "config", None), text) for x in model.modules()
    ):
        return []

    def within(module: Module) -> Iterator[Module]:
        for child in module.children():
            kind = type(child).__name__
            if "Attention" not in kind or any(map(_uses_registry, child.modules())):
                yield from within(child)
            elif "Delta" not in kind:  # Which scans.
                yield child

    return list(dict.fromkeys(within(model)))


def _uses_registry(module: Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@contextlib.contextmanager
def _switched_configs(model: PreTrainedModel, has_own_code: bool) -> Iterator[None]:
    """Other models may share a config, so this one gets copies. A vision tower isn't switched."""
    text = type(model.config.get_text_config(decoder=True))
    holders = {
        x: x.config for x in model.modules() if isinstance(vars(x).get("config"), PreTrainedConfig)
    }
    for module, config in holders.items():
        is_decoder = isinstance(module, PreTrainedModel) and isinstance(config, text)
        if is_decoder and getattr(config, "output_attentions", False):
            refuse("a config with `output_attentions`", "The server returns no weights.")
    copies: dict[int, tuple[Any, Any, dict[str, Any]]] = {}

    def switched(config: Any) -> Any:
        if id(config) not in copies:
            own = copy.copy(config)
            parts = {name: x for name, x in vars(own).items() if isinstance(x, PreTrainedConfig)}
            vars(own).update({name: switched(part) for name, part in parts.items()})
            if isinstance(own, text):
                own._attn_implementation_internal = "eager" if has_own_code else IMPLEMENTATION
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
def _patched(module: Module, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original, before, is_active = getattr(module, name), vars(module).get(name), True

    @functools.wraps(getattr(type(module), name.removeprefix("_old_")))  # `generate` reads this.
    def method(owner: Module, *args: Any, **kwargs: Any) -> Any:
        if owner is not module:  # A deep copy, which must not run the original's weights.
            raise _unbound(owner)
        return (
            function(module, original, *args, **kwargs) if is_active else original(*args, **kwargs)
        )

    setattr(module, name, ours := MethodType(method, module))
    try:
        yield
    finally:
        is_active = False
        if vars(module).get(name) is ours:  # Else the block has wrapped it, as Trainer does.
            delattr(module, name)
            if before is not None:
                setattr(module, name, before)
