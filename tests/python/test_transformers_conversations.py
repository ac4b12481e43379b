"""Rows of any lengths that join and leave a batch between tokens."""

import copy

import pytest
import torch

import attnd
from attnd.transformers import ServerCache
from interrupts import interrupted_everywhere
from tiny_models import (
    IMAGE,
    STRETCHED,
    assert_close,
    assert_same,
    build,
    columns,
    generate,
    prompts,
    seeing,
)

pytestmark = pytest.mark.also_embedded

FAMILIES = ["gpt2", "gemma2", "qwen3_next", "bamba"]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # It rounds to TF32.
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_gets_what_it_would_alone(client, device, family):
    model = build(family).to(device)
    # The time at which each joins, its prompt's length, and the time at which it leaves.
    users = [(0, 9, 6), (2, 3, 14), (3, 20, 8), (8, 1, 14), (9, 5, 11)]
    texts = [prompts(n + end - start)["input_ids"].to(device) for start, n, end in users]
    got, rows = [[] for _ in users], []
    with ServerCache(client, model) as batch:
        for time in range(14):
            batch.leave([row for row, user in enumerate(rows) if users[user][2] == time])
            rows = [user for user in rows if users[user][2] != time]
            for user in (user for user, x in enumerate(users) if x[0] == time):
                own = batch.new()
                got[user].append(
                    model(**own.inputs_for(texts[user][:, : users[user][1]])).logits[0]
                )
                batch.join(own)
                assert own.sessions == []
                rows.append(user)
            lengths = [users[user][1] + time - users[user][0] for user in rows]
            assert batch.get_seq_length() == max(lengths)
            assert len(client.list_sessions()) == len(rows)
            ids = torch.stack([texts[user][:, n] for user, n in zip(rows, lengths, strict=True)])
            for user, logits in zip(rows, model(**batch.inputs_for(ids)).logits, strict=True):
                got[user].append(logits)
    for text, logits in zip(texts, got, strict=True):
        assert_close(torch.cat(logits), model(text).logits[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_sessions_of_two_lengths_load_as_a_batch_and_are_saved_again(client, family):
    model, inputs, saved = build(family), prompts(12, 7), []
    want = generate(model, inputs)
    with ServerCache(client, model) as cache:
        for ids, real in zip(*inputs.values(), strict=True):
            own = cache.new()
            model(**own.inputs_for(ids[real.bool()][None, :-2]))
            saved += own.save()
        with saved[0], saved[1]:
            cache.load(saved)
        model(**cache.inputs_for(inputs["input_ids"][:, -2:-1]))
        saved = cache.save()
        with saved[0], saved[1]:
            cache.load(saved)
        before = cache.sessions
        assert_same(generate(model, inputs, cache), want)
        assert cache.sessions == before


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_a_row_that_was_padded_outlasts_the_longer_one(client, family):
    model, inputs = build(family), prompts(12, 7)
    want = model(inputs["input_ids"][1:, 5:]).logits
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with ServerCache(client, model) as cache:
        model(**columns(inputs, 0, 9), position_ids=positions[:, :9], **cache.as_kwargs())
        cache.leave([0])
        assert cache.get_seq_length() == 4
        assert_close(model(**cache.inputs_for(inputs["input_ids"][1:, 9:])).logits, want[:, 4:])
        cache.leave([-1])
        assert client.list_sessions() == []


def test_what_cannot_join_stays_as_it_was(client):
    model, ids = build(), prompts(5)["input_ids"]
    with ServerCache(client, model) as cache, ServerCache(client, model) as foreign:
        model(**cache.inputs_for(ids))
        for other in (cache, foreign, None):
            with pytest.raises(ValueError, match="only another of its"):
                cache.join(other)
        with pytest.raises(TypeError, match="bools"):
            cache.leave(torch.tensor([False]))
        with pytest.raises(IndexError):
            cache.leave([1])
        with pytest.raises(ValueError, match="has 2 rows"):
            cache.inputs_for(ids.expand(2, -1))
        model.lm_head.weight.mul_(2)
        model(**(later := cache.new()).inputs_for(ids))
        with pytest.raises(ValueError, match="weights"):
            later.join(cache)
        assert (cache.batch_size, later.batch_size) == (1, 1)


def test_rows_from_before_an_edit_through_data_cannot_join(client):
    model, ids = build(), prompts(5)["input_ids"]
    with ServerCache(client, model) as cache:
        model(**(earlier := cache.new()).inputs_for(ids))
        model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        model(**cache.inputs_for(ids))
        with pytest.raises(ValueError, match="weights"):
            cache.join(earlier)


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("roberta", {"is_decoder": True}, "by itself"),
        (
            "bart",
            {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 8},
            "by itself",
        ),
        ("llama4_text", {"floor_scale": 8}, "the longest"),
        ("phi3", STRETCHED["phi3"], "the longest"),
    ],
)
def test_rows_that_would_depend_on_each_other_are_refused(client, family, options, words):
    model, ids = build(family, **options), prompts(20)["input_ids"]
    with ServerCache(client, model) as cache:
        other, refused = cache.new(), (NotImplementedError, ValueError)
        model(ids, **cache.as_kwargs())
        model(ids[:, :3], **other.as_kwargs())
        with cache.save()[0] as long, other.save()[0] as short, pytest.raises(refused, match=words):
            cache.load([long, short])
        with pytest.raises(refused, match=words):
            cache.join(other)
        with pytest.raises(refused, match=words):
            cache.inputs_for(ids[:, :1])


