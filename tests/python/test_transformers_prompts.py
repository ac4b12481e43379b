"""`generate` from a cache that holds another text, against the same model with no cache."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import DynamicCache, EncoderDecoderCache

from attnd.transformers import ServerCache
from tiny_models import IMAGE, STRETCHED, assert_same, build, columns, generate, prompts, seeing

pytestmark = pytest.mark.also_embedded


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # It rounds to TF32.
        yield


def reused(model, inputs, cache, whole=None, **options):
    """Checks the result, and gives how many tokens came from the cache."""
    held, layer = [], model.get_decoder().layers[0]
    forward = layer.forward

    def watched(*args, **kwargs):  # A hook would make `generate` start again.
        held.append(cache.get_seq_length())
        return forward(*args, **kwargs)

    with mock.patch.object(layer, "forward", watched):
        got = generate(model, inputs, cache, **options)
    want = generate(cache.twin, whole or inputs, **options)
    got.sequences, want.sequences = got.sequences[:, -8:], want.sequences[:, -8:]
    assert_same(got, want)
    return held[0]


def caching(client, model, **options):
    """A cache with a `twin` of its model, which stays local."""
    cache = ServerCache(client, model, **options)
    cache.twin = copy.deepcopy(model)
    return cache


def edited(inputs, column, length, row=-1):
    more = prompts(*[length] * len(inputs["input_ids"]))
    new = {n: torch.cat([x, more[n].to(x)], 1)[:, :length] for n, x in inputs.items()}
    new["input_ids"][row, column] = new["input_ids"][row, column] % 90 + 1
    return new


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("lengths", [(12,), (12, 9)], ids=str)
def test_an_edited_prompt_goes_back_to_the_common_prefix(client, device, family, lengths):
    model = build(family).to(device)
    inputs = {name: x.to(device) for name, x in prompts(*lengths).items()}
    with caching(client, model) as cache:
        generate(model, inputs, cache)
        for column, length in [(10, 30), (8, 37), (6, 9), (0, 9)]:  # Longer, as long, shorter.
            inputs = edited(inputs, column, length, row=-1 if column else 0)
            assert reused(model, inputs, cache) == (0 if family == "qwen3_next" else column)
        assert reused(model, inputs, cache) == (0 if family == "qwen3_next" else 8)
        assert len(client.list_sessions()) == len(lengths)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_a_prompt_that_goes_on_from_the_cache_reuses_all_of_it(client, family):
    model, inputs = build(family), {"input_ids": prompts(9)["input_ids"]}
    with caching(client, model) as cache:
        model(inputs["input_ids"][:, :3], **cache.as_kwargs())
        model.model(inputs["input_ids"][:, 3:5], **cache.as_kwargs())
        assert reused(model, inputs, copy.deepcopy(cache), num_beams=2) == 5
        longer = {"input_ids": generate(model, inputs, cache).sequences}
        assert reused(model, longer, cache) == 16


def test_a_window_that_has_let_its_tokens_go_starts_again(client):
    model, inputs = build("mistral"), prompts(200)
    with caching(client, model, rollback_tokens=20) as cache:
        generate(model, inputs, cache)
        assert reused(model, edited(inputs, 195, 200), cache) == 195
        assert reused(model, edited(inputs, 100, 200), cache) == 0


@pytest.mark.parametrize("family", STRETCHED)
def test_a_length_with_other_rotary_frequencies_starts_again(client, family):
    model, inputs = build(family, **STRETCHED[family]), prompts(40)
    with caching(client, model) as cache:
        if family == "phi3":  # With a cache of its own, transformers 5.17 loses the text there.
            cache.twin.generation_config.use_cache = False
        held = [reused(model, columns(inputs, 0, n), cache) for n in (30, 8, 9, 15, 40)]
        assert held == [0, 0, 8, 9, 0]
        assert cache.get_seq_length() == 47


def test_each_row_goes_on_from_the_cached_row_that_shares_most_with_it(client):
    model, inputs = build(), prompts(9, 9)
    with caching(client, model) as cache:
        best = generate(model, inputs, cache, num_beams=3).sequences
        assert reused(model, {"input_ids": best.flip(0)}, cache) > 9
        assert reused(model, {"input_ids": best[:1]}, cache, num_beams=2) == 16
        assert len(client.list_sessions()) == 2


def test_copies_crops_and_loaded_caches_know_their_own_tokens(client):
    model, inputs = build(), prompts(12)
    other = edited(inputs, 7, 12)
    with caching(client, model) as cache:
        generate(model, inputs, cache)
        assert reused(model, other, copy.deepcopy(cache)) == 7
        assert reused(model, inputs, copy.deepcopy(cache)) == 11
        cache.crop(5 - cache.get_seq_length())
        ids = other["input_ids"][:, 5:10].clone()
        model(ids, **cache.as_kwargs())
        ids.copy_(inputs["input_ids"][:, 5:10])  # The cache must have a copy of its own.
        saved = cache.save()
        assert reused(model, other, cache) == 10
    with saved[0], caching(client, model) as cache:
        cache.load(saved)
        assert reused(model, inputs, cache) == 7


def test_other_positions_masks_and_token_types_are_another_text(client):
    model, inputs = build("gpt2"), prompts(12, 12)
    model.get_decoder().layers = model.transformer.h
    late = (torch.arange(12) >= 6).long().expand(2, -1)
    changes = [
        ({"position_ids": torch.arange(12) + 3 * late}, 6),
        ({"attention_mask": 1 - torch.eye(12).long()[4:6]}, 4),
        ({"token_type_ids": late}, 0),
    ]
    with caching(client, model) as cache:
        generate(model, inputs, cache)
        for change, kept in changes:
            assert reused(model, inputs | change, copy.deepcopy(cache)) == kept
        padded = prompts(12, 9)
        cache.reset()
        model(**columns(padded, 0, 8), **cache.as_kwargs())  # Its positions count the padding.
        assert reused(model, padded, cache) == 3


def test_embeddings_are_compared_by_their_values(client, device):
    model, embeddings = build().to(device), torch.randn(2, 12, 32, device=device)
    with caching(client, model) as cache:
        generate(model, {"inputs_embeds": embeddings[:, :9]}, cache, max_new_tokens=1)
        assert reused(model, {"inputs_embeds": embeddings}, cache) == 9
        embeddings[1, 4, 7] *= -1
        assert reused(model, {"inputs_embeds": embeddings}, cache) == 4
        assert reused(model, {"input_ids": prompts(30, 30)["input_ids"].to(device)}, cache) == 0


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_encoders_states_are_compared_too(client, wrapped):
    model = build("gpt2", add_cross_attention=True)
    model.get_decoder().layers = model.transformer.h
    inputs = prompts(9) | {"encoder_hidden_states": torch.randn(1, 200, 32)}
    with caching(client, model) as cache:
        if wrapped:  # As the model returns it.
            given = dict.fromkeys(cache.as_kwargs(), EncoderDecoderCache(cache, DynamicCache()))
            cache.as_kwargs = lambda: given
        generate(model, inputs, cache)
        assert reused(model, inputs, cache) == 8
        assert (
            reused(model, inputs | {"encoder_hidden_states": torch.randn(1, 200, 32)}, cache) == 0
        )


def test_new_ids_alone_with_the_whole_mask_can_only_append(client):
    model, inputs = build(), prompts(12, 9)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with caching(client, model) as cache:
        model(**columns(inputs, 0, 8), position_ids=positions[:, :8], **cache.as_kwargs())
        with pytest.raises(ValueError, match="each of the 8 cached"):
            generate(model, columns(inputs, 7), cache)
        with pytest.raises(ValueError, match=r"at token 0\. The ids of the cached tokens must"):
            generate(model, columns(inputs, 8) | {"attention_mask": torch.ones(2, 12)}, cache)
        assert reused(model, columns(inputs, 8), cache, whole=inputs) == 8


def test_assisted_decoding_from_a_filled_cache(client):
    model, inputs = build(), prompts(12)
    with caching(client, model) as cache:
        generate(model, inputs, cache)
        assert reused(model, edited(inputs, 5, 30), cache, prompt_lookup_num_tokens=3) == 0


def with_images(family, ids, *images):
    inputs = {"input_ids": torch.tensor([ids])}
    if family == "qwen3_5":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).long()
    if images and family == "llava":
        inputs["pixel_values"] = torch.stack(images).view(-1, 3, 16, 8)[..., :8, :]
    elif images:
        inputs["pixel_values"] = torch.cat(images).view(-1, 24)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * len(images))
    return inputs


@pytest.mark.parametrize("family", ["llava", "qwen3_5"])
def test_images_are_compared_though_their_tokens_are_the_same(client, family):
    model, (cat, dog) = seeing(family, layer_types=["full_attention"] * 2), torch.randn(2, 384)
    text, ask = [4, 5, 6, *[IMAGE] * 4, 7, 8, 9], partial(with_images, family)
    encodes = hasattr(model, "_prepare_multimodal_encoder_kwargs_for_generation")
    with caching(client, model) as cache:
        model(**ask(text, cat), **cache.as_kwargs())
        start = partial(copy.deepcopy, cache)
        longer, two = [*text, 10, 11], [*text, 6, *[IMAGE] * 4, 7, 12]
        assert reused(model, ask(longer, dog), start()) == 3
        assert reused(model, ask(longer, cat), start()) == (10 if encodes else 3)
        assert reused(model, ask(two, cat, dog), start()) == 3
        assert (
            reused(
                model,
                ask(
                    [4, 5, 6, 7, 8],
                ),
                start(),
            )
            == 3
        )
        assert reused(model, ask(longer), start(), whole=ask(longer, cat)) == 10
        if encodes and family == "llava":
            assert reused(model, ask(two, dog), start(), whole=ask(two, cat, dog)) == 10
        with pytest.raises(ValueError, match="cached images or sounds must go through the model"):
            generate(model, ask([3, *longer[1:]]), cache)
        assert cache.get_seq_length() == 10
