"""Layers that store their keys and values in 8 bits, and latent ones."""

import asyncio
import contextlib
import dataclasses
import functools
import io
from unittest import mock

import pytest
import safetensors.torch
import torch

import attnd
import attnd.aio
import attnd.split
import tiny_models
from attnd.transformers import ServerCache, _latent
from attnd.wan import WanCache
from oracle import attention, causal, check, error, qkv
from servers import ROOT
from splitting import addresses, clients  # noqa: F401
from test_wan import ROLLING, SMALL, denoise, passes, sparse, worst
from tiny_models import assert_same, build, generate, prompts
from wan_model import Pipeline

CAUSAL = attnd.Dense(causal=True)
INT8 = attnd.Layer(
    CAUSAL, dtype="float32", query_heads=4, kv_heads=2, key_dim=64, cache_dtype="int8"
)
LATENT = dataclasses.replace(INT8, cache_dtype=None, latent=True, value_dim=48)
FRAMES = attnd.Hierarchical(keep_ratio=0.5, frame_tokens=64, keep_frames=2)
both = pytest.mark.also_embedded


def tensors_of(session):
    session.export(file := io.BytesIO())
    return safetensors.torch.load(file.getvalue())


def hadamard(size):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5, matrix)
    return matrix


@both
def test_int8_is_near_the_exact_result_despite_large_channels_at_half_the_size(client):
    q, k, v = qkv(200, dim=128, dtype=torch.float16)
    k[..., :2] += 20
    small = dataclasses.replace(INT8, dtype="float16", key_dim=128)
    exact = dataclasses.replace(small, cache_dtype=None)
    with client.create_session([small]) as session, client.create_session([exact]) as other:
        other.store(0, k, v)
        prefill = session.step(0, q[:, :-1], k[:, :-1], v[:, :-1]).out
        out = torch.cat([prefill, session.step(0, q[:, -1:], k[:, -1:], v[:, -1:]).out], 1)
        assert error(out, attention(q, k, v, causal(200, 200))[0]) < 2.5e-2
        assert session.info().pool_bytes <= 0.54 * other.info().pool_bytes
        assert session.info().layers[0].spec.cache_dtype == "int8"


@both
def test_an_int8_snapshot_reads_as_documented_and_has_exact_means(client):
    _, k, v = qkv(128, dim=96)
    small = dataclasses.replace(INT8, op=FRAMES, key_dim=96)
    with client.create_session([small, dataclasses.replace(small, cache_dtype=None)]) as session:
        session.store(0, k, v)
        session.store(1, k, v)
        saved = tensors_of(session)
    assert saved["layers.0.means"].equal(saved["layers.1.means"])
    for name in ("key", "value"):
        scales = saved[f"layers.0.{name}_scales"].float()[..., None]
        rows = (saved[f"layers.0.{name}s"].float() - 128) * scales
        rows[..., 32:] @= hadamard(64)
        rows[..., :64] @= hadamard(64)
        assert error(rows, saved[f"layers.1.{name}s"]) < 1e-2


def test_a_token_is_stored_alike_by_a_decode_step_and_by_a_long_one(client):
    q, k, v = qkv(70)
    with client.create_session([INT8, INT8]) as session:
        session.store(0, k, v)
        for token in zip(*(x.split(1, 1) for x in (q, k, v)), strict=True):
            session.step(1, *token)
        saved = tensors_of(session)
    for name in ("keys", "values", "key_scales", "value_scales"):
        assert saved[f"layers.0.{name}"].equal(saved[f"layers.1.{name}"])
    assert not saved["layers.0.key_scales"][1, :, 6:].any()


@both
def test_a_latent_layer_takes_its_values_from_its_keys(client):
    q, k, _ = qkv(100)
    with client.create_session([LATENT]) as session:
        session.store(0, k[:, :90])
        result = session.step(0, q[:, 90:], k[:, 90:], return_lse=True)
        check(result, q[:, 90:], k, k[..., :48], causal(10, 100))
        assert session.info().pool_bytes == 128 * 2 * 64 * 4
        assert "layers.0.values" not in tensors_of(session)
        with pytest.raises(attnd.InvalidArgumentError, match=r"layer is latent.*Send k alone"):
            session.step(0, q, k, k[..., :48])
        assert session.length(0) == 100


