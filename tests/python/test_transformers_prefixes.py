"""Prompts that go on from a prefix which another cache, of another copy of the model, has kept."""

import copy
import functools

import pytest
import torch

import attnd
from attnd.transformers import ServerCache
from servers import serve
from tiny_models import (
    IMAGE,
    STRETCHED,
    assert_close,
    assert_same,
    build,
    counting_tokens,
    generate,
    prompts,
    seeing,
)

pytestmark = pytest.mark.also_embedded


@pytest.fixture(autouse=True)
def _forgetting(client):
    with torch.no_grad():
        yield
    client.forget_prefixes()


def prefilled(client, model, inputs):
    """How many tokens the prompt's pass took, in a new cache. The result must be the local one."""
    model, counts = copy.deepcopy(model), []
    want = generate(model, inputs)
    with ServerCache(client, model, keep_prefixes=True) as cache, counting_tokens(model, counts):
        assert_same(generate(model, inputs, cache), want)
        assert len(client.list_sessions()) == len(cache.sessions)
    return counts[0]


def text(*parts):
    ids = torch.cat(parts, 1)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def words(count):
    return prompts(count)["input_ids"]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_only_the_rest_of_a_prompt_is_prefilled(client, family):
    model, system, question = build(family), words(20), words(5)
    assert prefilled(client, model, text(system, question)) == 25
    assert prefilled(client, model, text(system, question)) == 1
    assert prefilled(client, model, text(system, 97 - question)) == 5
    answered = generate(model, text(system, question)).sequences
    assert prefilled(client, model, text(answered, words(3))) == 1 + 3


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2", "bamba"])
def test_a_hybrid_goes_on_from_its_latest_kept_state(client, family):
    model, prompt = build(family), words(12)
    assert prefilled(client, model, text(prompt)) == 12
    answered = generate(model, text(prompt)).sequences
    assert prefilled(client, model, text(answered, words(3))) == 1 + 3
    assert prefilled(client, model, text(answered[:, :15], 97 - answered[:, 15:17])) == 5
    assert prefilled(client, model, text(prompt[:, :9], 97 - prompt[:, 9:])) == 12


@pytest.mark.parametrize(
    ("family", "options"), [("mamba2", {}), ("llama", {"prefill_chunk_size": 4})]
)
def test_a_second_turn_is_right_whatever_generate_skips(client, family, options):
    model = build(family)
    with ServerCache(client, model, keep_prefixes=True) as cache:
        inputs = text(generate(model, text(words(9)), cache, **options).sequences, words(3))
        got = [generate(model, inputs, x, **options) for x in (cache, cache.new())]
    for one in got:
        assert_same(one, generate(model, inputs))


def test_a_padded_batch_finds_what_rows_kept_alone_and_keeps_its_own(client):
    model, system, batch = build("gemma2"), words(20), prompts(26, 23)
    prefilled(client, model, text(system))
    batch["input_ids"][0, :20] = batch["input_ids"][1, 3:23] = system
    assert prefilled(client, model, batch) == 2 * 6
    assert prefilled(client, model, text(batch["input_ids"][1:, 3:])) == 1


def test_direct_passes_keep_and_find(client):
    model, ids = build(), words(12)
    with ServerCache(client, model) as cache:
        model(**cache.inputs_for(ids[:, :8]))
        assert cache.keep_prefix()
        with pytest.raises(ValueError, match="holds tokens already"):
            cache.find_prefix(ids)
        other = cache.new()
        assert other.find_prefix(ids) == 8
        got = model(**other.inputs_for(ids[:, 8:])).logits
        assert cache.new().find_prefix(97 - ids) == 0
    assert_close(got, model(ids).logits[:, 8:])


def test_nothing_is_kept_or_found_unless_it_is_asked_for(client):
    model, inputs = build(), prompts(12)
    with ServerCache(client, model) as cache:
        generate(model, inputs, cache)
    assert client.info().prefixes == 0


@pytest.mark.parametrize(
    "change", ["weight", "config", "eps", "rotary", "position", "mask", "hook"]
)
def test_a_prefix_that_was_made_otherwise_is_not_found(client, change):
    model, inputs = build(), prompts(12)
    prefilled(client, model, inputs)
    if change == "weight":
        model.model.layers[0].self_attn.k_proj.weight.data[0, 0] += 1
    elif change == "config":
        model.config.rms_norm_eps = 0.5
    elif change == "eps":
        model.model.layers[0].input_layernorm.variance_epsilon = 0.5
    elif change == "rotary":  # They are no weights, and a round trip through 16 bits rounds them.
        model.model.rotary_emb.bfloat16().float()
    elif change == "position":
        inputs["position_ids"] = torch.arange(12)[None] * 2 + 1
    elif change == "mask":
        inputs["attention_mask"][0, 1] = 0
    else:
        model.model.layers[0].register_forward_hook(lambda _, given, out: out * 2)
    assert prefilled(client, model, inputs) == 12


