"""Tries a tiny model of every causal architecture of the installed transformers, on padded rows.

    python tests/python/architectures.py [PATTERN]

It compares generation under ServerCache, and gradients under ServerAttention, with eager attention.
It prints those that attnd can't run as Markdown, and fails if any result is wrong.
"""

import collections
import contextlib
import copy
import multiprocessing
import os
import re
import resource
import signal
import sys
import traceback
import warnings

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import attnd
from attnd.transformers import ServerAttention, ServerCache
from oracle import error
from servers import LIBRARY
from tiny_models import generate, prompts, sharpen

TOLERANCE = 1e-3
MOST_WEIGHTS, MOST_BYTES, MOST_SECONDS = 60_000_000, 12 << 30, 120
LAYERS = 4
# They have neither attention nor a scan that attnd has.
OUT_OF_SCOPE = {"falcon_mamba", "mamba", "rwkv", "xlstm"}
# By the pattern of a config's entry.
SIZES = {
    r"hidden_size|d_model|n_embd|emb(ed)?_dim|embedding_size|word_embed_proj_dim|lru_width": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|n_inner|d_ff|dff|d_inner|dim_ff": 32,
    r"(num_)?(de|en)coder_layers|num_(hidden_)?layers|n_layers?": LAYERS,
    r"(num|decoder|encoder)_attention_heads|n_heads?|num_heads|num_decoder_attention_heads": 4,
    r"head_dim|global_head_dim|kv_channels|d_head|dim_head|swa_head_dim|attention_head_dim": 16,
    r"rotary_dim|qk_rope_head_dim|hidden_size_per_layer_input|laurel_rank": 8,
    r"qk_nope_head_dim|v_head_dim|(q|kv|o)_lora_rank|linear_(key_|value_)?head_dim": 16,
    r"linear_num_(key_|value_)?heads": 2,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|moe_top_k": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|(mamba_)?n_groups": 1,
    r"sliding_window(_size)?|attention_chunk_size|attention_window_size": 6,
    r"mamba_d_state|ssm_state_size|state_size|(mamba_)?chunk_size": 8,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim)": 16,
    r"index_topk|indexer_budget": 8,
    r"mamba_d_ssm": 128,
    r"vocab_size(_per_layer_input)?": 128,
}
# What the patterns can't say.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "intermediate_size": 32,
        "activation_sparsity_pattern": None,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": 2 * ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": 2 * ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": 2 * ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "xlm": {"mask_token_id": 5},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def small_arguments(config):
    """Those of a config like this one, but tiny."""
    arguments = {}
    for name, x in vars(config).items():
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(x, PreTrainedConfig):
            arguments[name] = small_arguments(x) | {"model_type": x.model_type}
        elif size and type(x) is int and x > 0:
            arguments[name] = size
        elif re.fullmatch(r"(\w+_)?num_(key_value|kv)_heads", name) and type(x) is int:
            arguments[name] = 4 if x == getattr(config, "num_attention_heads", x) else 2
        elif re.fullmatch(r"\w*layer_types|layers_block_type", name) and x:
            kinds = list(dict.fromkeys(x))
            arguments[name] = (kinds * LAYERS)[:LAYERS]
        elif re.fullmatch(r"(bos|eos|pad|decoder_start)_token_id", name) and x is not None:
            arguments[name] = {"bos": 1, "eos": 127}.get(name[:3], 0)
        elif name in ("initializer_range", "init_std") and x:
            arguments[name] = 0.1
        elif name in ("is_decoder", "use_cache"):
            arguments[name] = True
    if "qk_rope_head_dim" in arguments:
        arguments.pop("head_dim", None)
    return arguments


def build(name):
    special = SPECIAL.get(name, {})
    config = AutoConfig.for_model(name, **small_arguments(AutoConfig.for_model(name)) | special)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise MemoryError("it is still large")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )
    return sharpen(model)


@torch.no_grad()
def logits(model, inputs, client=None):
    options = {"min_new_tokens": 8, "cache_implementation": None, "use_cache": True, "num_beams": 1}
    with ServerCache(client, model) if client else contextlib.nullcontext() as cache:
        got = generate(model, inputs, cache, **options).logits
        if cache and cache.store.past.state:
            assert not cache.store.past.state.has_changed(thorough=True), "passes change the model"
        return torch.stack(got)


def gradients(model, inputs, client=None):
    """In eval mode, since the two sides' dropout can't be compared."""
    model.zero_grad()
    with ServerAttention(client, model) if client else contextlib.nullcontext():
        got = model(**inputs, use_cache=False).logits
        got[inputs["attention_mask"].bool()].logsumexp(-1).mean().backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def outcome(run, model, inputs, client):
    """A verdict, and its reason."""
    try:
        want = run(copy.deepcopy(model), inputs)  # Some keep a state in their modules.
        assert want.isfinite().all(), "its own result isn't finite"
        assert want.any(), "its own result is all zeros"
    except Exception as problem:
        return "not local", repr(problem)
    try:
        got = run(model, inputs, client)
    except Exception as problem:
        if os.environ.get("TRACE"):
            traceback.print_exc()
        return "refused" if isinstance(problem, NotImplementedError) else "failed", str(problem)
    if got.shape != want.shape or not error(got, want) <= TOLERANCE:
        return "wrong", f"off by {error(got, want):.2g}" if got.shape == want.shape else "a shape"
    return "right", ""


def attempt(name, pipe):
    """In a process of its own, since a config that wasn't shrunk can take any time and memory."""
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.alarm(MOST_SECONDS)
    try:
        model = build(name)
    except Exception as problem:
        return pipe.send([("not local", repr(problem))] * 2)
    with attnd.embed(device="cpu", pool_bytes="256MiB") as client:
        runs = (logits, prompts(13, 8)), (gradients, prompts(13, 8, side="right"))
        return pipe.send([outcome(run, model, inputs, client) for run, inputs in runs])


def sweep(names):
    context = multiprocessing.get_context("fork")
    for name in names:
        ours, theirs = context.Pipe(duplex=False)
        (child := context.Process(target=attempt, args=(name, theirs))).start()
        theirs.close()
        try:
            outcomes = ours.recv()
        except EOFError:
            outcomes = [("failed", "its process ended")] * 2
        child.join()
        print(
            name,
            *(f"{x}: {' '.join(why.split())[:200]}" for x, why in outcomes),
            sep=" | ",
            file=sys.stderr,
        )
        yield name, outcomes


def main():
    os.environ.setdefault("ATTND_LIBRARY", str(LIBRARY))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    names = [x for x in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if re.search("".join(sys.argv[1:2]), x)]
    results = dict(sweep(names))
    print(f"transformers {transformers.__version__} has {len(results)} architectures.\n")
    print("| Under | Run locally | Right | The rest |\n| --- | --- | --- | --- |")
    for column, title in enumerate(["`ServerCache`", "`ServerAttention`"]):
        by_verdict = collections.defaultdict(list)
        for name, outcomes in results.items():
            verdict = outcomes[column][0]
            if not (name in OUT_OF_SCOPE and verdict == "refused"):
                by_verdict[verdict].append(name)
        local, right = (
            sum(map(len, by_verdict.values())) - len(by_verdict.pop("not local", ())),
            by_verdict.pop("right", ()),
        )
        rest = " ".join(f"{x.capitalize()}: {', '.join(y)}." for x, y in by_verdict.items())
        print(f"| {title} | {local} | {len(right)} | {rest} |")
    sys.exit(any(verdict == "wrong" for x in results.values() for verdict, _ in x))


if __name__ == "__main__":
    main()
