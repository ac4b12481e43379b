"""An embedded cache's steps of one token, which after the first skip most of a step's way."""

import contextlib
import os

import pytest
import torch

import attnd
from attnd.transformers import ServerCache
from interrupts import interrupted_everywhere
from tiny_models import FAMILIES, assert_close, assert_same, build, columns, generate, prompts


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def embedded(device):
    with attnd.embed(device=device) as client:
        yield client
        assert client.list_sessions() == []


@pytest.fixture
def full_steps(monkeypatch):
    """Grows by one for each step that goes the whole way."""
    taken, step = [], attnd.Batch.step
    monkeypatch.setattr(attnd.Batch, "step", lambda *a, **k: (taken.append(1), step(*a, **k))[1])
    return taken


def on(device, inputs):
    return {name: x.to(device) for name, x in inputs.items()}


def run(model, inputs, cache, start, end=None):
    return model(**columns(inputs, start, end), **cache.as_kwargs()).logits


def one_by_one(model, inputs, cache, start, end):
    return torch.cat([run(model, inputs, cache, at, at + 1) for at in range(start, end)], 1)


@pytest.fixture
def decoding(embedded, device):
    """A cache that has taken 7 tokens, the last 3 one by one, and the logits of all 12."""
    model, inputs = build().to(device), on(device, prompts(12, 9))
    want = model(**inputs).logits
    with ServerCache(embedded, model) as cache:
        run(model, inputs, cache, 0, 4)
        one_by_one(model, inputs, cache, 4, 7)
        yield model, inputs, cache, want


@pytest.mark.parametrize("lengths", [(70,), (9, 3, 70)])
@pytest.mark.parametrize("family", FAMILIES)
def test_they_have_a_servers_bits(server, embedded, device, family, lengths):
    model, inputs = build(family).to(device), on(device, prompts(*lengths))
    logits = []
    with attnd.connect(server) as remote:
        for client in (remote, embedded):
            with ServerCache(client, model) as cache:
                logits.append(torch.stack(generate(model, inputs, cache).logits))
    assert logits[0].equal(logits[1])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_only_the_prompt_and_the_first_token_go_the_whole_way(
    embedded, device, full_steps, family, autocast
):
    model, inputs, logits = build(family).to(device), on(device, prompts(9, 9)), []
    for on_step, layers_times_passes in (None, 2 * 2), (lambda _: None, 2 * 8):
        full_steps.clear()
        with (
            torch.autocast(device, enabled=autocast),
            ServerCache(embedded, model, on_step=on_step) as cache,
        ):
            logits.append(torch.stack(generate(model, inputs, cache).logits))
            assert cache.paths == {"embedded": 2 * 8}
        assert len(full_steps) == layers_times_passes
    assert logits[0].equal(logits[1])


def test_the_sessions_handles_follow_them(decoding):
    model, inputs, cache, want = decoding
    assert [[x.length(layer) for layer in (0, 1)] for x in cache.sessions] == [[7, 7], [4, 4]]
    assert [x.length for x in cache.sessions[1].info().layers] == [4, 4]
    cache.sessions[0].fork().delete()  # This names each layer's version.
    assert_close(one_by_one(model, inputs, cache, 7, 9), want[:, 7:9])
    cache.crop(-3)
    assert_close(one_by_one(model, inputs, cache, 6, 9), want[:, 6:9])
    assert_close(run(model, inputs, cache, 9, 11), want[:, 9:11])
    assert_close(run(model, inputs, cache, 11), want[:, 11:])


def test_a_row_may_be_masked_among_them(decoding):
    model, inputs, cache, _ = decoding
    inputs["attention_mask"][0, 8] = 0
    got = one_by_one(model, inputs, cache, 7, 12)
    cache.__exit__(None, None, None)
    assert_close(got, model(**inputs).logits[:, 7:])


