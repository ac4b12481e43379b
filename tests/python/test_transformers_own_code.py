"""Models that attend with code of their own, add a bias to their scores, or keep a past locally."""

import copy

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM

from attnd.transformers import ServerAttention, ServerCache
from oracle import TOLERANCE, error
from tiny_models import (
    FAMILIES,
    MIXED,
    SMALL,
    assert_close,
    assert_generates_as_locally,
    assert_same,
    build,
    columns,
    configure,
    counting_tokens,
    generate,
    prompts,
)

pytestmark = pytest.mark.also_embedded

OWN_CODE = {
    "bloom": {},
    "falcon": {"alibi": True},
    "mpt": {"max_seq_len": 64, "use_cache": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "xglm": {"ffn_dim": 32, "init_std": 0.2},
}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def t5():
    shape = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 1}
    config = configure("t5", **shape)
    return AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()


@torch.enable_grad()
def gradients(model, **inputs):
    model.zero_grad()
    logits = model(**inputs, use_cache=False).logits
    logits.logsumexp(-1).mean().backward()
    return logits, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize("family", OWN_CODE)
def test_it_generates_beams_from_padded_rows_with_its_keys_in_the_server(client, device, family):
    model = build(family, **OWN_CODE[family]).to(device)
    inputs = {name: x.to(device) for name, x in prompts(12, 7).items()}
    held = assert_generates_as_locally(client, model, inputs, num_beams=2)
    assert [x.tokens for x in held] == [19, 19, 14, 14]


@pytest.mark.parametrize("family", [*OWN_CODE, "t5"])
def test_every_layer_trains_through_the_server(client, family):
    model, inputs = (
        t5() if family == "t5" else build(family, **OWN_CODE[family]),
        prompts(9, 5, side="right"),
    )
    inputs |= {"decoder_input_ids": prompts(4, 4)["input_ids"]} if family == "t5" else {}
    want = gradients(model, **inputs)
    with ServerAttention(client, model) as remote:
        got = gradients(model, **inputs)
    assert remote.paths.total() == (6 if family == "t5" else 2)
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("family", OWN_CODE)
def test_its_masks_are_understood_in_float16(client, family):
    model, inputs = build(family, **OWN_CODE[family]).half(), prompts(12, 7)
    want = model(**inputs).logits
    with ServerCache(client, model) as cache:
        assert error(model(**inputs, **cache.as_kwargs()).logits, want) <= TOLERANCE[torch.float16]


def test_masked_tokens_get_what_they_do_locally_and_a_prompt_is_reused(client):
    model, inputs, counts = build("bloom"), prompts(12, 9), []
    inputs["attention_mask"][0, 7] = 0
    want = model(**inputs).logits
    with ServerCache(client, model) as cache:
        got = [model(**columns(inputs, *x), **cache.as_kwargs()).logits for x in [(0, 6), (6, 10)]]
        with counting_tokens(model, counts):
            generated = generate(model, inputs, cache)
        cache.reset()
        model(**columns(inputs, 0, 2), **cache.as_kwargs())
        with pytest.raises(NotImplementedError, match="only padding"):
            model(**columns(inputs, 2), **cache.as_kwargs())
    sees = inputs["attention_mask"][:, :10].cumsum(1) > 0
    assert_close(torch.cat(got, 1)[sees], want[:, :10][sees])
    assert_same(generated, generate(model, inputs))
    assert counts[0] == 2 * 2


def test_passes_that_would_repeat_cached_tokens_raise(client):
    model, inputs = build("bloom"), prompts(9)
    with ServerCache(client, model) as cache:
        with pytest.raises(ValueError, match="use_cache=True"):
            generate(model, inputs, cache, use_cache=False)
        model(**columns(inputs, 0, 4), **cache.as_kwargs())
        with pytest.raises((ValueError, NotImplementedError)):
            model(**inputs, **cache.as_kwargs())
        assert cache.get_seq_length() == 4


def twisted(twist):
    """A model whose second layer does that to its scores."""

    def attention(q, k, v, mask):
        weights = functional.softmax(twist(q @ k.transpose(2, 3)) + mask, dim=-1)
        return weights @ v, weights

    model = build("gpt_neo", **OWN_CODE["gpt_neo"])
    model.transformer.h[1].attn.attention._attn = attention
    return model


def tempered(scores):
    return scores.tanh()


def written(scores):
    scores[..., 0] = 1
    return scores


def filled(scores):
    return scores.masked_fill(torch.eye(scores.shape[-1]).bool(), -1.0)


def rebiased(scores):
    biased = scores + (bias := torch.zeros(scores.shape[-1]))
    bias += torch.arange(len(bias))
    return biased


def written_through_a_view(scores):
    scores.view(-1, *scores.shape[2:])[:, 1:].add_(torch.arange(scores.shape[-1]))
    return scores


@pytest.mark.parametrize("twist", [tempered, written, filled, rebiased, written_through_a_view])
def test_scores_that_are_used_otherwise_stay_local_or_are_refused(client, twist):
    model, inputs = twisted(twist), prompts(9)
    want = model(**inputs).logits
    with ServerAttention(client, model) as remote, torch.inference_mode():
        assert_close(model(**inputs).logits, want)
    assert remote.paths.total() == 1
    with pytest.raises(NotImplementedError, match="cached keys"), ServerCache(client, model):
        pass


