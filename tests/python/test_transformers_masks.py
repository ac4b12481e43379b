"""The outputs of masked tokens, against eager attention's."""

import contextlib
import itertools

import pytest
import torch
from transformers import DynamicCache

from attnd.transformers import ServerAttention, ServerCache
from oracle import error
from tiny_models import KINDS, assert_close, assert_same, build, columns, generate, prompts

pytestmark = pytest.mark.also_embedded

ROWS = ["111111110000", "111100011111", "000000011111", "101010010110", "100000000001"]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # It rounds to TF32.
        yield


def masked(rows=ROWS, device="cpu"):
    mask = torch.tensor([[int(x) for x in row] for row in rows], device=device)
    return {"input_ids": torch.randint_like(mask, 1, 97), "attention_mask": mask}


def in_passes(model, inputs, cuts, cache):
    spans = itertools.pairwise(cuts)
    return torch.cat([model(**columns(inputs, *x), **cache).logits for x in spans], 1)


def assert_as_in_eager(client, model, inputs, cuts):
    (name,) = ServerCache(client, model).as_kwargs()
    want = in_passes(model, inputs, cuts, {name: DynamicCache(config=model.config)})
    with ServerCache(client, model) as cache:
        assert_close(in_passes(model, inputs, cuts, cache.as_kwargs()), want)
    with ServerAttention(client, model):
        local = {name: DynamicCache(config=model.config)}
        assert_close(in_passes(model, inputs, cuts, local), want)


@pytest.mark.parametrize("family", [*KINDS, "mistral", "deepseek_v3"])
def test_in_one_pass_whatever_the_window(client, device, family):
    assert_as_in_eager(client, build(family).to(device), masked(device=device), [0, 12])


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("cuts", [[0, 3, 6, 12], range(13)], ids=["chunks", "tokens"])
def test_after_cached_tokens(client, device, family, cuts):
    model = build(family, sliding_window=16).to(device)
    assert_as_in_eager(client, model, masked(device=device), cuts)


def test_a_pass_with_masked_tokens_that_failed_can_be_run_again(client):
    model, inputs = build(), masked(ROWS[:2])

    def fail(*_):
        raise MemoryError

    with ServerCache(client, model) as cache:
        in_passes(model, inputs, [0, 3], cache.as_kwargs())
        with model.model.layers[0].register_forward_hook(fail), pytest.raises(MemoryError):
            in_passes(model, inputs, [3, 12], cache.as_kwargs())
        got = in_passes(model, inputs, [3, 12], cache.as_kwargs())
    assert_close(got, model(**inputs).logits[:, 3:])


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "mistral"])
@pytest.mark.parametrize("cuts", [[0, 8, 20], [0, 7, 11, 20], range(21)], ids=str)
def test_in_a_window_that_begins_among_the_cached_tokens(client, device, family, cuts):
    rows = ["11111111000011100111", "11110001111111111111", "10101001011010000111", 20 * "1"]
    assert_as_in_eager(client, build(family).to(device), masked(rows, device), cuts)


LONG_RUNS = ["11111111000000000011", "00000000000000000111", "11110101000000000000", 20 * "1"]


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "mistral"])
@pytest.mark.parametrize("cuts", [[0, 8, 20], [0, 2, 7, 11, 20], range(21)], ids=str)
def test_padding_that_is_longer_than_the_window(client, device, family, cuts):
    assert_as_in_eager(client, build(family).to(device), masked(LONG_RUNS, device), cuts)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_after_a_crop_a_reordering_and_a_load(client, device, family):
    model = build(family, sliding_window=9 if family == "gemma2" else None).to(device)
    inputs = masked(LONG_RUNS, device)
    (name,) = ServerCache(client, model).as_kwargs()
    local, order = DynamicCache(config=model.config), torch.tensor([2, 1, 1, 0], device=device)
    picked = {key: x[order] for key, x in inputs.items()}

    def run(cache):
        in_passes(model, inputs, [0, 3, 8], {name: cache})
        cache.crop(-2)
        cache.reorder_cache(order)
        return in_passes(model, picked, [6, 10], {name: cache})

    want = run(local), in_passes(model, picked, [10, 20], {name: local})
    with ServerCache(client, model) as cache, contextlib.ExitStack() as stack:
        assert_close(run(cache), want[0])
        saved = [stack.enter_context(x) for x in cache.save()]
        cache.load(saved)
        assert_close(in_passes(model, picked, [10, 20], {name: cache}), want[1])
        cache.load(saved)
        cache.crop(-1)
        with pytest.raises(ValueError, match="didn't keep one by one"):
            in_passes(model, picked, [9, 20], {name: cache})
        assert cache.get_seq_length() == 9


def test_generate_starts_again_where_a_loaded_row_would_keep_only_padding(client):
    model, inputs = build(), prompts(12, 4)
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with ServerCache(client, model) as cache, contextlib.ExitStack() as stack:
        model(**inputs, **cache.as_kwargs())
        cache.load([stack.enter_context(x) for x in cache.save()])
        inputs["input_ids"][0, 5] = inputs["input_ids"][0, 5] % 90 + 1
        got = generate(model, inputs, cache)
    assert_same(got, generate(model, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_such_a_window_in_16_bits(client, device, dtype):
    model = build("mistral", head_dim=64, initializer_range=0.1).to(device)
    inputs = masked(["11111111000011100111"], device)
    want = model(**inputs).logits.cpu()
    local = model.to(dtype)(**inputs).logits.cpu()
    with ServerCache(client, model) as cache:
        got = in_passes(model, inputs, [0, 8, 20], cache.as_kwargs()).cpu()
    assert error(got, want) <= 2 * error(local, want)