def test_what_dropout_or_a_longer_texts_frequencies_made_is_not_kept(client):
    for model, tokens in (
        (build("gpt2", attn_pdrop=0).train(), 12),
        (build(**STRETCHED["llama"]), 30),
    ):
        with ServerCache(client, model) as cache:
            model(words(tokens), **cache.as_kwargs())
            model.eval()
            assert not cache.keep_prefix()
    assert client.info().prefixes == 0


def test_a_cache_starts_again_when_the_rotary_frequencies_are_edited(client):
    model, inputs = build(), prompts(12)
    with ServerCache(client, model) as cache:
        generate(model, inputs, cache)
        model.model.rotary_emb.inv_freq /= 4
        got = generate(model, inputs, cache)
    assert_same(got, generate(model, inputs))


@pytest.mark.parametrize("is_saved", [True, False])
def test_only_a_model_with_the_same_rotary_frequencies_loads_a_cache(client, is_saved):
    model, inputs = build(), prompts(12)
    frequencies = model.model.rotary_emb.inv_freq
    with ServerCache(client, model) as cache:
        length = generate(model, inputs, cache).sequences.shape[1] - 1
        sessions = cache.save() if is_saved else [x.fork() for x in cache.sessions]
    with sessions[0]:
        frequencies *= 1 + 2e-7  # As another machine may round them.
        with ServerCache(client, model) as cache:
            cache.load(sessions)
            assert cache.get_seq_length() == length
        frequencies.copy_(frequencies.bfloat16())
        with ServerCache(client, model) as cache, pytest.raises(ValueError, match="in: rotary"):
            cache.load(sessions)


def test_frequencies_that_positions_stretched_are_not_kept_and_hide_no_prefix(client):
    model, inputs = build(**STRETCHED["llama"]), prompts(8)
    prefilled(client, model, inputs)
    with ServerCache(client, model) as cache:
        model(**inputs, position_ids=torch.arange(8)[None] * 4, **cache.as_kwargs())
        assert not cache.keep_prefix()
    assert prefilled(client, model, inputs) == 1


@pytest.mark.parametrize("noise", ["a later pass", "one module"])
def test_what_any_dropout_touched_is_not_kept(client, noise):
    model = build("gpt2", attn_pdrop=0)
    with ServerCache(client, model) as cache:
        model.transformer.drop.train(noise == "one module")  # As an adapter's is, when it is new.
        model(**cache.inputs_for(words(4)))
        model.train(noise == "a later pass")(**cache.inputs_for(words(4)))
        model.eval()
        assert not cache.keep_prefix()


def test_an_adapter_that_begins_within_the_prompt_reuses_nothing(client):
    def scale(module, given, out, alora_offsets):
        return torch.cat([out[:, :-alora_offsets], 2 * out[:, -alora_offsets:]], 1)

    scale.__module__ = "peft.tuners.lora.model"  # Its activated LoRA has such a hook.
    model, inputs = build(), prompts(12)
    layer = model.model.layers[0].self_attn.k_proj
    for tokens in (8, 3):
        with layer.register_forward_hook(functools.partial(scale, alora_offsets=tokens)):
            assert prefilled(client, model, inputs) == 12


def test_a_search_that_finds_no_room_leaves_the_prompt_to_be_prefilled():
    model, system = build(), words(12)
    with serve("--max-sessions", "1") as address, attnd.connect(address) as client:
        prefilled(client, model, inputs := text(system, words(4)))
        with ServerCache(client, model, keep_prefixes=True) as cache:
            model(**cache.inputs_for(system))
            got = generate(model, inputs, cache)
    assert_same(got, generate(model, inputs))


@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_a_session_that_was_found_has_a_record_after_its_first_pass(client, family):
    model, ids = build(family), words(10)
    with ServerCache(client, model) as cache:
        model(**cache.inputs_for(ids[:, :8]))
        cache.keep_prefix()
        crashed = cache.new()
        assert crashed.find_prefix(ids[:, :9]) == 8
        model(**crashed.inputs_for(ids[:, 8:9]))
        cache.load([client.resume_session(crashed.sessions[0].id)])
        got = model(**cache.inputs_for(ids[:, 9:])).logits
    assert_close(got, model(ids).logits[:, 9:])


def test_another_image_under_the_same_ids_is_not_found(client):
    model = seeing("llava", ["full_attention"])
    inputs = text(words(3) % 90, torch.full((1, 4), IMAGE), words(5) % 90)
    for image in torch.randn(2, 1, 3, 8, 8):
        assert prefilled(client, model, inputs | {"pixel_values": image}) >= 9
