"""Recurrent layers of other kinds, layers that share keys, chunks, images, and encoder-decoders."""

import copy

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)

from attnd.transformers import ServerAttention, ServerCache
from tiny_models import (
    GREEDY,
    HYBRIDS,
    UNUSUAL,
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


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # It rounds to TF32.
        yield


def on(device, inputs):
    return {name: x.to(device) for name, x in inputs.items()}


@pytest.mark.parametrize("family", HYBRIDS | UNUSUAL)
def test_beams_from_padded_rows(client, device, family):
    model, inputs = build(family).to(device), on(device, prompts(13, 7))
    assert_generates_as_locally(client, model, inputs)
    assert_generates_as_locally(client, model, inputs, num_beams=2)
    want = generate(model, inputs)
    with ServerAttention(client, model):
        assert_same(generate(model, inputs), want)


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("mamba2", ["gated_linear", "gated_linear"]),
        ("falcon_h1", 2 * ["gated_linear", "dense"]),
        ("kimi_linear", ["delta_rule", "dense"]),
        ("lfm2", ["dense"]),
        ("gemma4_text", ["dense", "dense"]),
    ],
)
def test_what_the_server_holds(client, family, kinds):
    (info,) = assert_generates_as_locally(client, build(family), prompts(5))
    assert [layer.spec.op.kind for layer in info.layers] == kinds


@pytest.mark.parametrize("family", HYBRIDS | UNUSUAL)
def test_a_failed_pass_a_crop_and_a_load(client, family):
    model, inputs = build(family), prompts(14, 11)
    want, last = (
        model(**inputs).logits,
        next(x for x in model.modules() if hasattr(x, "layers")).layers[-1],
    )

    def run(start, end):
        positions = torch.arange(start, end)[None]  # Bamba's own start from 0 in every pass.
        return model(
            **columns(inputs, start, end), position_ids=positions, **cache.as_kwargs()
        ).logits

    def fail(*_):
        raise MemoryError

    with ServerCache(client, model) as cache:
        run(0, 6)
        cache.activate_past_recording()
        with last.register_forward_pre_hook(fail), pytest.raises(MemoryError):
            run(6, 9)
        run(6, 11)
        cache.crop(-2)
        saved = cache.save()
    with saved[0], saved[1], ServerCache(client, model) as cache:
        cache.load(saved)
        assert_close(run(9, 14), want[:, 9:])


@pytest.mark.parametrize("family", HYBRIDS)
def test_gradients_of_packed_documents(client, family):
    model, ids = build(family), prompts(12)["input_ids"]
    positions = torch.tensor([[*range(7), *range(5)]])

    def gradients(logits):
        found = torch.autograd.grad(logits.sin().sum(), list(model.parameters()), allow_unused=True)
        return torch.cat([x.flatten() for x in found if x is not None])

    with torch.enable_grad():
        want = torch.cat([model(x, use_cache=False).logits for x in ids.split([7, 5], 1)], 1)
        with ServerAttention(client, model):
            got = model(ids, position_ids=positions).logits
            assert_close(got, want)
            assert_close(gradients(got), gradients(want))


def test_a_model_with_no_mask_of_its_own_still_knows_its_padding(client):
    model, inputs = build("mamba2"), prompts(9)
    hidden = inputs | {"attention_mask": (torch.arange(9) > 2).long()[None]}
    want = generate(model, inputs)
    with ServerCache(client, model) as cache:
        model(**columns(hidden, 0, 6), **cache.as_kwargs())
        assert_same(generate(model, inputs, cache), want)


def test_a_model_that_never_reaches_attnd_raises(client):
    model = build("mamba")
    with ServerAttention(client, model), pytest.raises(NotImplementedError, match="none of whose"):
        model(**prompts(5))