def test_an_asyncio_session_takes_k_alone_too(address):
    async def main():
        async with (
            await attnd.aio.connect(address) as client,
            await client.create_session([LATENT]) as session,
        ):
            return await session.step(0, q, k, return_lse=True)

    q, k, _ = qkv(9)
    check(asyncio.run(main()), q, k, k[..., :48], causal(9, 9))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"latent": True}, "latent layer can't have cache_dtype"),
        ({"op": attnd.Linear()}, "cache_dtype is for softmax layers"),
        ({"op": attnd.Linear(), "cache_dtype": None, "latent": True}, "latent is for softmax"),
        ({"cache_dtype": None, "latent": True, "value_dim": 65}, "part of its keys"),
        ({"key_dim": 513}, "dims up to 512"),
    ],
)
def test_layers_that_cannot_be_are_refused(client, changes, message):
    with pytest.raises(attnd.InvalidArgumentError, match=message):
        client.create_session([dataclasses.replace(INT8, **changes)])


def test_other_cache_types_and_missing_values_are_refused(client):
    with pytest.raises(ValueError, match="cache_dtype is 'fp8'"):
        client.create_session([dataclasses.replace(INT8, cache_dtype="fp8")])
    with client.create_session([INT8]) as session, pytest.raises(TypeError, match="only a latent"):
        session.step(0, *qkv(1)[:2])


def test_split_sessions_have_both_formats(clients):  # noqa: F811
    q, k, v = qkv(70)
    layers = [INT8, LATENT]
    with (
        clients[0].create_session(layers) as whole,
        attnd.split.create_session(clients[:2], layers) as split,
    ):
        assert error(split.step(0, q, k, v).out, whole.step(0, q, k, v).out) < 1e-6
        assert error(split.step(1, q, k).out, whole.step(1, q, k).out) < 1e-6
        assert [x.spec for x in split.info().layers] == [x.spec for x in whole.info().layers]


@pytest.mark.parametrize("config", [ROLLING, sparse(SMALL)], ids=["sinks", "sparse"])
def test_a_video_in_int8_stays_near_the_exact_one(client, config):
    pipeline, steps = Pipeline(config), passes(config, [3] * 4)
    want = denoise(pipeline, steps)
    with WanCache(client, pipeline, cache_dtype="int8"):
        assert worst(denoise(pipeline, steps), want) < 2e-2
        assert pipeline.kv_cache1.sessions[0].info().layers[0].spec.cache_dtype == "int8"


@torch.no_grad()
def test_an_int8_cache_loads_only_as_one(client):
    model, inputs = build("qwen3_next"), prompts(9, 5)
    with ServerCache(client, model, cache_dtype="int8") as cache:
        got = generate(model, inputs, cache).logits[0]
        saved = cache.save()
        assert [x.spec.cache_dtype for x in saved[0].info().layers] == [None, "int8", None]
        cache.load(saved)
    assert error(got, generate(model, inputs).logits[0]) < 2e-2
    with ServerCache(client, model) as cache, pytest.raises(ValueError, match="cache_dtype='int8'"):
        cache.load(saved)
    for session in saved:
        session.delete()


@both
@torch.no_grad()
def test_int8_stays_near_where_padding_takes_room_in_a_window(client):
    """At a dim that is no power of two, a huge key's rounding errors reach its other channels."""
    model, inputs = build("mistral", head_dim=96, initializer_range=0.1), prompts(*4 * [40])
    inputs["attention_mask"][:, [10, 11, 20, 21, 22, 31]] = 0
    want = model(**inputs).logits
    with ServerCache(client, model, cache_dtype="int8") as cache:
        passes = (tiny_models.columns(inputs, x, x + 2) for x in range(0, 40, 2))
        got = torch.cat([model(**x, **cache.as_kwargs()).logits for x in passes], 1)
    assert ((got - want).norm(dim=2) / want.norm(dim=2)).max() < 2e-2


@torch.no_grad()
def test_int8_barely_moves_a_real_model(client, pretrained):
    model, tokenizer = pretrained
    ids = tokenizer((ROOT / "README.md").read_text(), return_tensors="pt").input_ids[:, :256]
    exact = model(ids, use_cache=False).logits.log_softmax(-1)
    with ServerCache(client, model, cache_dtype="int8") as cache:
        rounded = model(ids, **cache.as_kwargs()).logits.log_softmax(-1)
    assert 1e-5 < (exact.exp() * (exact - rounded)).sum(-1).mean() < 6e-4


def is_latent(infos):
    return infos[0].layers[-1].spec.latent


@both
@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_linear"])
@torch.no_grad()
def test_latent_attention_caches_only_its_latents(client, family):
    infos = tiny_models.assert_generates_as_locally(client, build(family), prompts(9, 4))
    spec = infos[0].layers[-1].spec
    assert (spec.latent, spec.kv_heads, spec.key_dim, spec.value_dim) == (True, 1, 24, 16)


