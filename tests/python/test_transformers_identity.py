"""A cache serves only the model that filled it, in its block and once it is saved."""

import copy
import zlib

import numpy as np
import pytest
import torch
from torch import nn

from attnd.transformers import ServerCache, _identity
from attnd.transformers._checksums import checksums, grid_sums
from servers import ROOT
from tiny_models import assert_close, assert_same, build, columns, generate, prompts

pytestmark = pytest.mark.also_embedded


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Adapted(nn.Module):
    """A low-rank adapter, with the names of PEFT's switches."""

    def __init__(self, base):
        super().__init__()
        self.base, self.up = base, nn.Linear(32, base.out_features).to(base.weight)
        self._active_adapter, self._disable_adapters, self.scaling = ["one"], False, {"one": 1.0}

    def forward(self, x):
        return self.base(x) + (0 if self._disable_adapters else self.scaling["one"] * self.up(x))


def adapt(model, layer):
    attention = model.model.layers[layer].self_attn
    attention.k_proj = Adapted(attention.k_proj)
    return model


def adapter(model):
    return model.model.layers[0].self_attn.k_proj


PLAIN_CHANGES = {
    "one weight": (lambda x: x.model.layers[0].mlp.up_proj.weight[3, 5].add_(1), "weights"),
    "another adapter": (lambda x: adapt(x, 1), "adapter, weights"),
    "adapter off": (lambda x: setattr(adapter(x), "_disable_adapters", True), "adapter"),
    "adapter scaled": (lambda x: adapter(x).scaling.update(one=2.0), "adapter"),
}
# Only `generate`, `save` and `load` look closely enough for the rest.
CHANGES = PLAIN_CHANGES | {
    "through .data": (lambda x: adapter(x).up.weight.data.mul_(2), "weights"),
    "one weight through .data": (lambda x: adapter(x).up.weight.data[3, 5].add_(1e-4), "weights"),
    "a buffer": (lambda x: x.model.norm.bias_of_a_router.add_(1), "weights"),
    "config": (lambda x: setattr(x.config, "rms_norm_eps", 0.1), r"config\.rms_norm_eps"),
    "an attribute": (
        lambda x: setattr(x.model.layers[0].self_attn, "scaling", 0.9),
        r"attribute\.scaling",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_has_changed_does_not_use_its_old_tokens(client, device, name):
    model, (change, words) = adapt(build().to(device), 0), CHANGES[name]
    model.model.norm.register_buffer("bias_of_a_router", torch.zeros(3, device=device))
    inputs = {name: x.to(device) for name, x in prompts(9).items()}
    with ServerCache(client, model) as cache:
        model(**columns(inputs, 0, 8), **cache.as_kwargs())
        saved = cache.save()
        change(model)
        with saved[0], pytest.raises(ValueError, match=rf"which differs in: {words}\."):
            cache.load(saved, trust=True)
        with pytest.raises(ValueError, match="changed since the cache was filled"):
            cache.save()
        if name in PLAIN_CHANGES:
            with pytest.raises(ValueError, match="changed since the cache was filled"):
                model(**columns(inputs, 8), **cache.as_kwargs())
        before = cache.sessions[0].id
        got = generate(model, inputs, cache)
        assert cache.sessions[0].id != before
    assert_same(got, generate(model, inputs))


def test_a_hook_that_comes_or_goes_makes_generate_start_again(client):
    model, inputs = build(), prompts(9)
    plain = generate(model, inputs)
    with model.model.layers[0].mlp.register_forward_hook(lambda *given: given[-1] + 1):
        steered = generate(model, inputs)
    with ServerCache(client, model) as cache:
        generate(model, inputs, cache)
        with model.model.layers[0].mlp.register_forward_hook(lambda *given: given[-1] + 1):
            assert_same(generate(model, inputs, cache), steered)
        assert_same(generate(model, inputs, cache), plain)
        before = cache.sessions[0].id
        generate(model, inputs, cache, output_hidden_states=True)
        generate(model, inputs, cache)
        assert cache.sessions[0].id == before


@pytest.mark.parametrize("when", ["changed in place", "in one pass", "when saved", "once"])
def test_what_was_computed_under_a_hook_is_never_reused(client, when):
    model, inputs, push = build(), prompts(9), [1.0]
    want, mlp = generate(model, inputs), model.model.layers[0].mlp

    def steer(*given):
        if when == "once":
            hook.remove()
        return given[-1] + push[0]

    with ServerCache(client, model) as cache:
        model(inputs["input_ids"][:, :4], **cache.as_kwargs())
        hook = mlp.register_forward_hook(steer)
        model(inputs["input_ids"][:, 4:8], **cache.as_kwargs())
        if when == "when saved":
            with cache.save()[0] as saved:
                hook.remove()
                cache.load([saved])
        elif when == "in one pass":
            hook.remove()
        push[0] = 0.0
        assert_same(generate(model, inputs, cache), want)


def test_weights_that_change_during_generate_act_as_locally_and_the_next_starts_again(client):
    model, inputs = build(), prompts(9)
    twin = copy.deepcopy(model)

    def train(x):
        return {
            "logits_processor": [
                lambda _, scores: (x.model.layers[0].mlp.up_proj.weight.mul_(1.1), scores)[1]
            ]
        }

    with ServerCache(client, model) as cache:
        assert_same(
            generate(model, inputs, cache, **train(model)), generate(twin, inputs, **train(twin))
        )
        with pytest.raises(ValueError, match="weights"):
            model(inputs["input_ids"][:, :1], **cache.as_kwargs())
        assert_same(generate(model, inputs, cache), generate(twin, inputs))


def test_an_equal_model_loads_it_on_any_device_and_under_the_same_autocast(client, device):
    model, inputs = adapt(build(), 0), prompts(9)
    twin = copy.deepcopy(model).to(device).train()
    twin.config.update({"use_cache": False, "pad_token_id": 5, "_name_or_path": "elsewhere"})
    with ServerCache(client, model) as cache:
        model(**inputs, **cache.as_kwargs())
        plain = cache.save()
        with torch.autocast("cpu"):
            with pytest.raises(ValueError, match="autocast have changed"):
                model(inputs["input_ids"], **cache.as_kwargs())
            generate(model, inputs, cache)
        narrow = cache.save()
        with narrow[0]:
            with pytest.raises(ValueError, match="differs in: autocast"):
                cache.load(narrow)
            with torch.autocast("cpu"):
                cache.load(narrow)
    with plain[0], ServerCache(client, twin) as cache:
        cache.load(plain)
        assert cache.get_seq_length() == 9


def test_a_checkpoint_that_was_given_a_pad_token_is_the_same_model(client, tmp_path):
    model, inputs = build("gemma2"), prompts(9)
    model.config.pad_token_id = 5
    model.save_pretrained(tmp_path)
    twin = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    with ServerCache(client, model) as cache:
        model(**columns(inputs, 0, 8), **cache.as_kwargs())
        saved = cache.save()
    with saved[0], ServerCache(client, twin) as cache:
        cache.load(saved)
        got = twin(**columns(inputs, 8), **cache.as_kwargs()).logits
    assert_close(got, model(**inputs).logits[:, 8:])


def test_a_config_may_repeat_its_partial_rotary_factor(client):
    model = build("qwen3_next")
    vars(model.config).pop("partial_rotary_factor", None)
    with ServerCache(client, model) as cache:
        model(**prompts(9), **cache.as_kwargs())
        with cache.save()[0] as saved:
            model.config.partial_rotary_factor = 0.25
            cache.load([saved])
            assert cache.get_seq_length() == 9
            model.config.partial_rotary_factor = 0.5
            with pytest.raises(ValueError, match=r"differs in: config\.partial_rotary_factor"):
                cache.load([saved])


def test_another_version_of_transformers_may_have_other_attributes(client, monkeypatch):
    model = build()
    with ServerCache(client, model) as cache:
        model(**prompts(9), **cache.as_kwargs())
        saved = cache.save()
    monkeypatch.setattr(_identity.transformers, "__version__", "99")
    model.model.layers[0].self_attn.tile_size = 64
    with saved[0], ServerCache(client, model) as cache:
        cache.load(saved)
        assert cache.get_seq_length() == 9


def test_a_model_made_in_inference_mode(client):
    with torch.inference_mode():
        model, inputs = build(), prompts(9)
        want = generate(model, inputs)
        with ServerCache(client, model) as cache:
            generate(model, inputs, cache)
            assert_same(generate(model, inputs, cache), want)


def test_checksums_keep_their_formula_and_follow_every_element(device):
    x = torch.arange(2 * 9001, device=device).view(2, 9001).float()
    assert checksums(x).tolist() == [3956815654493844421, 3963067890215680863]
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int8):
        rows = x[0].to(dtype).repeat(4, 1)
        rows[1, 0], rows[2, 9000], rows[3, 1:3] = 1, 1, rows[3, 1:3].flip(0)
        assert len(checksums(rows).unique()) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("size", [1, 3, 8, 101])
def test_grid_sums_follow_every_element_and_its_place(device, dtype, size):
    x = torch.arange(size + 1, device=device).to(dtype)[1:]  # It begins within a word.
    variants = [x, *(x.index_fill(0, at, -1) for at in torch.arange(size, device=device))]
    variants += [x.roll(1), x.flip(0)] if size > 1 else []
    assert len({tuple(torch.cat(grid_sums(y)).tolist()) for y in variants}) == len(variants)


def with_fixed_weights(family):
    """NumPy promises the same numbers from this generator in every version."""
    model = build(family)
    for name, weight in model.named_parameters():
        numbers = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.2, weight.shape)
        weight.copy_(torch.from_numpy(numbers))
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_cache_from_the_first_release_loads_on_trust(client, family):
    """attnd 0.1.0 saved and exported each file after the first 8 columns of these inputs."""
    model, ids = with_fixed_weights(family), torch.tensor([[0, 0, *range(5, 15)]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    other = inputs | {"input_ids": ids.index_fill(1, torch.tensor([4]), 50)}
    short = columns(other, 0, 6)
    wanted = [generate(model, x) for x in (inputs, other, short)]
    old = client.import_session(ROOT / f"tests/fixtures/cache-{family}-v1.safetensors")
    with old, ServerCache(client, model) as cache:
        with pytest.raises(ValueError, match="pass trust=True"):
            cache.load([old])
        cache.load([old], trust=True)
        with cache.save()[0] as again, pytest.raises(ValueError, match="pass trust=True"):
            cache.load([again])
        assert_same(generate(model, short, copy.deepcopy(cache)), wanted[2])
        before = cache.sessions[0].id
        assert_same(generate(model, inputs, cache), wanted[0])
        assert cache.sessions[0].id == before
        assert_same(generate(model, other, cache), wanted[1])
