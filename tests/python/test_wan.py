"""WanCache against the stand-in of examples/wan_model.py, which keeps its own cache."""

import dataclasses
import re
import subprocess
import sys

import pytest
import torch

import attnd
import wan_cache
from attnd.wan import WanCache
from oracle import TOLERANCE, error
from servers import ROOT, serve
from sessions import wait_for_sessions
from test_docs import run_snippets
from wan_model import Config, Pipeline, rotary_table

pytestmark = pytest.mark.also_embedded

# As with Self-Forcing's 30 × 52, frames straddle the server's pages.
SMALL = Config(layers=1, rows=5, columns=6)
ROLLING = dataclasses.replace(SMALL, local_attn_size=7, sink_size=2)
LONG = dataclasses.replace(ROLLING, long_video_gen=True)
FRAME = 30


def sparse(config, **settings):
    chosen = {
        "sparsity_list": [0.0, 0.4, 0.5, 0.7, 0.6, 0.8],
        "frame_seq": 128,
        "BLKQ": 64,
        "BLKK": 64,
        "keep_frames": 3,
        "keep_sink": 1,
        "keep_near": 1,
    }
    return dataclasses.replace(config, rows=8, columns=16, sparse_config=chosen | settings)


def noise(config, frames, batch=1):
    return torch.randn(batch, frames, config.rows, config.columns, config.heads * config.head_dim)


def passes(config, chunks, batch=1):
    """Two of each chunk, as (noise, current_start)."""
    starts = [sum(chunks[:i]) * config.rows * config.columns for i in range(len(chunks))]
    pairs = zip(chunks, starts, strict=True)
    return [(noise(config, frames, batch), start) for frames, start in pairs for _ in range(2)]


@torch.no_grad()
def denoise(pipeline, steps, kv_cache=None):
    if kv_cache is None:
        pipeline._initialize_kv_cache()
        kv_cache = pipeline.kv_cache1
    like = next(pipeline.parameters())
    return [pipeline.denoise(x.to(like), kv_cache, start) for x, start in steps]


def worst(got, want):
    return max(error(x, y.double()) for x, y in zip(got, want, strict=True))


def disagreement(client, pipeline, steps):
    want = denoise(pipeline, steps)
    with WanCache(client, pipeline):
        return worst(denoise(pipeline, steps), want)


CASES = {
    "no window": (SMALL, [3] * 7),
    "no window, so no sinks": (dataclasses.replace(SMALL, sink_size=2), [3] * 9),
    "window": (dataclasses.replace(SMALL, local_attn_size=6), [3] * 5),
    "window of one chunk": (dataclasses.replace(SMALL, local_attn_size=3), [3] * 3),
    "sinks": (ROLLING, [3] * 7),
    "sinks after a lone first frame": (ROLLING, [1, 4, 4, 4]),
    "long": (LONG, [3] * 8),
    "long, with sinks from two chunks": (LONG, [1, 3, 3, 1, 5, 2]),
    "long, with no sinks": (dataclasses.replace(LONG, sink_size=0), [3] * 5),
    "long, with no window": (dataclasses.replace(LONG, local_attn_size=-1), [3] * 9),
    "long, with heads of 128": (dataclasses.replace(LONG, head_dim=128), [3] * 4),
    "sparse": (sparse(SMALL), [3] * 5),
    "sparse window": (sparse(ROLLING, softmax_scale=0.2), [3] * 6),
    "sparse and long": (sparse(dataclasses.replace(LONG, local_attn_size=9)), [3] * 6),
    "sparse in blocks of 128": (sparse(LONG, BLKQ=128, BLKK=128), [3] * 5),
    "a schedule out of range": (sparse(SMALL, sparsity_list=[0, -0.2, 0.999]), [3] * 3),
}


@pytest.mark.parametrize("case", CASES)
def test_every_pass_agrees_with_the_local_cache(client, device, case):
    config, chunks = CASES[case]
    pipeline, steps = Pipeline(config).to(device), passes(config, chunks, batch=2)
    assert disagreement(client, pipeline, steps) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_long_mode_in_half_precision(client, device, dtype):
    pipeline, steps = Pipeline(LONG).to(device, dtype), passes(LONG, [3] * 6)
    assert disagreement(client, pipeline, steps) <= TOLERANCE[dtype]


def test_long_mode_sends_the_sinks_once_a_chunk_and_needs_them(client, monkeypatch):
    sent, step = [], attnd.Batch.step

    def without_sinks(*arguments, sink_k, **options):
        sent.append(sink_k is not None)
        return step(*arguments, **options)

    pipeline, steps = Pipeline(LONG), passes(LONG, [3] * 4)
    want = denoise(pipeline, steps)
    with WanCache(client, pipeline):
        monkeypatch.setattr(attnd.Batch, "step", without_sinks)
        assert worst(denoise(pipeline, steps), want) > 0.02
    assert sent == [False] * 4 + [True, False] * 2