@torch.no_grad()
def test_latents_are_cached_under_a_mask_of_the_callers_own(client):
    model, ids = build("deepseek_v3"), prompts(9)["input_ids"]
    mask = torch.randn(1, 1, 9, 9) + torch.full((9, 9), -torch.inf).triu(1)
    want = model(ids, attention_mask=mask, use_cache=False).logits
    with ServerCache(client, model) as cache:
        model(ids[:, :6], attention_mask=mask[..., :6, :6], **cache.as_kwargs())
        got = model(ids[:, 6:], attention_mask=mask[..., 6:, :], **cache.as_kwargs()).logits
    tiny_models.assert_close(got, want[:, 6:])


@torch.no_grad()
def test_an_adapted_expansion_is_absorbed_and_any_other_is_cached(client):
    model, inputs = build("deepseek_v3"), prompts(9)
    module = model.model.layers[-1].self_attn
    plain = module.kv_b_proj
    for change, stays_latent in (
        (torch.nn.Linear(plain.out_features, plain.out_features, bias=False), True),
        (torch.nn.Linear(plain.out_features, plain.out_features), False),
        (torch.nn.ReLU(), False),
        (torch.nn.Hardtanh(-1.5, 1.5), False),
    ):
        module.kv_b_proj = torch.nn.Sequential(plain, change).eval()
        assert (
            is_latent(tiny_models.assert_generates_as_locally(client, model, inputs))
            == stays_latent
        )


@torch.no_grad()
def test_a_hook_on_the_expansion_is_followed_from_a_caches_first_pass(client):
    model, inputs = build("deepseek_v3"), prompts(9, 4)
    projection = model.model.layers[-1].self_attn.kv_b_proj
    hook = functools.partial(projection.register_forward_hook, lambda *args: args[2].tanh())
    with hook():
        want = generate(model, inputs)
        assert not is_latent(tiny_models.assert_generates_as_locally(client, model, inputs))
    with ServerCache(client, model) as cache:
        model(**tiny_models.columns(inputs, 0, 6), **cache.as_kwargs())
        with hook():
            with pytest.raises(NotImplementedError, match="hook that was put on `kv_b_proj`"):
                model(**tiny_models.columns(inputs, 6), **cache.as_kwargs())
            cache.reset()
            assert_same(generate(model, inputs, cache), want)


@torch.no_grad()
def test_latents_need_no_rotated_part(client):
    model = build("kimi_linear", qk_rope_head_dim=0)
    assert is_latent(tiny_models.assert_generates_as_locally(client, model, prompts(9, 4)))


@contextlib.contextmanager
def loaded_expanded(client, model, inputs):
    with (
        mock.patch.object(_latent, "_can_absorb", return_value=False),
        ServerCache(client, model) as cache,
    ):
        model(**inputs, **cache.as_kwargs())
        saved = cache.save()
    with ServerCache(client, model) as cache:
        cache.load(saved)
        for session in saved:
            session.delete()
        yield cache


@torch.no_grad()
def test_a_cache_that_was_saved_expanded_still_loads(client):
    model, inputs = build("deepseek_v3"), prompts(9)
    want = generate(model, inputs)
    with loaded_expanded(client, model, tiny_models.columns(inputs, 0, 6)) as cache:
        assert cache.get_seq_length() == 6
        assert_same(generate(model, inputs, cache), want)
        assert not is_latent([cache.sessions[0].info()])
        cache.reset()
        assert_same(generate(model, inputs, cache), want)
        assert is_latent([cache.sessions[0].info()])


@torch.no_grad()
def test_expanded_rows_never_meet_latent_ones(client):
    model, inputs = build("deepseek_v3"), prompts(9)
    with loaded_expanded(client, model, inputs) as cache:
        assert not cache.keep_prefix()
        model(**inputs, **(other := cache.new()).as_kwargs())
        with pytest.raises(ValueError, match="holds latents, and the other expanded"):
            cache.join(other)
        assert cache.batch_size == other.batch_size == 1


@torch.no_grad()
def test_expanded_rows_that_are_lost_come_back_as_latents(client):
    model, inputs = build("deepseek_v3"), prompts(9, 2)
    first, rest = tiny_models.columns(inputs, 0, 5), tiny_models.columns(inputs, 5)
    want = model(**rest, past_key_values=model(**first).past_key_values).logits
    with loaded_expanded(client, model, first) as cache:
        client.resume_session(cache.sessions[0].id).delete()
        got = model(**rest, **cache.as_kwargs()).logits
        assert is_latent([cache.sessions[0].info()])
    tiny_models.assert_close(got, want)


def test_latents_are_not_rounded(client):
    with pytest.raises(NotImplementedError, match="cache_dtype for latent attention"):
        ServerCache(client, build("deepseek_v3"), cache_dtype="int8").__enter__()
