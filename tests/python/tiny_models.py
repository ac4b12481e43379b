"""Small random models, which need no download, and comparisons with their local results.

Their weights are large, and their windows and caps small, so that a wrong one moves the logits.
"""

from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from attnd.transformers import ServerCache
from oracle import TOLERANCE, error

SMALL = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
SMALL |= {"tie_word_embeddings": False}  # Else a random model only repeats its last token.
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
MIXED = GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
LATENT = {"intermediate_size": 48, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 9},
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12},
    "mimo_v2_flash": MIXED | {"head_dim": 24, "v_head_dim": 8, "mlp_layer_types": 2 * ["dense"]},
    "qwen3_next": HYBRID | EXPERTS,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
MAMBA |= {"mamba_n_groups": 2, "intermediate_size": 48, "num_key_value_heads": 2}
HYBRIDS = {
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": 8},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "ssm_in_multiplier": 0.5},
    "nemotron_h": GROUPED
    | {"num_hidden_layers": 3, "hybrid_override_pattern": "M-*", "mamba_num_heads": 8}
    | {"mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8},
    "kimi_linear": LATENT
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": 2 * ["dense"]}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
    | {"linear_num_heads": 2, "linear_head_dim": 16},
    "olmo_hybrid": HYBRID,
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
}
# Layers that use an earlier one's keys, and attention in chunks.
BORROWING = {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"]}
BORROWING |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "vocab_size_per_layer_input": 97}
UNUSUAL = {
    "gemma4_text": MIXED | BORROWING | {"hidden_size_per_layer_input": 8},
    "llama4_text": GROUPED
    | {"intermediate_size_mlp": 32, "moe_layers": [], "attention_chunk_size": 4},
}
# One with every option of a softmax layer but sinks, one with sinks, and a hybrid.
KINDS = ["gemma2", "gpt_oss", "qwen3_next"]
# Settings under which the rotary frequencies change after 18 tokens.
FACTORS = {"short_factor": 8 * [1.0], "long_factor": 8 * [4.0], "factor": 4.0}
LONG_ROPE = {"original_max_position_embeddings": 18}
STRETCHED = {
    "llama": {"max_position_embeddings": 18}
    | {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}},
    "phi3": {"hidden_size": 64, "intermediate_size": 32, "max_position_embeddings": 72}
    | {"rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0} | FACTORS | LONG_ROPE}
    | LONG_ROPE,
}
IMAGE = 96
VISION = {"hidden_size": 16, "intermediate_size": 16}
ENCODER = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma3": ENCODER | {"image_size": 32},
    "llava": ENCODER | {"image_size": 8, "patch_size": 4},
    "qwen3_5": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2},
}
GREEDY = {"do_sample": False, "max_new_tokens": 8}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def configure(family, **options):
    return AutoConfig.for_model(
        family, **SMALL | (FAMILIES | HYBRIDS | UNUSUAL).get(family, {}) | options
    )


def build(family="llama", **options):
    config = configure(family, **options)
    return sharpen(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def seeing(family, layer_types=None):
    """A model with a vision tower. With `layer_types`, an image is four tokens of IMAGE."""
    text, options = {}, {}
    if layer_types:
        text = {"layer_types": layer_types, "num_hidden_layers": len(layer_types)}
        options = {"image_token_id": IMAGE}
    if layer_types and family == "qwen3_5":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        text["rope_parameters"] = rope | {"partial_rotary_factor": 1.0}
    text = configure("llama" if family == "llava" else f"{family}_text", **text).to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(TOWERS[family]))
    config.update(options)
    return sharpen(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


@torch.no_grad()
def sharpen(model):
    """Makes sinks matter, and recurrent states last."""
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.normal_(1, 2)
        elif name.endswith("A_log"):
            weight.uniform_(-4, -1)
    return model.eval()


def prompts(*lengths, side="left"):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    ids = torch.randint(1, SMALL["vocab_size"], mask.shape)
    return {"input_ids": ids * mask, "attention_mask": mask}


def columns(inputs, start, end=None):
    """The arguments of a pass over those columns, after a cache of the earlier ones."""
    return {
        "input_ids": inputs["input_ids"][:, start:end],
        "attention_mask": inputs["attention_mask"][:, :end],
    }


def counting_tokens(model, counts):
    """Within it, each pass adds its number of tokens. A hook would keep them from being reused."""
    embedding = model.get_input_embeddings()
    embed = embedding.forward
    return mock.patch.object(embedding, "forward", lambda x: counts.append(x.numel()) or embed(x))


def assert_close(got, want):
    assert got.shape == want.shape
    assert error(got.detach().cpu(), want.detach().cpu()) <= TOLERANCE[torch.float32]


def assert_same(got, want):
    assert got.sequences.equal(want.sequences)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


def generate(model, inputs, cache=None, **options):
    torch.manual_seed(1)
    given = {} if cache is None else cache.as_kwargs()
    return model.generate(**inputs, **given, **GREEDY | LOGITS | options)


def assert_generates_as_locally(client, model, inputs, **options):
    """Gives what the server then held."""
    want = generate(model, inputs, **options)
    with ServerCache(client, model) as cache:
        assert_same(generate(model, inputs, cache, **options), want)
        assert len(client.list_sessions()) == len(cache.sessions)
        return [session.info() for session in cache.sessions]