@pytest.mark.parametrize("how", ["select", "crop", "save"])
def test_keys_that_a_longer_text_rotated_are_not_reused_for_a_short_one(client, how):
    model, inputs = build("phi3", **STRETCHED["phi3"]), prompts(24, 6)
    short = (
        {"input_ids": inputs["input_ids"][:1, :8]}
        if how == "crop"
        else {name: x[1:] for name, x in inputs.items()}
    )
    want, positions = generate(model, short), (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with ServerCache(client, model) as cache:
        model(**inputs, position_ids=positions, **cache.as_kwargs())
        if how == "save":
            with (saved := cache.save())[0], saved[1]:
                cache.load(saved[1:])
        elif how == "crop":
            cache.crop(-17)
        else:
            cache.batch_select_indices([1])
        assert_same(generate(model, short, cache), want)


def test_positions_go_on_from_the_last_tokens(client):
    model, ids = build(), prompts(9)["input_ids"]
    positions = torch.tensor([[0, 1, 2, 7, 8, 9, 10, 11, 12]])  # As they jump after an image.
    want = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
    with ServerCache(client, model) as cache:
        model(ids[:, :5], position_ids=positions[:, :5], **cache.as_kwargs())
        assert_close(model(**cache.inputs_for(ids[:, 5:])).logits, want[:, 5:])
    model = seeing("qwen3_5", ["full_attention"])
    with ServerCache(client, model) as cache, pytest.raises(NotImplementedError, match="image"):
        cache.inputs_for(torch.tensor([[5, IMAGE]]))


def test_a_join_that_is_interrupted_anywhere_loses_no_row(client):
    model, ids = build(), prompts(6)["input_ids"]
    want = model(ids).logits
    with ServerCache(client, model) as first:
        model(**first.inputs_for(ids[:, :5]))
        caches = [copy.deepcopy(first), copy.deepcopy(first)]
        for _ in interrupted_everywhere(lambda: caches[0].join(caches[1]), every=3):
            caches[0].join(caches[1])
            caches[1].reset()
            got = model(**caches[0].inputs_for(ids[:, 5:].expand(2, 1))).logits
            assert_close(got, want[:, 5:].expand(2, 1, -1))
            caches[:] = copy.deepcopy(first), copy.deepcopy(first)


def test_a_row_leaves_though_its_deletion_has_to_wait(client):
    model = build()
    with ServerCache(client, model) as cache:
        model(**cache.inputs_for(prompts(5, 5, 5)["input_ids"]))
        with attnd.timeout(1e-9):
            cache.leave([0])
        assert (cache.batch_size, len(client.list_sessions())) == (2, 3)
        cache.leave([0])
        assert len(client.list_sessions()) == 1
