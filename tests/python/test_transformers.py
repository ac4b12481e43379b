"""Generation with small random models, which need no download."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import attnd
from attnd.transformers import ServerCache
from oracle import TOLERANCE, error

SMALL = {"vocab_size": 97, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
SMALL |= {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED | {"sliding_window": 6, "attn_logit_softcapping": 0.5},
    "qwen3": GROUPED,
}
GREEDY = {"do_sample": False, "max_new_tokens": 12}


def build(family="llama", **options):
    config = AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def prompts(rows=1, tokens=9):
    return torch.randint(1, SMALL["vocab_size"], (rows, tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_gets_the_local_logits(client, family):
    model, ids = build(family), prompts(rows=2)
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    want, times = model.generate(ids, **options), []
    with ServerCache(client, model, on_step=times.append) as cache:
        got = model.generate(ids, **cache.as_kwargs(), **options)
        assert [session.tokens for session in client.list_sessions()] == [20, 20]
    assert got.sequences.equal(want.sequences)
    assert error(torch.stack(got.logits), torch.stack(want.logits)) <= TOLERANCE[torch.float32]
    assert len(times) == 4 * 12
    assert model.generate(ids, **GREEDY).equal(want.sequences), "the model wasn't restored"


def test_a_second_turn_goes_on_from_the_cache_and_reset_starts_again(client):
    model, ids = build(), prompts()
    with ServerCache(client, model) as cache:
        first = model.generate(ids, **cache.as_kwargs(), **GREEDY)
        longer = torch.cat([first, prompts()], 1)
        second = model.generate(longer, **cache.as_kwargs(), **GREEDY)
        with pytest.raises(ValueError, match="has 2 rows, but the cache holds 1"):
            model.generate(second.repeat(2, 1), **cache.as_kwargs(), **GREEDY)
        cache.reset()
        assert client.list_sessions() == []
        assert model.generate(ids, **cache.as_kwargs(), **GREEDY).equal(first)
    assert second.equal(model.generate(longer, **GREEDY))


def test_sampling_draws_the_local_tokens(client):
    model, ids = build(), prompts()
    options = {"do_sample": True, "max_new_tokens": 12, "num_return_sequences": 3}
    torch.manual_seed(1)
    want = model.generate(ids, **options)
    torch.manual_seed(1)
    with ServerCache(client, model) as cache:
        assert model.generate(ids, **cache.as_kwargs(), **options).equal(want)


@torch.no_grad()
def test_a_pass_that_failed_half_way_can_be_run_again(client):
    model, ids = build(), prompts()
    want = model(ids).logits[:, 5:]

    def fail(*_):
        raise MemoryError

    with ServerCache(client, model) as cache:
        model(ids[:, :5], **cache.as_kwargs())
        with model.model.layers[2].register_forward_hook(fail), pytest.raises(MemoryError):
            model(ids[:, 5:], **cache.as_kwargs())
        got = model(ids[:, 5:], **cache.as_kwargs()).logits
    assert error(got, want) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attention_mask": torch.tensor([[0] + 8 * [1]])}, "padding"),
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted decoding"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
    ],
)
def test_generation_that_cannot_be_honoured_raises(client, options, words):
    model = build()
    with ServerCache(client, model) as cache, pytest.raises(NotImplementedError, match=words):
        model.generate(prompts(), **cache.as_kwargs(), **GREEDY, **options)


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("gpt_oss", GROUPED | {"num_local_experts": 4}, "s_aux"),
        ("llama", {"is_causal": False}, "not simply causal"),
        ("llama", {"layer_types": 4 * ["chunked_attention"]}, "chunked_attention"),
        ("bloom", {}, "attention code of its own"),
    ],
)
def test_models_that_cannot_be_honoured_raise(client, family, options, words):
    model = build(family, **options)
    with pytest.raises(NotImplementedError, match=words), ServerCache(client, model) as cache:
        model.generate(prompts(), **cache.as_kwargs(), **GREEDY)


def test_passes_that_cannot_be_honoured_raise(client):
    model, ids = build(attention_dropout=0.5), prompts()
    with ServerCache(client, model) as cache:
        with pytest.raises(NotImplementedError, match="requires a gradient"):
            model(ids, **cache.as_kwargs())
        with pytest.raises(NotImplementedError, match="custom attention mask"):
            model(ids, attention_mask=torch.zeros(1, 1, 9, 9), **cache.as_kwargs())
        with pytest.raises(NotImplementedError, match="dropout"):
            model.train()(ids, **cache.as_kwargs())


def test_the_cache_and_its_attention_work_only_together(client):
    model, ids = build(), prompts()
    with ServerCache(client, model) as cache:
        with pytest.raises(ValueError, match="Pass the cache"):
            model.generate(ids, **GREEDY)
        with pytest.raises(NotImplementedError, match="attends by itself"):
            build().generate(ids, **cache.as_kwargs(), **GREEDY)
    with pytest.raises(ValueError, match="inside its `with` block"):
        model.generate(ids, **cache.as_kwargs(), **GREEDY)


def test_a_session_that_is_gone_is_an_error_and_not_a_fresh_start(client):
    model = build()
    with ServerCache(client, model) as cache:
        first = model.generate(prompts(), **cache.as_kwargs(), **GREEDY)
        cache.sessions[0].delete()
        with pytest.raises(attnd.NotFoundError):
            model.generate(first, **cache.as_kwargs(), **GREEDY)
