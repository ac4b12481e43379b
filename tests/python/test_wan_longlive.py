"""WanCache with passes over the window's frames again, as LongLive makes after a new prompt."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from attnd.wan import WanCache
from oracle import TOLERANCE
from test_wan import FRAME, ROLLING, denoise, disagreement, noise, passes, worst
from test_wan_variants import assert_refused, variant
from wan_model import Pipeline, SelfAttention, rotate

pytestmark = pytest.mark.also_embedded

CONFIG = dataclasses.replace(ROLLING, layers=2, local_attn_size=6, sink_size=2)


class Attention(SelfAttention):
    """It has LongLive's calls and rules. A slot is a frame's position, keys and values."""

    keeps_sinks = True

    def forward(
        self,
        x,
        seq_lens,
        grid_sizes,
        freqs,
        block_mask,
        kv_cache=None,
        current_start=0,
        cache_start=None,
        sink_recache_after_switch=False,
    ):
        frames, rows, columns = grid_sizes[0].tolist()
        shape = (-1, frames, rows, columns, self.num_heads, self.head_dim)
        q, k, v = self.norm_q(self.q(x)), self.norm_k(self.k(x)), self.v(x)
        q, k, v, first = *(y.view(shape) for y in (q, k, v)), current_start // (rows * columns)
        slots = list(kv_cache["slots"])
        ahead = first + frames - int(kv_cache["global_end_index"]) // (rows * columns)
        keeps = self.keeps_sinks and ahead <= 0 < first and not sink_recache_after_switch
        slots += [None] * ahead
        del slots[self.sink_size : self.sink_size + max(0, len(slots) - self.local_attn_size)]
        for n, slot in enumerate(range(len(slots) - frames, len(slots))):
            if not (keeps and slot < self.sink_size):
                slots[slot] = first + n, k[:, n], v[:, n]
        places, own = [slot[0] for slot in slots], list(range(first, first + frames))
        if self.long_video_gen:
            places = list(range(len(slots)))
            own = places[-frames:]
        k, v = (torch.stack([slot[n] for slot in slots], 1) for n in (1, 2))
        out = functional.scaled_dot_product_attention(
            rotate(q, own, freqs), rotate(k, places, freqs), v.flatten(1, 3).transpose(1, 2)
        )
        return self.o(out.transpose(1, 2).flatten(2)), (current_start + x.shape[1], 0, slots)


class LongLive(Pipeline):
    def __init__(self, config=CONFIG):
        super().__init__(config)
        self.blocks = torch.nn.ModuleList(Attention(config) for _ in self.blocks)

    def _initialize_kv_cache(self):
        self.kv_cache1 = [
            {"slots": [], "k": torch.ones(1), "global_end_index": torch.tensor([0])}
            for _ in self.blocks
        ]

    def _apply_cache_updates(self, kv_cache, changes):
        for index, (end, _, slots) in changes:
            kv_cache[index]["global_end_index"].fill_(end)
            if slots is not None:
                kv_cache[index]["slots"] = slots

    @torch.no_grad()
    def run(self, steps):
        """Each step is noise, its first frame, and whether it is to write the sinks too."""
        results = []
        for chunk, first, renews in steps:
            x, changes = chunk.flatten(1, 3).to(self.blocks[0].q.weight), []
            rest = None, torch.tensor([chunk.shape[1:4]] * len(x)), self.freqs.to(x.device), None
            for index, (block, entry) in enumerate(zip(self.blocks, self.kv_cache1, strict=True)):
                if renews:
                    entry["k"].zero_()
                out, change = block(x, *rest, entry, first * FRAME, 0, renews)
                changes.append((index, change))
                x = functional.rms_norm(out, out.shape[2:])
            self._apply_cache_updates(self.kv_cache1, changes)
            results.append(x)
        return results


def story(frames, renews):
    """Two passes over each chunk, and new prompts before the cache fills, as it does and after."""
    steps = []
    for first in range(0, 18, frames):
        if first in (4, 6, 8, 14):
            recached = min(first, CONFIG.local_attn_size)
            steps += [(recached, first - recached, x) for x in (renews, renews, False)]
        steps += [(frames, first, False)] * 2
    return [(noise(CONFIG, count, batch=2), *rest) for count, *rest in steps]


def local(pipeline, steps):
    pipeline._initialize_kv_cache()
    return pipeline.run(steps)


@pytest.mark.parametrize("renews", [False, True])
@pytest.mark.parametrize(("frames", "moves_sinks"), [(2, False), (1, True)])
def test_every_pass_of_a_story_agrees(client, device, frames, moves_sinks, renews):
    pipeline = LongLive(dataclasses.replace(CONFIG, long_video_gen=moves_sinks)).to(device)
    want = local(pipeline, steps := story(frames, renews))
    with WanCache(client, pipeline):
        assert worst(pipeline.run(steps), want) <= TOLERANCE[torch.float32]
        assert pipeline.kv_cache1[1]["global_end_index"].item() == 18 * FRAME
        assert len(client.list_sessions()) == 2


@pytest.mark.parametrize("renews", [False, True])
def test_a_recache_that_fails_in_a_later_layer_can_be_made_again(client, monkeypatch, renews):
    pipeline, steps = LongLive(), story(2, renews)
    want, compute = local(pipeline, steps), client._executor.compute
    at = next(n for n, (x, first, _) in enumerate(steps) if (first, x.shape[1]) == (8, 6))
    outcomes = iter([None, KeyboardInterrupt])

    async def interrupted(work):
        answer = await compute(work)
        if problem := next(outcomes):
            raise problem
        return answer

    with WanCache(client, pipeline):
        got = pipeline.run(steps[:at])
        with monkeypatch.context() as patch:
            patch.setattr(client._executor, "compute", interrupted)
            with pytest.raises(KeyboardInterrupt):
                pipeline.run(steps[at:])
        assert worst(got + pipeline.run(steps[at:]), want) <= TOLERANCE[torch.float32]


def test_what_is_no_whole_recache_is_refused(client):
    pipeline, steps = LongLive(), story(2, False)
    want = local(pipeline, steps)
    with WanCache(client, pipeline):
        got = pipeline.run(steps[:-2])
        for first, frames in (13, 3), (9, 7), (8, 6), (14, 1):
            with pytest.raises(ValueError, match="A recache must cover the whole window"):
                pipeline.run([(noise(CONFIG, frames, batch=2), first, False)])
        assert worst(got + pipeline.run(steps[-2:]), want) <= TOLERANCE[torch.float32]
        pipeline.kv_cache1[0]["v"].zero_()
        with pytest.raises(NotImplementedError, match="has been zeroed"):
            pipeline.run(steps[-1:])


def test_a_fork_that_writes_its_sinks_and_blocks_with_no_model_are_refused(client):
    pipeline = LongLive()
    with pytest.raises(NotImplementedError, match="the model that writes its cache"):
        WanCache(client, pipeline.blocks)
    pipeline.blocks[1].keeps_sinks = False
    assert_refused(client, pipeline, "its own result differs")


def test_another_model_recaches_its_window_only_if_its_own_cache_does(client, device):
    steps = [
        *passes(ROLLING, [3] * 4),
        (noise(ROLLING, 5), 7 * FRAME),
        (noise(ROLLING, 3), 12 * FRAME),
    ]
    assert disagreement(client, Pipeline(ROLLING).to(device), steps) <= TOLERANCE[torch.float32]

    def never_goes_back(self, start, _):
        self.latest = max(start and getattr(self, "latest", 0), start)
        return self.latest

    pipeline = variant(start=never_goes_back)
    with WanCache(client, pipeline), pytest.raises(ValueError, match="A recache must"):
        denoise(pipeline, steps)
