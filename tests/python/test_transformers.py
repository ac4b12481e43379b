"""`generate` with its cache in the server, against the same model alone."""

from collections import Counter

import pytest
import torch

from attnd.transformers import ServerCache
from oracle import error
from tiny_models import (
    FAMILIES,
    KINDS,
    assert_close,
    assert_generates_as_locally,
    assert_same,
    build,
    columns,
    generate,
    prompts,
    seeing,
)

pytestmark = pytest.mark.also_embedded


@pytest.mark.parametrize("family", FAMILIES)
def test_a_left_padded_batch_gets_the_local_logits(client, family):
    held = assert_generates_as_locally(client, build(family), prompts(9, 4, 1))
    assert [session.layers[1].length for session in held] == [16, 11, 8], "padding was stored"


@pytest.mark.parametrize("family", KINDS)
def test_a_right_padded_batch_does_too(client, family):
    assert_generates_as_locally(
        client, build(family, sliding_window=20), prompts(9, 4, side="right")
    )


@pytest.mark.parametrize("family", KINDS)
def test_chunks_of_a_prompt_may_be_all_padding(client, family):
    inputs = {name: torch.nn.functional.pad(x, (3, 0)) for name, x in prompts(11, 2).items()}
    assert_generates_as_locally(client, build(family), inputs, prefill_chunk_size=3)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_sampling_draws_the_local_tokens(client, family):
    options = {"do_sample": True, "num_return_sequences": 3}
    assert len(assert_generates_as_locally(client, build(family), prompts(9, 4), **options)) == 6


@pytest.mark.parametrize("family", KINDS)
def test_beams_take_at_most_a_fork_and_a_delete_for_each_token(client, family, monkeypatch):
    calls, call = Counter(), client._executor.call

    def count(request, **options):
        calls[request.method] += 1
        return call(request, **options)

    monkeypatch.setattr(client._executor, "call", count)
    options = {"num_beams": 3, "num_return_sequences": 2}
    assert_generates_as_locally(client, build(family), prompts(9, 4), **options)
    assert calls["CreateSession"] == 1
    assert 3 < calls["ForkSession"] == calls["DeleteSession"] <= 1 + 8


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("drafter", ["assistant", "lookup"])
def test_rejected_drafts_are_taken_back(client, family, drafter, monkeypatch):
    model, inputs = build(family), prompts(96)  # Past a page, which a window lets go.
    inputs["input_ids"] = 1 + torch.randperm(96)[None]  # Any token can be looked up.
    if getattr(model, "_is_stateful", False):
        pytest.skip("this version of transformers has no assisted decoding for hybrid models")
    want = generate(model, inputs, max_new_tokens=12)
    if drafter == "lookup":
        options = {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}
    else:
        options = {"assistant_model": build()}
        options["assistant_model"].generation_config.update(
            num_assistant_tokens=4, assistant_confidence_threshold=0
        )
    with ServerCache(client, model, rollback_tokens=0) as cache:
        crops, crop = [], cache.crop
        monkeypatch.setattr(cache, "crop", lambda tokens: (crops.append(tokens), crop(tokens)))
        assert_same(generate(model, inputs, cache, max_new_tokens=12, **options), want)
    assert min(crops) <= -3


def second_turn(first, inputs, *lengths):
    turn, answer = prompts(*lengths), first.sequences[:, inputs["input_ids"].shape[1] :]
    masks = inputs["attention_mask"], torch.ones_like(answer), turn["attention_mask"]
    return {
        "input_ids": torch.cat([first.sequences, turn["input_ids"]], 1),
        "attention_mask": torch.cat(masks, 1),
    }


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gemma2"])
def test_a_second_turn_goes_on_from_the_cache_and_reset_starts_again(client, family):
    model, inputs = build(family), prompts(9, 4)
    with ServerCache(client, model) as cache:
        first = generate(model, inputs, cache)
        longer = second_turn(first, inputs, 2, 7)
        second = generate(model, longer, cache)
        cache.reset()
        assert client.list_sessions() == []
        assert_same(generate(model, inputs, cache), first)
    assert_same(second, generate(model, longer))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_caches_its_text(client, family):
    model, inputs = seeing(family), prompts(9, 4)
    if family == "gemma3":  # As its processor gives them. They make its masks custom ones.
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    assert_generates_as_locally(client, model, inputs)
    with ServerCache(client, model):
        assert model.config.vision_config._attn_implementation == "eager"


@pytest.mark.parametrize("family", KINDS)
def test_a_model_on_the_gpu(client, family):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    model = build(family).cuda()
    inputs = {name: x.cuda() for name, x in prompts(70, 4).items()}
    with torch.backends.cudnn.flags(enabled=False):  # Its convolutions round to TF32.
        assert_generates_as_locally(client, model, inputs, num_beams=3)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_bfloat16_is_as_near_to_float32_as_it_is_locally(client, device, family, autocast):
    shapes = {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    model = build(family, initializer_range=0.1, **shapes).to(device)
    inputs = {name: x.to(device) for name, x in prompts(20, 12).items()}
    want = model(**inputs).logits[:, 10:].cpu()
    if not autocast:
        model.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        local = model(**inputs).logits[:, 10:].cpu()
        with ServerCache(client, model) as cache:
            spans = (0, 19), (19, 20)
            got = [model(**columns(inputs, *x), **cache.as_kwargs()).logits for x in spans]
            assert {x.spec.dtype for x in cache.sessions[0].info().layers} == {"bfloat16"}
    assert error(torch.cat(got, 1)[:, 10:].cpu(), want) <= 2 * error(local, want)


@torch.no_grad()
def test_each_step_is_counted_and_timed(client):
    model, inputs, times = build("qwen3_next"), prompts(9, 9), []
    with ServerCache(client, model, on_step=times.append) as cache:
        got = model(inputs["input_ids"], **cache.as_kwargs()).logits
    assert len(times) == cache.paths.total() == 3
    assert_close(got, model(**inputs).logits)
