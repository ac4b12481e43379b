"""The methods of a model that are replaced while it attends through the server."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils.generic import ModelOutput

from attnd.errors import AttndError
from attnd.transformers import _latent, _mixers, _own_code, _prompts
from attnd.transformers._binding import Patch, binding_of
from attnd.transformers._documents import OFFSETS, find_documents
from attnd.transformers._one_by_one import needs_own_passes, run_each
from attnd.transformers._pass import CACHES, DOCUMENTS, GENERATION, PASS, Pass, cache_of
from attnd.transformers._refusal import refuse
from attnd.transformers._store import store_of


def patches(model: PreTrainedModel) -> Iterator[Patch]:
    text = type(model.config.get_text_config(decoder=True))
    own_layers = set(binding_of(model).own_layers)
    for module in model.modules():
        if forward := _own_code.traced if module in own_layers else _mixers.forward_for(module):
            # Where accelerate has wrapped `forward` to fetch the weights, replace what it calls.
            name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
            yield Patch(module, name, forward)
        if _latent.has_latents(module):
            yield Patch(module, "expand_kv", _latent.keep_latents)
        if not isinstance(module, PreTrainedModel):
            continue
        models = [x for x in module.modules() if isinstance(x, PreTrainedModel)]
        if of_text := [x for x in models if isinstance(x.config, text)]:
            names = list(inspect.signature(module.forward).parameters)
            yield Patch(module, "forward", functools.partial(_pass, names, of_text == [module]))
        if isinstance(module, GenerationMixin):
            yield Patch(module, "generate", _generate)
            for name, hook in _prompts.HOOKS.items():
                if not hasattr(module, name):
                    refuse(f"this version of transformers, whose `generate` has no `{name}`")
                yield Patch(module, name, hook)
            if hasattr(module.config, "original_max_position_embeddings"):
                yield Patch(module, "prepare_inputs_for_generation", _prompts.keep_cache)
            if hasattr(module, "_postprocess_outputs"):
                yield Patch(module, "_postprocess_outputs", _without_cache)


def _generate(module: Module, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = GENERATION.set(object())
    try:
        output = generate(*args, **kwargs)
    finally:
        GENERATION.reset(token)
    _prompts.after_generating(kwargs)
    return output


def _without_cache(
    module: Module, split: Callable[..., Any], seek_outputs: Any, **kwargs: Any
) -> Any:
    """Whisper splits its outputs by row, and would copy keys and values that the server holds."""
    if isinstance(seek_outputs, ModelOutput) and store_of(cache_of(seek_outputs)):
        others = {name: x for name, x in seek_outputs.items() if name not in CACHES}
        seek_outputs = type(seek_outputs)(**others)
    return split(seek_outputs, **kwargs)


def _pass(
    names: list[str],
    is_innermost: bool,
    module: Module,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Notes the arguments of a model's `forward`, and keeps its packed documents apart."""
    model, outer = (binding := binding_of(module)).model, PASS.get()
    arguments = dict(zip(names, args, strict=False)) | kwargs
    store, is_outermost = None, outer is None or outer.model is not model
    if outer is None or is_outermost:
        if binding.has_own_code and arguments.get("output_attentions"):
            refuse("`output_attentions`", "The server returns no weights.")
        store = store_of(cache_of(arguments))
        outer = Pass(model, arguments, {}, None, store is not None and binding.has_hooks())
    documents = outer.documents
    if documents is None and outer.inner.get("position_ids") is None:
        documents = find_documents(arguments)
    if not OFFSETS.isdisjoint(kwargs):
        kwargs = {name: x for name, x in kwargs.items() if name not in OFFSETS}

    if documents is not None:
        if cache_of(arguments) is not None:
            refuse("a cache of packed documents", "Give each document a row, or pass no cache.")
        if arguments.get("encoder_hidden_states") is not None:
            refuse("cross-attention from packed documents", "Give each document a row.")
        args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
        if "use_cache" in names:  # A cache of the model's own would go on from all the documents.
            kwargs["use_cache"] = False
        if is_innermost:
            scans = [x for x in module.modules() if _mixers.forward_for(x)]
            if binding.has_own_code or needs_own_passes(module, kwargs, scans):
                forward, args, kwargs = run_each, (forward, kwargs, documents), {}
                documents = None
            elif scans:  # An argument, since a checkpointed layer runs again after this returns.
                kwargs[DOCUMENTS] = documents

    token = PASS.set(Pass(model, outer.outer, arguments, documents, outer.has_hooks))
    try:
        result = forward(*args, **kwargs)
    except AttndError as problem:
        if not (store and store.recover(problem)):
            raise
        result = forward(*args, **kwargs)
    finally:
        PASS.reset(token)
    if store:
        store.check_finished()
        if store.wants_record:
            store.record()
    if is_outermost and not binding.was_reached:
        refuse(f"{type(model).__name__}, none of whose layers attends or scans in a way it knows")
    return result
