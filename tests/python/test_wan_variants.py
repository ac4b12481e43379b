"""Modules with Self-Forcing's names and other cache rules. WanCache follows each or refuses it."""

import dataclasses

import pytest
import torch
from torch.nn import functional

import wan_model
from attnd.wan import WanCache
from oracle import TOLERANCE
from test_wan import LONG, ROLLING, SMALL, denoise, disagreement, passes, sparse
from wan_model import Pipeline, SelfAttention, rotate

pytestmark = pytest.mark.also_embedded


class Variant(SelfAttention):
    """It keeps a window of frames, and its attributes say how it departs from Self-Forcing."""

    keep = 1.0  # The share of the first sink's values that stays when a frame leaves.
    moves_sinks = has_empty_sinks = False
    scale = None

    def forward(
        self, x, seq_lens, grid_sizes, freqs, block_mask, kv_cache, current_start, cache_start=None
    ):
        frames, rows, columns = grid_sizes[0].tolist()
        shape = (-1, frames, rows, columns, self.num_heads, self.head_dim)
        q, k, v = (
            y.view(shape) for y in (self.norm_q(self.q(x)), self.norm_k(self.k(x)), self.v(x))
        )
        first = self.start(current_start, cache_start) // (rows * columns)
        held = [entry for entry in kv_cache["frames"] if entry[0] < first]
        held += [(first + n, k[:, n], v[:, n]) for n in range(frames)]
        while len(held) > self.local_attn_size:
            left = held.pop(self.sink_size)
            held[0] = *held[0][:2], held[0][2].lerp(left[2], 1 - self.keep)
        kv_cache["frames"] = held
        places = list(range(len(held))) if self.moves_sinks else [entry[0] for entry in held]
        k, v = (torch.stack([entry[n] for entry in held], 1) for n in (1, 2))
        q, k, v = (
            rotate(q, places[-frames:], freqs),
            rotate(k, places, freqs),
            v.flatten(1, 3).transpose(1, 2),
        )
        empty = max(0, self.sink_size - len(held)) * rows * columns * self.has_empty_sinks
        k, v = (functional.pad(y, (0, 0, 0, empty)) for y in (k, v))
        out = functional.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.o(out.transpose(1, 2).flatten(2))

    def start(self, current_start, cache_start):
        return current_start


def variant(config=ROLLING, base=Variant, **attributes):
    """Only its last block is the variant."""
    pipeline = Pipeline(dataclasses.replace(config, layers=2))
    pipeline.blocks[1].__class__ = type("Fork", (base,), attributes)
    return pipeline


def assert_refused(client, pipeline, words):
    with pytest.raises(NotImplementedError, match=words):
        WanCache(client, pipeline)
    assert not any("forward" in vars(block) for block in pipeline.blocks)
    assert client.list_sessions() == []


@pytest.mark.parametrize(
    "attributes", [{}, {"moves_sinks": True}, {"has_empty_sinks": True}], ids=str
)
def test_a_rule_that_no_setting_names_is_followed(client, device, attributes):
    config = dataclasses.replace(ROLLING, sink_size=3)
    pipeline, steps = variant(config, **attributes).to(device), passes(config, [1, 1, 3, 3, 3, 3])
    assert disagreement(client, pipeline, steps) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("moves_sinks", [False, True])
def test_sinks_that_take_in_a_thousandth_of_what_leaves(client, device, dtype, moves_sinks):
    WanCache(client, variant(moves_sinks=moves_sinks).to(device, dtype)).close()
    pipeline = variant(keep=0.999, moves_sinks=moves_sinks).to(device, dtype)
    assert_refused(client, pipeline, "at frame .* its own result differs")


def test_other_rules_and_interfaces_are_refused(client):
    def returning_more(self, *arguments):
        return SelfAttention.forward(self, *arguments), None

    def taking_more(
        self, x, seq_lens, grid_sizes, freqs, block_mask, kv_cache, current_start, recache
    ):
        raise AssertionError

    for attributes, words in [
        ({"scale": 0.12}, "at frame 0"),
        ({"start": lambda self, now, given: now if given is None else given}, "result differs"),
        ({"forward": returning_more}, "returns a tuple"),
        ({"forward": taking_more}, "also takes `recache`"),
        ({"start": None}, "its own forward fails"),
    ]:
        assert_refused(client, variant(**attributes), words)


def test_a_pipeline_whose_own_cache_rolls_later_is_refused(client):
    class Roomy(Pipeline):
        frame_seq_length, frames = 30, 7

        def _initialize_kv_cache(self, batch_size, dtype, device):
            self.kv_cache1 = [{"k": torch.zeros(1, self.frames * 30, 2, 64, device=device)}]

    pipeline = Roomy(ROLLING)
    WanCache(client, pipeline).close()
    pipeline.frames = 21
    assert_refused(client, pipeline, "its cache holds 21 frames, and its window 7")


def test_another_choice_of_blocks_is_refused_and_dense_attention_is_followed(client, monkeypatch):
    pipeline, select = Pipeline(sparse(LONG)), wan_model.select
    monkeypatch.setattr(wan_model, "select", lambda q, k, *rest: select(-q, k, *rest))
    assert_refused(client, pipeline, "pick other keys")
    monkeypatch.setattr(wan_model, "select", lambda *_: None)
    steps = passes(pipeline.config, [3] * 3)
    assert disagreement(client, pipeline, steps) <= TOLERANCE[torch.float32]


def test_a_rule_or_a_table_that_changes_later_is_refused_as_the_video_starts(client):
    pipeline, steps = variant(), passes(ROLLING, [3])
    with WanCache(client, pipeline):
        pipeline.blocks[1].keep = 0.9
        with pytest.raises(NotImplementedError, match="its own result differs"):
            denoise(pipeline, steps)
        pipeline.freqs[8:] = pipeline.freqs[8].clone()
        with pytest.raises(NotImplementedError, match="rotary table"):
            denoise(pipeline, steps)


def test_the_check_leaves_the_model_and_the_random_numbers_as_they_were(client):
    pipeline = Pipeline(SMALL)
    before, seed = dict(vars(pipeline.blocks[0])), torch.get_rng_state()
    modules = list(pipeline.modules())
    with WanCache(client, pipeline) as cache:
        assert not cache.paths
        assert client.list_sessions() == []
    assert (vars(pipeline.blocks[0]), list(pipeline.modules())) == (before, modules)
    assert torch.get_rng_state().equal(seed)