def test_they_refuse_what_the_first_would(decoding):
    model, inputs, cache, want = decoding
    with pytest.raises(ValueError, match="must begin with"):
        run(
            model,
            inputs | {"attention_mask": torch.ones_like(inputs["attention_mask"])},
            cache,
            7,
            8,
        )
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="requires a gradient"):
        run(model, inputs, cache, 7, 8)
    assert_close(one_by_one(model, inputs, cache, 7, 9), want[:, 7:9])
    with attnd.timeout(1e-9), pytest.raises(attnd.UnavailableError):
        run(model, inputs, cache, 9, 10)
    assert_close(one_by_one(model, inputs, cache, 9, 11), want[:, 9:11])
    model.lm_head.weight.mul_(2)
    with pytest.raises(ValueError, match="weights"):
        run(model, inputs, cache, 11)


@pytest.mark.parametrize("handle", ["its own", "another"])
def test_a_step_from_elsewhere_is_never_built_on(decoding, embedded, handle):
    model, inputs, cache, want = decoding
    session = cache.sessions[0]
    if handle == "another":
        session = embedded.resume_session(session.id)
    session.store(1, *torch.randn(2, 1, 1, 2, 16))
    if handle == "another":
        with pytest.raises(attnd.FailedPreconditionError):
            run(model, inputs, cache, 7, 8)
    else:  # It is replaced, as that of a pass that failed would be.
        assert_close(one_by_one(model, inputs, cache, 7, 12), want[:, 7:])


def test_a_pass_that_is_interrupted_anywhere_can_run_again(embedded, device):
    model, inputs = build().to(device), on(device, prompts(1000))
    want, got = model(**inputs).logits, {}
    with ServerCache(embedded, model) as cache:

        def advance():
            at = cache.get_seq_length()
            got[at] = run(model, inputs, cache, at, at + 1)

        run(model, inputs, cache, 0, 4)
        advance()
        for _ in interrupted_everywhere(advance, every=13):
            advance()
            advance()
    assert len(got) > 50
    assert_close(torch.cat(list(got.values()), 1), want[:, list(got)])


def test_a_full_pool_refuses_one_and_loses_nothing(device):
    model, inputs = build().to(device), on(device, prompts(70))
    want, page = model(**inputs).logits, torch.zeros(1, 64, 2, 16)
    layer = attnd.Layer(attnd.Dense(), dtype="float32", query_heads=2, key_dim=16)
    with (
        attnd.embed(device=device, pool_bytes="2MiB", host_cache_bytes=0) as client,
        ServerCache(client, model) as cache,
    ):
        run(model, inputs, cache, 0, 60)
        one_by_one(model, inputs, cache, 60, 64)
        with client.create_session([layer]) as filler:
            with contextlib.suppress(attnd.ResourceExhaustedError):
                while True:
                    filler.store(0, page, page)
            with pytest.raises(attnd.ResourceExhaustedError, match="pool is full"):
                run(model, inputs, cache, 64, 65)
        assert_close(one_by_one(model, inputs, cache, 64, 70), want[:, 64:])


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_takes_none(decoding, device):
    if device != "cpu":
        pytest.skip("CUDA doesn't survive fork()")
    model, inputs, cache, _ = decoding
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)  # Or it would wait for its parent's OpenMP workers.
        try:
            run(model, inputs, cache, 7, 8)
        except RuntimeError as problem:
            os._exit("fork()" not in str(problem))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_compiled_model_takes_them_too(embedded, device, full_steps):
    model, inputs = build().to(device), on(device, prompts(9))
    want = model(**inputs).logits
    with ServerCache(embedded, model) as cache:
        run(model, inputs, cache, 0, 5)
        compiled = torch.compile(model, backend="eager")
        assert_close(one_by_one(compiled, inputs, cache, 5, 9), want[:, 5:])
    torch.compiler.reset()
    assert len(full_steps) == 2 * 2


def test_a_model_may_be_compiled_before_its_prompt(embedded, device):
    model, inputs = build().to(device), on(device, prompts(9, 6))
    want = generate(model, inputs)
    model.compile(backend="eager")
    try:
        with ServerCache(embedded, model) as cache:
            got = generate(model, inputs, cache)
    finally:
        torch.compiler.reset()
    assert_same(got, want)