def test_tokens_that_see_later_ones_are_cached_but_not_reused(client):
    model, ids = seeing("gemma3"), prompts(12)["input_ids"]
    kinds = torch.tensor([[0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": kinds}
    edited = copy.deepcopy(inputs)
    edited["input_ids"][0, 5] = ids[0, 5] % 90 + 1
    want = [generate(model, x) for x in (inputs, edited)]
    with ServerCache(client, model) as cache:
        assert_same(generate(model, inputs, cache), want[0])
        assert_same(generate(model, edited, cache), want[1])


@pytest.mark.parametrize("kind", ["one span", "two spans", "each head its own", "a blind query"])
@pytest.mark.parametrize("least", [None, -torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_of_four_axes(client, device, kind, least):
    model, ids = build().to(device), prompts(9, 9)["input_ids"].to(device)
    seen = torch.ones(2, 4 if kind == "each head its own" else 1, 9, 9).tril().bool()
    if kind == "two spans":
        seen[0, :, 7:, 3:5] = False
    elif kind == "each head its own":
        seen &= (torch.rand(seen.shape) < 0.5) | torch.eye(9).bool()
    elif kind == "a blind query" and least not in (None, -torch.inf):
        seen[1, :, 2] = False
    additive = torch.zeros(seen.shape).masked_fill(~seen, least or -torch.inf).to(device)
    want = model(ids, attention_mask=additive).logits
    with ServerAttention(client, model):
        mask = seen.to(device) if least is None else additive
        assert_close(model(ids, attention_mask=mask, use_cache=False).logits, want)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_mask_that_biases_the_scores_gets_its_gradient(client, family):
    model, ids = build(family), prompts(5)["input_ids"]
    mask = torch.randn(1, 4, 5, 5, requires_grad=True)

    @torch.enable_grad()
    def gradient():
        logits = model(ids, attention_mask=mask, use_cache=False).logits
        return torch.autograd.grad(logits.sin().sum(), mask)[0]

    want = gradient()
    with ServerAttention(client, model):
        assert_close(gradient(), want)


def translator(family):
    sizes = {"d_model": 32, "vocab_size": 97, "init_std": 0.2, "tie_word_embeddings": False}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 96}
    if family == "bart":
        config, auto = AutoConfig.for_model(family, **sizes), AutoModelForSeq2SeqLM
        inputs = prompts(9, 6, side="right")
    else:
        sizes |= {"max_source_positions": 10, "num_mel_bins": 8, "begin_suppress_tokens": None}
        config, auto = AutoConfig.for_model(family, **sizes), AutoModelForSpeechSeq2Seq
        inputs = {"input_features": torch.randn(2, 8, 20)}
    return auto.from_config(config, attn_implementation="eager").eval(), inputs


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", ["bart", "whisper"])
def test_an_encoder_and_a_decoder(client, family, beams):
    (model, inputs), others = translator(family), translator(family)[1]
    options = GREEDY | {"num_beams": beams, "min_new_tokens": 8}
    want = [model.generate(**x, **options) for x in (inputs, others)]
    assert not want[0].equal(want[1])
    with ServerAttention(client, model):
        assert model.generate(**inputs, **options).equal(want[0])
    with ServerCache(client, model) as cache:
        for x, tokens in zip((inputs, others), want, strict=True):
            assert model.generate(**x, **options, **cache.as_kwargs()).equal(tokens)
            assert len(cache.sessions) == 2 * beams


T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 4}
T5 |= {"num_layers": 3, "num_decoder_layers": 2}  # ByT5 too has a shallower decoder.
BART = {"d_model": 32, "encoder_layers": 3, "decoder_layers": 2, "init_std": 0.2}
BART |= {f"{x}_attention_heads": 4 for x in ("encoder", "decoder")}
BART |= {f"{x}_ffn_dim": 32 for x in ("encoder", "decoder")}
UNEVEN = {
    "t5": (AutoModelForSeq2SeqLM, T5),
    "switch_transformers": (AutoModelForSeq2SeqLM, T5 | {"num_experts": 2}),
    "nllb-moe": (AutoModelForSeq2SeqLM, BART | {"num_experts": 4, "decoder_sparse_step": 2}),
    "mbart": (AutoModelForCausalLM, BART),  # Donut's decoder.
    "moonshine": (AutoModelForSpeechSeq2Seq, {"hidden_size": 64, "intermediate_size": 32}),
}


def uneven(family):
    auto, sizes = UNEVEN[family]
    config = AutoConfig.for_model(family, vocab_size=97, decoder_start_token_id=2, **sizes)
    return auto.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("family", UNEVEN)
def test_encoders_of_another_depth_or_with_further_outputs(client, family):
    model = uneven(family)
    inputs = {"input_values": torch.randn(2, 2000)} if family == "moonshine" else prompts(6, 6)
    want = generate(model, inputs, num_beams=2)
    with ServerCache(client, model) as cache:
        assert_same(generate(model, inputs, cache, num_beams=2), want)


def test_a_router_whose_capacity_follows_the_text_is_still_the_same_model(client):
    model, inputs, ids = uneven("nllb-moe"), prompts(6), prompts(6)["input_ids"]
    want = model(**inputs, decoder_input_ids=ids).logits
    with ServerCache(client, model) as cache:
        for x in ids[:, :5].split([4, 1], 1):
            model(**inputs, decoder_input_ids=x, **cache.as_kwargs())
        with cache.save()[0] as saved:
            cache.load([saved])
        got = model(**inputs, decoder_input_ids=ids[:, 5:], **cache.as_kwargs()).logits
    assert_close(got, want[:, 5:])


def test_whisper_gives_its_logits_and_falls_back_on_other_temperatures(client):
    model, inputs = translator("whisper")
    fallback = {"temperature": (0.0, 0.5), "logprob_threshold": 0.0, "max_new_tokens": 8}
    want = generate(model, inputs)
    torch.manual_seed(1)
    sampled = model.generate(**inputs, **fallback)
    with ServerCache(client, model) as cache:
        assert_same(generate(model, inputs, cache), want)
        torch.manual_seed(1)
        assert model.generate(**inputs, **fallback, **cache.as_kwargs()).equal(sampled)


def test_each_inputs_cross_attention_keys_are_held_once_for_all_its_beams(client):
    model, inputs = translator("bart")
    with ServerCache(client, model) as cache:
        model.generate(**inputs, **GREEDY, num_beams=3, **(kept := cache.as_kwargs()))
        own = {x.id for x in cache.sessions}
        assert sorted(x.tokens for x in client.list_sessions() if x.id not in own) == [6, 9]
        (wrapper,) = kept.values()
        layers = wrapper.cross_attention_cache.layers
        assert [x.keys.untyped_storage().nbytes() for x in layers] == [4, 4]
        del layers
        cache.reset()
        assert client.list_sessions() == []


@pytest.mark.parametrize("family", ["bart", "whisper"])
def test_an_encoder_and_a_decoder_by_hand(client, family):
    (model, inputs), ids = translator(family), prompts(7, 7)["input_ids"]
    want = model(**inputs, decoder_input_ids=ids).logits
    with ServerCache(client, model) as cache:
        got = [
            model(**inputs, decoder_input_ids=x, **cache.as_kwargs()).logits
            for x in ids.split([4, 1, 1, 1], 1)
        ]
    assert_close(torch.cat(got, 1), want)


@pytest.mark.parametrize("change", ["reset", "select"])
def test_arguments_that_are_used_again_hold_no_stale_keys_of_the_encoder(client, change):
    (model, inputs), ids = translator("bart"), prompts(5, 5)["input_ids"]
    swapped = {name: x.flip(0) for name, x in inputs.items()}
    want = model(**swapped, decoder_input_ids=ids.flip(0)).logits
    with ServerCache(client, model) as cache:
        model(**inputs, decoder_input_ids=ids[:, :3], **(kept := cache.as_kwargs()))
        cache.reset() if change == "reset" else cache.batch_select_indices([1, 0])
        start = cache.get_seq_length()
        got = model(**swapped, decoder_input_ids=ids.flip(0)[:, start:], **kept).logits
    assert_close(got, want[:, start:])


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_layer_that_is_taken_out_within_the_block(client, place):
    model, inputs = build(num_hidden_layers=3), prompts(9)
    layer = model.model.layers[place]
    with ServerCache(client, model) as cache:
        layer.forward = lambda x, *_, **__: x
        if place != 1:
            with pytest.raises(ValueError, match="left out"):
                generate(model, inputs, cache)
            return
        got = generate(model, inputs, cache)
    assert_same(got, generate(model, inputs, use_cache=False))


@pytest.mark.parametrize("least", [-1e2, torch.finfo(torch.float32).min])
def test_a_mask_that_lowers_a_whole_row_leaves_its_weight_to_the_sinks(client, least):
    model, ids, mask = build("gpt_oss"), prompts(5)["input_ids"], torch.full((1, 1, 5, 5), least)
    mask[..., :4, :] = mask[..., :4, :].triu(1)
    want = model(ids, attention_mask=mask).logits
    with ServerAttention(client, model):
        assert_close(model(ids, attention_mask=mask).logits, want)
