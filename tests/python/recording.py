"""The q, k and v that a real model's layers attend over, in one safetensors file."""

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import generate

TOKENS = 224  # 13 MB for the 30 layers of SmolLM2-135M.


@torch.no_grad()
def record(model, tokenizer, path):
    """Saves q, k and v as bfloat16 [layers, tokens, heads, dim], over the model's own story."""
    inputs = generate.tokenize(tokenizer, generate.PROMPT)
    new = TOKENS - inputs["input_ids"].shape[1]
    story = model.generate(**inputs, do_sample=False, min_new_tokens=new, max_new_tokens=new)
    layers = []

    def spy(module, q, k, v, *args, **kwargs):
        layers.append([x.transpose(1, 2).bfloat16() for x in (q, k, v)])
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("spy", spy)
    model.set_attn_implementation("spy")
    try:
        model(story)
    finally:
        model.set_attn_implementation("sdpa")
    stacks = (torch.cat(pieces).contiguous() for pieces in zip(*layers, strict=True))
    save_file(dict(zip("qkv", stacks, strict=True)), path, {"model": model.name_or_path})
