"""A ServerCache's own calls, what it refuses, and what it leaves behind."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModel

import attnd
from attnd.transformers import ServerAttention, ServerCache
from servers import serve
from sessions import wait_for_sessions
from tiny_models import (
    GROUPED,
    assert_close,
    assert_same,
    build,
    columns,
    configure,
    generate,
    prompts,
)

pytestmark = pytest.mark.also_embedded


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def run(model, inputs, cache, start, end=None):
    return model(**columns(inputs, start, end), **cache.as_kwargs()).logits


@pytest.mark.usefixtures("no_cycle_collector")
@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_copies_reuse_a_prompt_and_go_once_they_are_collected(client, family):
    model, inputs = build(family), prompts(12)
    with ServerCache(client, model) as cache:
        run(model, inputs, cache, 0, 8)
        for beams in (1, 2, 1):
            inputs["input_ids"][:, 8:] = prompts(4)["input_ids"]
            twin = copy.deepcopy(cache)
            twin.batch_repeat_interleave(beams)
            assert len(client.list_sessions()) <= 1 + beams + 2
            got = generate(model, inputs, twin, num_beams=beams)
        assert cache.get_seq_length() == 8
        del twin
        got = type(got)(sequences=got.sequences, logits=got.logits)  # It held the cache.
        kept = copy.deepcopy(cache)
        assert len(client.list_sessions()) == 2
    assert_same(got, generate(model, inputs))
    with pytest.raises(ValueError, match="inside its `with` block"):
        generate(model, inputs, kept)


@pytest.mark.usefixtures("no_cycle_collector")
def test_a_dropped_copy_frees_its_sessions_with_no_further_call(client):
    model, inputs = build(), prompts(9, 4)
    with ServerCache(client, model) as cache:
        run(model, inputs, cache, 0, 8)
        twin = copy.deepcopy(cache)
        generate(model, inputs, twin)
        assert len(client.list_sessions()) == 4
        del twin
        assert wait_for_sessions(client, 2) == {x.id for x in cache.sessions}


@pytest.mark.usefixtures("no_cycle_collector")
def test_a_copy_goes_even_after_the_server_refused_one_of_its_calls(client):
    model, inputs = build(), prompts(9, 4)
    with ServerCache(client, model) as cache:
        run(model, inputs, cache, 0, 8)
        twin = copy.deepcopy(cache)
        twin.sessions[1].delete()
        twin.batch_select_indices([0])  # It deletes that row's session again.
        del twin
        assert wait_for_sessions(client, 2) == {x.id for x in cache.sessions}


def test_each_turn_may_have_a_thread_of_its_own_as_with_a_streamer(client):
    model, inputs = build("qwen3_next"), prompts(9)
    with ServerCache(client, model) as cache:
        first = generate(model, inputs, cache)
        longer, session = {"input_ids": first.sequences}, cache.sessions[0]
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(generate, model, longer, cache).result()
        assert cache.sessions == [session]
    assert_same(second, generate(model, longer))


def test_threads_generate_from_copies_at_once(client):
    model, inputs = build("qwen3_next"), [prompts(9, length) for length in (2, 5, 7)]
    with ServerCache(client, model) as cache, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: generate(model, x, copy.deepcopy(cache)), inputs))
    for got, one in zip(results, inputs, strict=True):
        assert_same(got, generate(model, one))


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_rows_can_be_dropped_and_tokens_taken_back(client, family):
    model, inputs = build(family), prompts(12, 8, 3)
    want = model(**inputs).logits
    with ServerCache(client, model) as cache:
        run(model, inputs, cache, 0, 5)
        cache.activate_past_recording()
        run(model, inputs, cache, 5)
        cache.crop(-2)
        cache.batch_select_indices(torch.tensor([2, 0]))
        cache.crop(-4)  # Into the first row's padding.
        assert (cache.batch_size, cache.get_seq_length(), len(client.list_sessions())) == (2, 6, 2)
        got = run(model, {name: x[[2, 0]] for name, x in inputs.items()}, cache, 6)
        assert_close(got[:, 3:], want[[2, 0], 9:])
        with pytest.raises(ValueError, match="minus the number"):
            cache.crop(3)
        cache.crop(-12)
        assert client.list_sessions() == []


@pytest.mark.parametrize(
    ("family", "error", "words"),
    [
        ("mistral", attnd.FailedPreconditionError, "rollback_tokens"),
        ("qwen3_next", ValueError, "only 0"),
    ],
)
def test_a_crop_that_goes_too_far_changes_nothing(client, family, error, words):
    model, inputs = build(family), prompts(100)
    with ServerCache(client, model, rollback_tokens=30) as cache:
        run(model, inputs, cache, 0, 98)
        run(model, inputs, cache, 98, 99)
        with pytest.raises(error, match=words):
            cache.crop(-31)
        start = 99
        if family == "mistral":
            cache.crop(-30)
            start -= 30
        got = run(model, inputs, cache, start)
    assert_close(got, model(**inputs).logits[:, start:])


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_a_saved_cache_goes_on_in_another_server(client, family):
    model, inputs, files = build(family), prompts(12, 6), []
    with ServerCache(client, model) as cache:
        positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)  # As generate's are.
        model(**columns(inputs, 0, 8), position_ids=positions[:, :8], **cache.as_kwargs())
        saved = cache.save()
    for session in saved:
        with session:
            files.append(io.BytesIO())
            session.export(files[-1])
    with serve() as address, attnd.connect(address) as other, ServerCache(other, model) as cache:
        cache.load(other.import_session(io.BytesIO(file.getvalue())) for file in files)
        got = generate(model, inputs, cache)
    assert_same(got, generate(model, inputs))


def test_only_what_was_recorded_for_the_model_can_be_loaded(client):
    model, inputs = build(), prompts(9)
    with ServerCache(client, model) as cache, ServerCache(client, build("mistral")) as other:
        with pytest.raises(ValueError, match="empty"):
            cache.save()
        run(model, inputs, cache, 0, 4)
        with cache.sessions[0].fork() as bare:
            bare.set_client_state(b"")
            with pytest.raises(ValueError, match="no record"):
                cache.load([bare])
        with cache.save()[0] as short:
            run(model, inputs, cache, 4)
            with pytest.raises(ValueError, match="at least one"):
                cache.load([])
            with pytest.raises(ValueError, match="another model"):
                other.load([short])
            short.truncate(2)
            with pytest.raises(ValueError, match="has changed"):
                cache.load([short])
        assert cache.get_seq_length() == 9


@pytest.mark.parametrize(("family", "layer"), [("llama", 0), ("qwen3_next", 1)])
def test_a_pass_that_failed_half_way_can_be_run_again(client, family, layer):
    model, inputs = build(family), prompts(9, 3)
    want = model(**inputs).logits

    def fail(*_):
        raise MemoryError

    with ServerCache(client, model) as cache:
        for start, end in (0, 5), (5, 9):
            with model.model.layers[layer].register_forward_hook(fail), pytest.raises(MemoryError):
                run(model, inputs, cache, start)
            got = run(model, inputs, cache, start, end)
    assert_close(got[:, 1:], want[:, 6:])


def test_a_mask_must_agree_with_the_cache(client):
    model, inputs = build(), prompts(9, 6)
    new = inputs["input_ids"][:, 5:]
    with ServerCache(client, model) as cache:
        run(model, inputs, cache, 0, 5)
        with pytest.raises(ValueError, match="must begin with"):
            model(new, **cache.as_kwargs())
        with pytest.raises(ValueError, match=r"is \[2, 4\], but must be \[2, 9\]"):
            model(new, attention_mask=torch.ones_like(new), **cache.as_kwargs())
        with pytest.raises(ValueError, match="has 1 rows, but the cache holds 2"):
            model(new[:1], **cache.as_kwargs())
        got = run(model, inputs, cache, 5)
    assert_close(got, model(**inputs).logits[:, 5:])


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {"layer_types": 2 * ["window_attention"]}, "window_attention"),
        ("doge", GROUPED, "computes with its cached keys"),
        ("diffllama", GROUPED, "changes its keys or values"),
        ("mamba", {}, "none of whose layers"),
        ("llama", {"sliding_window": 6}, "that its mask lacks"),
        ("llama", {"output_attentions": True}, "output_attentions"),
    ],
)
def test_models_that_cannot_be_honoured_raise_at_once_and_stay_local(
    client, family, options, words
):
    model = AutoModel.from_config(configure(family, **options))
    before = model.config._attn_implementation
    with pytest.raises(NotImplementedError, match=words), ServerCache(client, model):
        pass
    assert model.config._attn_implementation == before


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("shorter", [4, 9])
def test_tokens_that_are_cached_already_raise_and_are_not_stored(client, family, shorter):
    model, inputs = build(family), prompts(9, shorter)
    with ServerCache(client, model) as cache:
        with pytest.raises(ValueError, match="use_cache=True"):
            generate(model, inputs, cache, use_cache=False)
        cache.reset()
        first = generate(model, inputs, cache)
        with pytest.raises(ValueError, match="reset"):
            model(**inputs, position_ids=torch.arange(9)[None], **cache.as_kwargs())
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
        longer = {"input_ids": first.sequences, "attention_mask": mask}
        second = generate(model, longer, cache)
    assert_same(second, generate(model, longer))


@pytest.mark.parametrize("options", [{"guidance_scale": 2.0}, {"assistant_early_exit": 1}], ids=str)
def test_a_second_cache_is_kept_locally(client, options):
    model, inputs = build(), prompts(9)
    want = generate(model, inputs, **options)
    with ServerCache(client, model) as cache, ServerAttention(client, model):
        assert_same(generate(model, inputs, cache, **options), want)
        assert cache.sessions[0].info().tokens == 16


def test_the_default_device_is_not_used(client):
    """As after torch.set_default_device("cuda"), it is not the CPU, where masks are kept."""
    model, inputs = build("gemma2"), prompts(9, 4)
    positions = torch.arange(9)[None]
    want = model(**inputs).logits
    with torch.device("meta"), ServerCache(client, model) as cache:
        model(**columns(inputs, 0, 8), position_ids=positions[:, :8], **cache.as_kwargs())
        cache.batch_repeat_interleave(1)
        got = model(**columns(inputs, 8), position_ids=positions[:, 8:], **cache.as_kwargs())
    assert_close(got.logits, want[:, 8:])


def test_passes_that_cannot_be_honoured_raise(client):
    model, ids = build(attention_dropout=0.5).train(), prompts(9)["input_ids"]
    with ServerCache(client, model) as cache:
        with pytest.raises(NotImplementedError, match="dropout"):
            model(ids, **cache.as_kwargs())
        model.eval()
        for options, words in [
            ({"attention_mask": torch.zeros(1, 1, 9, 1)}, "a mask of 1 columns"),
            ({"output_attentions": True}, "output_attentions"),
        ]:
            with pytest.raises(NotImplementedError, match=words):
                model(ids, **options, **cache.as_kwargs())
        with torch.enable_grad(), pytest.raises(NotImplementedError, match="gradient"):
            model(ids, **cache.as_kwargs())


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_the_cache_and_its_model_work_only_together(client, family):
    model, other, inputs = build(family), build(family), prompts(9)
    with ServerCache(client, model) as cache:
        with pytest.raises(ValueError, match="Pass the cache"):
            generate(model, inputs)
        with pytest.raises(NotImplementedError, match="Is it the cache's model"):
            generate(other, inputs, cache)
        with ServerAttention(client, other), pytest.raises(ValueError, match="another model"):
            generate(other, inputs, cache)
        with pytest.raises(ValueError, match="Copy models outside"):
            generate(copy.deepcopy(model), inputs)
        with pytest.raises(ValueError, match="already"), cache:
            pass
    with pytest.raises(ValueError, match="inside its `with` block"):
        generate(model, inputs, cache)
    with pytest.raises(TypeError, match="not a model of transformers"):
        ServerCache(client, "gpt2")
    for kind in (ServerCache, ServerAttention):
        with pytest.raises(TypeError, match=r"not what attnd\.connect returns"):
            kind(client.address, model)


def test_only_the_model_is_switched_and_only_until_its_last_block_ends(client):
    model, inputs = build("qwen3_next"), prompts(9, 4)
    config, sibling = model.config, type(model)(model.config).eval()
    want, siblings = generate(model, inputs), generate(sibling, inputs)
    first, second = (ServerCache(client, model).__enter__() for _ in range(2))
    assert_same(generate(sibling, inputs), siblings)
    assert not first.paths + second.paths
    first.__exit__(None, None, None)
    assert_same(generate(model, inputs, second), want)
    model.config.use_cache = False
    second.__exit__(None, None, None)
    assert model.config is config
    assert (config.use_cache, config._attn_implementation) == (False, "eager")
    assert not any({"forward", "_prefill"} & vars(module).keys() for module in model.modules())


def test_a_forward_that_the_block_wraps_outlasts_it(client):
    model, inputs = build(), prompts(9)
    want = model(**inputs).logits
    with ServerAttention(client, model):
        inner = model.forward
        model.forward = lambda **x: 2 * inner(**x).logits
    assert model(**inputs).equal(2 * want)


def test_a_session_that_is_gone_is_made_again_and_the_others_are_deleted(client):
    model, inputs = build(), prompts(9, 4, 2)
    with ServerCache(client, model) as cache:
        run(model, inputs, cache, 0, 8)
        cache.sessions[1].delete()
        got = generate(model, inputs, cache)
        assert len(client.list_sessions()) == 3
    assert_same(got, generate(model, inputs))


def test_beams_that_fill_the_pool_leave_no_session():
    model = build(head_dim=256)
    with serve("--host-cache-bytes=0", pool="4MiB") as address, attnd.connect(address) as client:
        with pytest.raises(attnd.ResourceExhaustedError), ServerCache(client, model) as cache:
            generate(model, prompts(60), cache, num_beams=6)
        assert cache.paths.total() > 2, "it failed before any beam was reordered"
        assert client.list_sessions() == []
    assert model.config._attn_implementation == "eager"