@pytest.mark.parametrize(
    "twist",
    [
        torch.no_grad()(lambda x: x * 2),
        lambda x: x - torch.no_grad()(torch.amax)(x, -1, keepdim=True),
    ],
    ids=["scaled", "shifted"],
)
def test_a_layer_may_turn_gradients_off_for_a_while(client, twist):
    model, inputs = twisted(twist), prompts(9)
    want = gradients(model, **inputs)[1]
    with ServerAttention(client, model):
        assert_close(gradients(model, **inputs)[1], want)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_dropout_follows_the_seed_through_checkpointing(client, family):
    none = dict.fromkeys(["resid_pdrop", "embd_pdrop", "hidden_dropout"], 0.0)
    model, inputs = build(family, attn_pdrop=0.3, attention_dropout=0.3, **none), prompts(9)

    def seeded(seed):
        torch.manual_seed(seed)
        return gradients(model, **inputs)[1]

    with ServerAttention(client, model):
        plain = seeded(1)
        model.train()
        first, other = seeded(1), seeded(2)
        model.gradient_checkpointing_enable()
        assert_close(seeded(1), first)
    assert not any(torch.allclose(first, x, atol=1e-3) for x in (plain, other))


def test_t5_generates_with_its_position_bias(client, device):
    model, inputs = t5().to(device), {n: x.to(device) for n, x in prompts(12, 7).items()}
    want = generate(model, inputs, num_beams=3)
    with ServerCache(client, model) as cache:
        for _ in range(2):
            assert_same(generate(model, inputs, cache, num_beams=3), want)


@pytest.mark.parametrize("change", ["reset", "batch_select_indices"])
def test_a_copy_of_a_cache_drops_the_encoders_keys_with_its_rows(client, change):
    model, ids, rows = t5(), prompts(4, 4)["input_ids"], torch.tensor([1, 0])
    encoded = model.get_encoder()(**prompts(7, 7))[0]
    want = model(encoder_outputs=(encoded[rows],), decoder_input_ids=ids[rows]).logits
    with ServerCache(client, model) as cache:
        ((name, first),) = cache.as_kwargs().items()
        model(encoder_outputs=(encoded,), decoder_input_ids=ids[:, :3], **{name: first})
        twin = copy.deepcopy(first)
        getattr(twin, change)(*([] if change == "reset" else [rows]))
        rest = ids[rows, twin.get_seq_length() :]
        got = model(encoder_outputs=(encoded[rows],), decoder_input_ids=rest, **{name: twin}).logits
    assert_close(got[:, -1], want[:, -1])


def test_t5gemma_generates_though_it_makes_its_own_cache_for_the_encoder(client):
    half = SMALL | MIXED
    config = configure("t5gemma", encoder=dict(half), decoder=dict(half), decoder_start_token_id=1)
    model = AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    inputs = prompts(12, 7, side="right")
    want = generate(model, inputs, num_beams=2)
    with ServerCache(client, model) as cache:
        assert_same(generate(model, inputs, cache, num_beams=2), want)


def test_a_four_dimensional_mask_serves_a_cache_whose_tokens_are_then_never_reused(client):
    model, ids, counts = build(), prompts(9)["input_ids"], []
    mask = torch.randn(1, 4, 9, 9) + torch.full((9, 9), -torch.inf).triu(1)
    want = model(ids, attention_mask=mask).logits
    with ServerCache(client, model) as cache:
        first = model(ids[:, :5], attention_mask=mask[..., :5, :5], **cache.as_kwargs()).logits
        rest = model(ids[:, 5:], attention_mask=mask[..., 5:, :], **cache.as_kwargs()).logits
        with counting_tokens(model, counts):
            generate(model, {"input_ids": ids}, cache)
    assert_close(torch.cat([first, rest], 1), want)
    assert counts[0] == 9


def jamba_cache(client, model):
    if not hasattr(ServerCache, "get_conv_state"):
        pytest.skip("this transformers' Jamba reaches into the cache's layers")
    return ServerCache(client, model)


def test_attention_that_an_indexer_picks_keeps_its_latents_in_the_server(client):
    if not hasattr(ServerCache, "update_compressed_states"):
        pytest.skip("this transformers' indexer reaches into the cache's layers")
    model = build("deepseek_v32", **FAMILIES["deepseek_v3"], index_topk=5, index_head_dim=16)
    held = assert_generates_as_locally(client, model, prompts(12, 7), num_beams=2)
    assert all(layer.spec.latent for layer in held[0].layers)


def test_a_past_that_stays_local_follows_beams_and_copies(client):
    model, inputs = build("jamba", **JAMBA), prompts(12, 7)
    want, logits = generate(model, inputs, num_beams=2), model(**inputs).logits
    with jamba_cache(client, model) as cache:
        for _ in range(2):
            assert_same(generate(model, inputs, cache, num_beams=2), want)
        cache.reset()
        model(**columns(inputs, 0, 11), **cache.as_kwargs())
        for own in (copy.deepcopy(cache), cache):
            assert_close(model(**columns(inputs, 11), **own.as_kwargs()).logits, logits[:, 11:])


def test_a_past_that_stays_local_never_goes_back(client):
    model, inputs = build("jamba", **JAMBA), prompts(9)
    with jamba_cache(client, model) as cache:
        model(**columns(inputs, 0, 6), **cache.as_kwargs())
        for call in (cache.save, lambda: cache.crop(-1), lambda: cache.join(cache.new())):
            with pytest.raises(NotImplementedError, match="whose past is local"):
                call()
        hook = model.model.layers[0].register_forward_hook(lambda *_: 1 / 0)
        with hook, pytest.raises(ZeroDivisionError):
            model(**columns(inputs, 6, 7), **cache.as_kwargs())
        with pytest.raises(ValueError, match="failed half way"):
            model(**columns(inputs, 6, 7), **cache.as_kwargs())
        got = generate(model, inputs, cache)
    assert_same(got, generate(model, inputs))