def test_a_long_video_outruns_the_rotary_table_in_bounded_memory(client):
    config = dataclasses.replace(LONG, rows=2, columns=2, local_attn_size=48)
    pipeline, steps = Pipeline(config), passes(config, [32] * 40)[::2]
    pipeline.freqs = rotary_table(config.head_dim, positions=48)
    want = denoise(pipeline, steps)
    with WanCache(client, pipeline):
        assert worst(denoise(pipeline, steps), want) <= TOLERANCE[torch.float32]
        (entry,), (session,) = pipeline.kv_cache1, pipeline.kv_cache1.sessions
        assert (entry["global_end_index"].item(), entry["local_end_index"].item()) == (5120, 192)
        assert session.info().pool_bytes <= 8 * 64 * 2 * 128 * 4  # Of the 80 pages stored.


@pytest.mark.parametrize("used_before", [False, True])
def test_a_pipeline_makes_several_videos_and_gets_its_own_cache_back(client, used_before):
    config = dataclasses.replace(LONG, layers=2)
    pipeline = Pipeline(config)
    videos = [noise(config, 12), noise(config, 3), noise(config, 9, batch=2)]
    want = [pipeline.inference(x) for x in videos]
    if not used_before:
        pipeline.kv_cache1 = None
    with WanCache(client, pipeline, ttl=77) as cache:
        assert worst([pipeline.inference(x) for x in videos], want) <= TOLERANCE[torch.float32]
        assert [(x.tokens, x.ttl) for x in client.list_sessions()] == [(9 * FRAME, 77)] * 2
        assert cache.paths.total() == 8 * 3 * 2
        cache.reset()
        assert client.list_sessions() == []
    assert pipeline.inference(videos[0]).equal(want[0])
    with pytest.raises(ValueError, match="closed"):
        cache.new_kv_cache()


def test_a_loop_of_ones_own_keeps_two_caches_and_starts_again_at_0(client):
    pipeline = Pipeline(LONG)
    first, second = passes(LONG, [3] * 4), passes(LONG, [3] * 4)
    want = denoise(pipeline, first), denoise(pipeline, second)
    with WanCache(client, pipeline.blocks) as cache:
        caches = cache.new_kv_cache(), cache.new_kv_cache()
        for _ in range(2):
            got = [
                denoise(pipeline, [step], kv_cache)[0]
                for pair in zip(first, second, strict=True)
                for step, kv_cache in zip(pair, caches, strict=True)
            ]
            assert worst(got[::2] + got[1::2], want[0] + want[1]) <= TOLERANCE[torch.float32]
            assert len(client.list_sessions()) == 2


def test_a_cache_that_is_dropped_frees_its_sessions(client):
    pipeline, steps = Pipeline(SMALL), passes(SMALL, [3, 3])
    want = denoise(pipeline, steps)
    with WanCache(client, pipeline.blocks) as cache:
        entries = list(cache.new_kv_cache())  # They keep it alive.
        denoise(pipeline, steps[:2], entries)
        for _ in range(3):
            denoise(pipeline, steps, dropped := cache.new_kv_cache())
            wait_for_sessions(client, 2)
        del dropped
        wait_for_sessions(client, 1)
        assert worst(denoise(pipeline, steps[2:], entries), want[2:]) <= TOLERANCE[torch.float32]
    with WanCache(client, pipeline.blocks), pytest.raises(ValueError, match="closed"):
        denoise(pipeline, steps, entries)


@pytest.mark.parametrize("since", ["the settings changed", "the session expired"])
def test_a_video_after_one_of_a_single_chunk_is_new(client, since):
    pipeline, steps = Pipeline(dataclasses.replace(LONG, layers=2)), passes(LONG, [3] * 4)
    with WanCache(client, pipeline.blocks) as cache:
        denoise(pipeline, steps[:1], kv_cache := cache.new_kv_cache())
        if since == "the session expired":
            kv_cache.sessions[0].delete()
        else:
            pipeline.blocks[1].sink_size = 0
        got = denoise(pipeline, steps, kv_cache)
    assert worst(got, denoise(pipeline, steps)) <= TOLERANCE[torch.float32]


def test_a_call_with_no_cache_stays_local_and_has_gradients(client):
    pipeline = Pipeline(SMALL)
    with WanCache(client, pipeline) as cache:
        pipeline.denoise(noise(SMALL, 3), [None], 0).square().sum().backward()
        assert pipeline.blocks[0].q.weight.grad.any()
        with pytest.raises(NotImplementedError, match="no_grad"):
            pipeline.denoise(noise(SMALL, 3), cache.new_kv_cache(), 0)
        assert not cache.paths


