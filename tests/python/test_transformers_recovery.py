"""Sessions that were never saved, and caches that the server has lost."""

import contextlib
import copy

import pytest
import torch

import attnd
from attnd.transformers import ServerCache
from servers import launch
from tiny_models import assert_close, assert_same, build, counting_tokens, generate, prompts

FAMILIES = ["gpt2", "gemma2", "qwen3_next", "lfm2"]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def resumed(client, cache):
    return [client.resume_session(x.id) for x in cache.sessions]


def lose(client, cache):
    for session in resumed(client, cache):
        session.delete()


@pytest.mark.also_embedded
@pytest.mark.parametrize("family", FAMILIES)
def test_a_finished_turn_is_resumed_with_no_save_and_no_prefill(client, family):
    model, inputs, counts = build(family), prompts(12, 7), []
    other = copy.deepcopy(model)
    with ServerCache(client, model) as crashed, ServerCache(client, other) as restarted:
        ids = generate(model, inputs, crashed).sequences
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
        with counting_tokens(other, counts):
            restarted.load(resumed(client, crashed))
            got = generate(other, {"input_ids": ids, "attention_mask": mask}, restarted)
    assert counts[0] == 2
    assert_same(got, generate(model, {"input_ids": ids, "attention_mask": mask}))


@pytest.mark.also_embedded
@pytest.mark.parametrize("family", FAMILIES)
def test_a_session_that_decoded_on_goes_back_to_its_record(client, family):
    model, ids = build(family), prompts(160)["input_ids"]
    with ServerCache(client, model, rollback_tokens=0) as crashed:
        model(**crashed.inputs_for(ids[:, :70]))
        for at in range(70, 150 if family == "gemma2" else 73):
            model(**crashed.inputs_for(ids[:, at, None]))
        (restarted := crashed.new()).load(resumed(client, crashed))
        assert restarted.get_seq_length() == 70
        got = model(**restarted.inputs_for(ids[:, 70:])).logits
    assert_close(got, model(ids).logits[:, 70:])


@pytest.mark.also_embedded
def test_a_record_never_names_tokens_that_were_replaced(client):
    model, ids = build(), prompts(12)["input_ids"]
    with ServerCache(client, model) as crashed:
        model(**crashed.inputs_for(ids[:, :10]))
        crashed.crop(-2)
        for _ in range(2):
            model(**crashed.inputs_for(torch.tensor([[5]])))
        (restarted := crashed.new()).load(resumed(client, crashed))
        got = generate(model, {"input_ids": ids}, restarted)
        with (
            ServerCache(client, build()) as stranger,
            pytest.raises(ValueError, match="differs in: weights"),
        ):
            stranger.load(resumed(client, crashed))
    assert_same(got, generate(model, {"input_ids": ids}))


@pytest.mark.also_embedded
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_that_is_lost_while_generating_is_prefilled_again(client, family, beams, caplog):
    model, inputs = build(family), prompts(12, 7)

    def losing(ids, scores):
        if ids.shape[1] == 16:
            lose(client, cache)
        return scores

    with ServerCache(client, model) as cache:
        got = generate(model, inputs, cache, num_beams=beams, logits_processor=[losing])
        assert len(client.list_sessions()) == 2 * beams
    assert_same(got, generate(model, inputs, num_beams=beams))
    assert "Prefilling" in caplog.text


@pytest.mark.also_embedded
@pytest.mark.parametrize("family", ["gemma2", "bamba"])
def test_joined_rows_are_prefilled_again_and_can_still_be_cropped(client, family):
    model, texts = build(family), [prompts(n)["input_ids"] for n in (14, 9)]
    with ServerCache(client, model) as batch:
        batch.activate_past_recording()
        for ids in texts:
            model(**(own := batch.new()).inputs_for(ids[:, :-4]))
            batch.join(own)
        ends = torch.cat([ids[:, -4:] for ids in texts])
        model(**batch.inputs_for(ends))
        lose(client, batch)
        batch.crop(-2)
        got = model(**batch.inputs_for(ends[:, 2:])).logits
    assert_close(got, torch.cat([model(ids).logits[:, -2:] for ids in texts]))


@pytest.mark.also_embedded
def test_a_loss_stays_an_error_if_the_ids_dont_give_the_tokens_or_another_writer_came(client):
    model, ids = build(), prompts(4)["input_ids"]
    with ServerCache(client, model) as cache:
        model(inputs_embeds=torch.randn(1, 4, 32), **cache.as_kwargs())
        lose(client, cache)
        with pytest.raises(attnd.NotFoundError):
            model(ids, **cache.as_kwargs())
        cache.reset()
        model(ids, **cache.as_kwargs())
        resumed(client, cache)[0].truncate(2)
        with pytest.raises(attnd.FailedPreconditionError, match="another writer"):
            model(ids, **cache.as_kwargs())


def test_a_cache_outlasts_a_crash_that_took_it_back_to_a_checkpoint(tmp_path):
    model, ids = build("qwen3_next"), prompts(12)["input_ids"]
    flags = "--state-dir", tmp_path, "--max-sessions", "1"  # There is no room for old and new.
    with contextlib.ExitStack() as stack:
        process, address = stack.enter_context(launch(*flags))
        client = stack.enter_context(attnd.connect(address))
        with ServerCache(client, model) as cache:
            model(**cache.inputs_for(ids[:, :6]))
            cache.sessions[0].sync()
            model(**cache.inputs_for(ids[:, 6:9]))
            process.kill()
            process.wait()
            stack.enter_context(launch(*flags, listen=address))
            got = model(**cache.inputs_for(ids[:, 9:])).logits
    assert_close(got, model(ids).logits[:, 9:])
