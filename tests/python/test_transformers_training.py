"""Passes without the server's cache, forward and backward, against the same model alone."""

import copy

import pytest
import torch
from transformers import StaticCache
from transformers.masking_utils import create_causal_mask

from attnd.transformers import ServerAttention, ServerCache
from tiny_models import (
    GROUPED,
    KINDS,
    assert_close,
    assert_same,
    build,
    columns,
    generate,
    prompts,
)

pytestmark = pytest.mark.also_embedded


def labelled(inputs):
    """No token is predicted from padding that has nothing before it."""
    mask = inputs["attention_mask"]
    unseen = (mask == 0) | (mask.cumsum(1) == 1)
    return inputs | {"labels": inputs["input_ids"].masked_fill(unseen, -100)}


def gradients(model, inputs):
    model.zero_grad()
    model(**inputs).loss.backward()
    return {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize("family", [*KINDS, "qwen3_5_text", "deepseek_v3"])
@pytest.mark.parametrize("padded", [False, True])
def test_every_gradient_is_the_local_one(client, device, family, padded):
    model, inputs = build(family).to(device).train(), prompts(14, 9 if padded else 14, 14)
    if padded:  # On the left, on the right, and inside a window.
        inputs["attention_mask"][0, 11:] = inputs["attention_mask"][2, 4:7] = 0
    inputs = {name: x.to(device) for name, x in labelled(inputs).items()} | {"use_cache": False}
    with torch.backends.cudnn.flags(enabled=False):  # Its convolutions round to TF32.
        want = gradients(model, inputs)
        with ServerAttention(client, model) as attention:
            got = gradients(model, inputs)
    assert attention.paths.total() == model.config.num_hidden_layers
    for name in want:
        assert_close(got[name], want[name])


@pytest.mark.parametrize(("family", "checkpoints"), [("gpt_oss", False), ("qwen3_next", True)])
def test_training_follows_the_local_loss_curve(client, family, checkpoints):
    # With larger weights a hybrid's curve is chaotic: it doesn't survive a rounding of them.
    model = build(family, initializer_range=0.05).train()
    inputs = labelled(prompts(16, 9, side="right"))
    if checkpoints:
        model.gradient_checkpointing_enable()

    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(20):
            optimizer.zero_grad()
            losses.append(model(**inputs).loss)
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    want = train(copy.deepcopy(model))
    with ServerAttention(client, model):
        assert_close(train(model), want)
    assert want[-1] < 0.6 * want[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"is_causal": False}),
        (
            "llama4_text",
            {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "head_dim": 16}
            | {"num_key_value_heads": 2, "intermediate_size_mlp": 48},
        ),
    ],
)
@torch.no_grad()
def test_bidirectional_and_chunked_masks_are_honoured(client, family, options):
    model, inputs = build(family, **options), prompts(14, 9)
    real, want = inputs["attention_mask"].bool(), model(**inputs).logits
    with ServerAttention(client, model):
        assert_close(model(**inputs).logits[real], want[real])


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("doge", GROUPED),
        (
            "deepseek_v4",  # It appends compressed keys.
            {"layer_types": 2 * ["compressed_sparse_attention"], "moe_intermediate_size": 16}
            | {"n_routed_experts": 2, "num_experts_per_tok": 2, "o_groups": 2, "o_lora_rank": 8},
        ),
    ],
)
def test_a_model_that_works_on_its_mask_gets_a_tensor(client, family, options):
    model, inputs = build(family, **options), prompts(9)
    want = model(**inputs, use_cache=False).logits
    with ServerAttention(client, model):
        assert_close(model(**inputs, use_cache=False).logits, want)


def test_a_mask_of_separate_spans_raises(client):
    model = build()
    with ServerAttention(client, model), pytest.raises(NotImplementedError, match="separate spans"):
        create_causal_mask(
            model.config, torch.ones(1, 9, 32), None, None, and_mask_function=lambda *at: at[3] != 4
        )


@torch.no_grad()
def test_a_static_cache_serves_passes_but_generate_says_to_leave_it_out(client):
    model, inputs = build("gemma2"), prompts(9, 6)
    cache = {next(iter(ServerCache(client, model).as_kwargs())): StaticCache(model.config, 16)}
    with ServerAttention(client, model):
        got = [model(**columns(inputs, *span), **cache).logits for span in [(0, 5), (5, 9)]]
    assert_close(got[1], model(**inputs).logits[:, 5:])
    model = build()
    with ServerAttention(client, model), pytest.raises(NotImplementedError, match="static cache"):
        generate(model, inputs, cache_implementation="static")


@pytest.mark.parametrize("family", KINDS)
def test_the_models_own_cache_still_works(client, family):
    model, inputs = build(family), prompts(9, 2)
    want = generate(model, inputs, num_beams=2)
    with ServerAttention(client, model):
        assert_same(generate(model, inputs, num_beams=2), want)