def test_a_wrong_chunk_is_refused_and_the_video_goes_on(client):
    pipeline, steps = Pipeline(LONG), passes(LONG, [3] * 5)
    want = denoise(pipeline, steps)
    with WanCache(client, pipeline) as cache:
        kv_cache = cache.new_kv_cache()
        with pytest.raises(ValueError, match="the cache is empty"):
            denoise(pipeline, steps[2:], kv_cache)
        got = denoise(pipeline, steps[:6], kv_cache)
        for chunk, frame, words in [
            (noise(LONG, 3), 3, "must be 270 for the next chunk, 180 for the last one again"),
            (noise(LONG, 3, batch=2), 9, "but the video's are"),
            (noise(LONG, 6), 9, "room for 5 beside its sinks"),
        ]:
            with pytest.raises(ValueError, match=words):
                denoise(pipeline, [(chunk, frame * FRAME)], kv_cache)
        with pytest.raises(KeyError, match="in the server"):
            kv_cache[0]["k"]
        with pytest.raises(NotImplementedError, match="in the server"):
            kv_cache[0]["global_end_index"] = torch.tensor([FRAME])
        got += denoise(pipeline, steps[6:], kv_cache)
    assert worst(got, want) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("taken", [False, True])
def test_a_pass_that_fails_as_the_sinks_move_can_be_made_again(client, monkeypatch, taken):
    pipeline, steps = Pipeline(LONG), passes(LONG, [3] * 4)
    want, compute = denoise(pipeline, steps), client._executor.compute

    async def interrupted(work):
        if taken:
            await compute(work)
        raise KeyboardInterrupt

    with WanCache(client, pipeline):
        got = denoise(pipeline, steps[:4])
        with monkeypatch.context() as patch:
            patch.setattr(client._executor, "compute", interrupted)
            with pytest.raises(KeyboardInterrupt):
                denoise(pipeline, steps[4:], pipeline.kv_cache1)
        got += denoise(pipeline, steps[4:], pipeline.kv_cache1)
    assert worst(got, want) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (dataclasses.replace(ROLLING, sink_size=7), "which include the sinks"),
        (sparse(SMALL, BLKQ=128), "blocks are square"),
        (sparse(SMALL, frame_seq=1536), "frame_seq is 1536"),
        (sparse(SMALL, sparsity_list=[0.0]), "sparsity_list has 1 chunks"),
        (sparse(SMALL, BLKQ=32, BLKK=32), "block_size"),
    ],
)
def test_settings_that_cannot_be_honoured_raise(client, config, words):
    pipeline = Pipeline(config)
    with pytest.raises((ValueError, NotImplementedError), match=words), WanCache(client, pipeline):
        pipeline.inference(noise(config, 6))


def test_misuse_says_what_to_do(client):
    pipeline = Pipeline(ROLLING)
    with pytest.raises(TypeError, match=r"attnd\.connect"):
        WanCache(pipeline, client)
    with pytest.raises(TypeError, match="no CausalWanSelfAttention"):
        WanCache(client, torch.nn.Linear(2, 2))
    with WanCache(client, pipeline.blocks) as cache:
        with pytest.raises(ValueError, match="already has a WanCache"):
            WanCache(client, pipeline)
        with pytest.raises(TypeError, match="new_kv_cache"):
            pipeline.inference(noise(ROLLING, 3))
        larger = dataclasses.replace(ROLLING, rows=6)
        with pytest.raises(ValueError, match="max_attention_size is 210"):
            denoise(pipeline, passes(larger, [3]), cache.new_kv_cache())


def test_a_batch_with_too_many_videos_leaves_no_session():
    pipeline = Pipeline(SMALL)
    with serve("--max-sessions", "2") as address, attnd.connect(address) as client:
        with WanCache(client, pipeline):
            with pytest.raises(attnd.ResourceExhaustedError):
                pipeline.inference(noise(SMALL, 3, batch=3))
            assert client.list_sessions() == []
            pipeline.inference(noise(SMALL, 3, batch=2))
        assert client.list_sessions() == []


def test_a_script_that_never_closes_its_cache_leaves_no_session(client):
    script = f"""
import attnd.wan, torch, wan_model
pipeline, client = wan_model.Pipeline(wan_model.Config()), attnd.connect({client.address!r})
attnd.wan.WanCache(client, pipeline)
pipeline.inference(torch.randn(1, 3, 8, 16, 128))
print(len(client.list_sessions()))
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"1\n"), done.stderr
    assert client.list_sessions() == []


def test_the_example_agrees_in_each_mode(client, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["wan_cache.py", "--address", client.address])
    wan_cache.main()
    errors = dict(re.findall(r"(\S+): 21 frames differ by (\S+)", capsys.readouterr().out))
    assert tuple(errors) == wan_cache.MODES
    assert all(0 < float(x) <= TOLERANCE[torch.float32] for x in errors.values())


def test_the_snippets_of_the_video_manual_run(client, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    run_snippets("docs/video.md")["client"].close()
