"""Documents that share a row, against each of them alone in the same model."""

import itertools

import pytest
import torch
from transformers import AutoModel, DataCollatorWithFlattening

from attnd.transformers import ServerAttention, ServerCache
from tiny_models import GROUPED, STRETCHED, assert_close, build, configure, prompts, seeing, sharpen

pytestmark = pytest.mark.also_embedded

LENGTHS = [[9, 1, 1, 2, 7], [3, 17]]
ENCODER = {"intermediate_size": 48, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
MODELS = {
    "gemma2": {},
    "gpt2": {},
    "qwen3_next": {},
    "qwen3_5_text": {},
    "bert": ENCODER,
    "modernbert": ENCODER | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    # These mix tokens in ways of their own: a convolution, Mamba-2, and chunks.
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "bamba": GROUPED | MAMBA | {"attn_layer_indices": [1]},
    "llama4_text": GROUPED
    | {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 8},
}


def backbone(family):
    config = configure(family, **MODELS[family])
    return sharpen(AutoModel.from_config(config, attn_implementation="eager"))


def marked_by(marks, lengths=LENGTHS):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    offsets = torch.tensor([0, *itertools.accumulate(itertools.chain(*lengths))]).int()
    return {
        "positions": {"position_ids": positions},
        "and a mask": {"position_ids": positions, "attention_mask": torch.ones_like(positions)},
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 17},
        "numbers": {"seq_idx": (positions == 0).cumsum(1).int()},
    }[marks]


def alone(function, ids, lengths=LENGTHS):
    rows = [row[None].split(n, 1) for row, n in zip(ids, lengths, strict=True)]
    return torch.cat([torch.cat([function(x) for x in row], 1) for row in rows])


@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_each_document_gets_what_it_would_alone(client, device, family):
    model, ids = backbone(family).to(device), prompts(20, 20)["input_ids"].to(device)
    with torch.backends.cudnn.flags(enabled=False):  # Its convolutions round to TF32.
        want = alone(lambda x: model(x).last_hidden_state, ids)
        for marks in ("positions", "and a mask", "offsets", "numbers"):
            inputs = {n: torch.as_tensor(x, device=device) for n, x in marked_by(marks).items()}
            with ServerAttention(client, model) as attention:
                got = model.forward(ids, **inputs, output_hidden_states=True)
            assert_close(got.last_hidden_state, want)
            assert {x.shape for x in got.hidden_states} == {want.shape}
            if family not in ("lfm2", "bamba", "llama4_text") and marks == "positions":
                assert attention.paths.total() == model.config.num_hidden_layers


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "lfm2"])
@pytest.mark.parametrize(
    "options", [{}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}]
)
def test_a_collators_batch_has_the_gradients_of_its_documents(client, family, options):
    model, documents = (
        build(family, **MODELS.get(family, {})),
        prompts(20)["input_ids"].split([12, 8], 1),
    )
    batch = DataCollatorWithFlattening(**options)([{"input_ids": x[0]} for x in documents])
    loss = sum(model(x, labels=x).loss * (x.shape[1] - 1) / 18 for x in documents)
    want = torch.autograd.grad(loss, [*model.parameters()])
    if options:
        model.gradient_checkpointing_enable()
    with ServerAttention(client, model.train()):
        model(**batch).loss.backward()
    for weight, gradient in zip(model.parameters(), want, strict=True):
        assert_close(weight.grad, gradient)


@pytest.mark.parametrize("family", ["modernbert", "qwen3_5_text"])
@pytest.mark.parametrize("marks", ["offsets", "and a mask"])
def test_padding_after_the_last_document_has_zero_gradients(client, family, marks):
    model, embeddings, lengths = backbone(family), torch.randn(1, 20, 32), [[9, 6]]
    want = alone(lambda x: model(inputs_embeds=x).last_hidden_state, embeddings[:, :15], lengths)
    inputs = marked_by(marks, lengths)
    if marks == "and a mask":
        inputs = {name: torch.nn.functional.pad(x, (0, 5)) for name, x in inputs.items()}
    with ServerAttention(client, model):
        got = model(inputs_embeds=embeddings.requires_grad_(), **inputs).last_hidden_state[:, :15]
        (got * torch.randn_like(got)).sum().backward()
    assert_close(got, want)
    assert embeddings.grad.any(2).tolist() == [[True] * 15 + [False] * 5]


@pytest.mark.parametrize("family", STRETCHED)
@pytest.mark.parametrize("marks", ["positions", "offsets"])
@torch.no_grad()
def test_each_document_has_the_rotary_frequencies_of_its_own_length(client, family, marks):
    model, ids, lengths = build(family, **STRETCHED[family]), prompts(30)["input_ids"], [[9, 21]]
    want = alone(lambda x: model(x).logits, ids, lengths)
    with ServerAttention(client, model):
        assert_close(model(ids, **marked_by(marks, lengths)).logits, want)


@torch.no_grad()
def test_esm_counts_the_mask_tokens_of_each_document(client):
    options = {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 5}
    config = configure("esm", intermediate_size=32, **options)
    model, ids = AutoModel.from_config(config).eval(), prompts(20, 20)["input_ids"]
    ids[0, 3] = config.mask_token_id
    want = alone(lambda x: model(x).last_hidden_state, ids)
    with ServerAttention(client, model):
        for marks in ("positions", "offsets"):
            assert_close(model(ids, **marked_by(marks)).last_hidden_state, want)


@torch.no_grad()
def test_a_mask_that_numbers_the_documents_scales_no_token(client):
    model, ids, inputs = build("qwen3_next"), prompts(20, 20)["input_ids"], marked_by("positions")
    want = alone(lambda x: model(x).logits, ids)
    with ServerAttention(client, model):
        numbers = marked_by("numbers")["seq_idx"]
        assert_close(model(ids, **inputs, attention_mask=numbers).logits, want)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@torch.no_grad()
def test_the_text_of_a_multimodal_model(client, family):
    model, ids = seeing(family), prompts(20, 20)["input_ids"]
    want = alone(lambda x: model(x).logits, ids)
    with ServerAttention(client, model):
        for marks in ("positions", "offsets"):
            assert_close(model(ids, **marked_by(marks)).logits, want)


@torch.no_grad()
def test_the_positions_of_padding_begin_no_document(client):
    model, inputs = build("qwen3_next"), prompts(12, 7, 12)
    mask = inputs["attention_mask"]
    mask[0, 9:] = mask[2, 3:6] = 0
    for filler in (0, 1):
        inputs["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, filler)
        want = model(**inputs).logits
        with ServerAttention(client, model):
            assert_close(model(**inputs).logits, want)


@torch.no_grad()
def test_what_cannot_be_kept_apart_raises(client):
    model, inputs = build(), prompts(9, 4)
    ids, offsets = inputs["input_ids"], torch.tensor([0, 4, 9, 13])
    with ServerCache(client, model) as cache:
        for change, kind, words in [
            (cache.as_kwargs(), NotImplementedError, "a cache of packed documents"),
            ({"cu_seq_lens_k": offsets + 1}, NotImplementedError, "differs from cu_seq_lens_q"),
            ({"cu_seq_lens_q": offsets * 2}, ValueError, "at most the batch's 18 tokens"),
            ({"cu_seq_lens_q": offsets.flip(0)}, ValueError, "must rise from 0"),
            ({"attention_mask": inputs["attention_mask"]}, ValueError, "seems to leave out"),
        ]:
            with pytest.raises(kind, match=words):
                model(ids, **{"cu_seq_lens_q": offsets} | change)
        assert cache.get_seq_length() == 0
