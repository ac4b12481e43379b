"""Tells whether a model is still the one that filled a cache: its weights, adapters and config."""

from __future__ import annotations

import collections
import copy
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from attnd.transformers import _rotary
from attnd.transformers._checksums import checksums, grid_sums
from attnd.transformers._pass import GENERATION

# A config's entries that say where a model came from, or change only what is done with its layers.
_IRRELEVANT = frozenset(
    {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "return_dict"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "problem_type"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id"}
)
_PEFT_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_BOOKKEEPING = ("training", "_is_hf_initialized")
# Attributes that follow the text, or matter only in training.
_INCIDENTAL = re.compile("^_|cached|dropout|layerdrop|expert_capacity")
_ATTRIBUTE = "attribute."


class ModelState:
    """A model as it is now."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, offloaded = model, _offloaded(model)
        parameters = (x for name, x in model.named_parameters() if name not in offloaded)
        self._counted = [x for x in parameters if not x.is_inference()]
        self._children = [(x._modules, dict(x._modules)) for x in model.modules() if x._modules]
        self._adapters = [vars(x) for x in model.modules() if _PEFT_SWITCHES[0] in vars(x)]
        self._versions, self._switches = self._versions_now(), copy.deepcopy(self._switches_now())
        self._generation = GENERATION.get()
        self._details, self._bits = self._thorough()
        self._fingerprint: dict[str, str] | None = None
        self._rotary = [x.clone() for x in _rotary.frequencies(model) if not x.is_meta]
        self._frequencies: Tensor | None = None
        self.had_dropout = has_dropout(model)
        """Whether dropout may have touched a token. A later pass can set it."""

    def fingerprint(self) -> dict[str, str]:
        """As the function of this name, but of what was read already, and so of other values."""
        if self._fingerprint is None:
            names, settings = self._details
            weights = hashlib.sha256(f"{names} {self._bits[0].item()}".encode()).hexdigest()
            is_partial = bool(_offloaded(self._model))
            self._fingerprint = (
                fingerprint(self._model) if is_partial else {"weights": weights} | settings
            )
        return self._fingerprint

    def frequencies(self) -> Tensor:
        """The distinct rotary ones. Only the first call waits for their device."""
        if self._frequencies is None:
            self._frequencies = _rotary.distinct(self._rotary)
        return self._frequencies

    def rotary_checksum(self) -> int:
        """Of frequencies that no checkpoint has. Another machine may round them otherwise."""
        return int(self._bits[1])

    def has_changed(self, thorough: bool = False) -> bool:
        """Unless `thorough`, this only compares counters and flags, so every pass can ask.

        Within one `generate` the counters are read once. They only rise, so the next will see.
        """
        if self._switches_now() != self._switches:
            return True
        if (generation := GENERATION.get()) and generation is self._generation and not thorough:
            return False
        if self._versions_now() != self._versions or any(
            now != then for now, then in self._children
        ):
            return True
        self._generation = generation
        if not thorough:
            return False
        details, bits = self._thorough()
        return details != self._details or bits.tolist() != self._bits.tolist()

    def is_as(self, other: ModelState) -> bool:
        """Whether the two found the same weights, adapters and config."""
        return self is other or (
            self._details == other._details and self._bits.tolist() == other._bits.tolist()
        )

    def _versions_now(self) -> list[int]:
        return [x._version for x in self._counted]

    def _switches_now(self) -> list[object]:
        return [x.get(name) for x in self._adapters for name in _PEFT_SWITCHES]

    def _thorough(self) -> tuple[tuple[list[str], dict[str, str]], Tensor]:
        """A write through `.data` leaves a tensor's version as it was, so read its values too.

        It gives a checksum of the weights, and one of the rotary frequencies.
        """
        model, offloaded = self._model, _offloaded(self._model)
        tensors: dict[str, Tensor] = dict(model.named_parameters())
        for prefix, module in model.named_modules():
            for name, buffer in module.named_buffers(prefix, recurse=False):
                # Others are derived, and may follow the text, as a dynamic rotary table does.
                if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                    tensors[name] = buffer
        parts = (part for name, x in tensors.items() if name not in offloaded for part in _plain(x))
        weights, frequencies = (
            checksums(_joined(y for x in some if not x.is_meta for y in grid_sums(x)))[None]
            for some in (parts, _rotary.frequencies(model))
        )
        # A copy to a GPU need not wait for the pass that it is running.
        both = torch.cat([weights, frequencies.to(weights.device, non_blocking=weights.is_cuda)])
        return (list(tensors), _settings(model)), both


def fingerprint(model: PreTrainedModel) -> dict[str, str]:
    """What another process needs to recognise the model, by the name of each part."""
    tensors = model.state_dict()
    offloaded, shapes, sums = _offloaded(model), [], []
    for name in sorted(tensors):
        x = offloaded[name][0][offloaded[name][1]] if name in offloaded else tensors[name]
        for part in _plain(x) if isinstance(x, Tensor) else ():
            if part.is_meta:
                raise ValueError(f"{name} is on the meta device, so its values can't be checked.")
            shapes.append(f"{name} {part.dtype} {list(part.shape)}")
            sums.append(checksums(part.reshape(1, -1)))
    weights = hashlib.sha256(f"{shapes} {_digest(sums)}".encode()).hexdigest()
    return {"weights": weights} | _settings(model)


def differences(theirs: dict[str, str], ours: dict[str, str]) -> list[str]:
    """The parts in which two fingerprints differ. Other versions' modules have other attributes."""
    names = (theirs.keys() | ours.keys()) - {"versions"}
    if theirs.get("versions") != ours["versions"]:
        names = {x for x in names if not x.startswith(_ATTRIBUTE)}
    return sorted(x for x in names if theirs.get(x) != ours.get(x))


def autocast_type(model: PreTrainedModel) -> str:
    """The type to which autocast would now narrow the model's keys and values, if any."""
    device = model.device.type
    if device == "meta":  # Its weights are offloaded.
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else "off"


def has_dropout(model: Module) -> bool:
    """An adapter that is added to a model in evaluation mode may itself be in training mode."""
    return model.training or any(
        isinstance(x, torch.nn.Dropout) and x.training and x.p for x in model.modules()
    )


def picks_adapters_by_row(model: Module) -> bool:
    """PEFT does so through hooks, and no token's marks say which adapter it had."""
    return any(any(_adapter_names(x)) for x in model.modules() if x._forward_pre_hooks)


def _adapter_names(module: Module) -> list[object]:
    hooks = (getattr(x, "keywords", {}) for x in module._forward_pre_hooks.values())
    return [x.get("adapter_names") for x in hooks if x]


def _settings(model: PreTrainedModel) -> dict[str, str]:
    entries = _entries("config", model.config.to_dict())
    adapters = [(name, _switches(x)) for name, x in model.named_modules() if _is_added(x)]
    return {
        "adapter": hashlib.sha256(repr(adapters).encode()).hexdigest(),
        "versions": f"{transformers.__version__} {torch.__version__}",
        **dict(entries),
        **_attributes(model),
    }


def _attributes(model: Module) -> dict[str, str]:
    """The numbers that modules take from the config, and that people then set, as `scaling` is."""
    found = collections.defaultdict(list)
    for module in model.modules():
        origin = type(module).__module__
        if origin.startswith("torch.nn.modules.normalization"):
            found["eps"].append(getattr(module, "eps", None))
        elif origin.startswith("transformers.") and not isinstance(module, PreTrainedModel):
            # An embedding's follows the config's `pad_token_id`, and only stops a gradient.
            ignored = "padding_idx" if isinstance(module, torch.nn.Embedding) else None
            for name, x in vars(module).items():
                if type(x) in (int, float) and name != ignored:
                    found[name].append(x)
    return {
        _ATTRIBUTE + name: hashlib.blake2b(repr(x).encode(), digest_size=8).hexdigest()
        for name, x in found.items()
        if not _INCIDENTAL.search(name)
    }


def _entries(path: str, config: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    for name, x in config.items():
        if x is None or name in _IRRELEVANT or str(name).startswith("_"):
            continue
        if name == "partial_rotary_factor" and x == (config.get("rope_parameters") or {}).get(name):
            continue  # transformers 5.17 has it in both places.
        if isinstance(x, dict):
            yield from _entries(f"{path}.{name}", x)
        else:
            yield f"{path}.{name}", json.dumps(x, default=str)


def _is_added(module: Module) -> bool:
    """Whether it is from neither PyTorch nor transformers, whose numbers `_attributes` reads."""
    is_stock = type(module).__module__.startswith(("torch.", "transformers"))
    return not (is_stock or isinstance(module, PreTrainedModel))


def _switches(module: Module) -> list[object]:
    """What may switch or scale an adapter without changing a weight."""
    found = [(n, x) for n, x in vars(module).items() if n not in _BOOKKEEPING and _is_setting(x)]
    scales = vars(module).get("scaling")
    return [sorted(found), isinstance(scales, int) and scales, _adapter_names(module)]


def _is_setting(x: object) -> bool:
    if isinstance(x, dict | list | tuple):
        return bool(x) and all(map(_is_setting, x.values() if isinstance(x, dict) else x))
    return isinstance(x, bool | float | str)


def _offloaded(model: Module) -> dict[str, tuple[Any, str]]:
    """The tensors that accelerate keeps elsewhere, each with the mapping and key that give it."""
    found: dict[str, tuple[Any, str]] = {}
    for prefix, module in model.named_modules():
        hook = vars(module).get("_hf_hook")
        if getattr(hook, "offload", False):
            own: Any = hook
            names = [name for name, _ in module.named_parameters(recurse=own.place_submodules)]
            if own.offload_buffers:
                names += [name for name, _ in module.named_buffers(recurse=own.place_submodules)]
            found |= {f"{prefix}.{x}".lstrip("."): (own.weights_map, x) for x in names}
    return found


def _plain(x: Tensor) -> list[Tensor]:
    """The tensor, or those inside a quantised or sharded one."""
    if not hasattr(x, "__tensor_flatten__"):
        return [x.data]
    parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in _plain(part)]


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    """Flat int64 tensors as one. It waits for their devices only if they are on several."""
    parts = list(tensors)
    if len({x.device for x in parts}) > 1:
        parts = [x.cpu() for x in parts]
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.long, device="cpu")


def _digest(tensors: Iterable[Tensor]) -> str:
    return hashlib.sha256(_joined(tensors).cpu().numpy().tobytes()).hexdigest()
