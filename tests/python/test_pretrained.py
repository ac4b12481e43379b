"""The demo's real model. $ATTND_RECORDING names a file of its q, k and v, recorded if absent."""

import contextlib
import copy
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TextStreamer

import attnd
import generate
from attnd.transformers import ServerCache
from oracle import LSE_SHARE, TOLERANCE, attention, error
from recording import record
from servers import serve
from test_docs import run_snippets

pytestmark = pytest.mark.also_embedded

PREFILL = 100


def test_greedy_tokens_equal_the_local_ones(client, pretrained):
    model, tokenizer = pretrained
    inputs = generate.tokenize(tokenizer, generate.PROMPT)
    options = {"do_sample": False, "min_new_tokens": 64, "max_new_tokens": 64}
    want = model.generate(**inputs, **options)
    with ServerCache(client, model) as cache:
        got = model.generate(**inputs, **cache.as_kwargs(), **options)
        assert cache.sessions[0].info().tokens == inputs["input_ids"].shape[1] + 63
    assert got.tolist() == want.tolist()


def test_the_beams_of_a_padded_batch_equal_the_local_ones(client, pretrained):
    model, tokenizer = pretrained
    rows = [generate.tokenize(tokenizer, x)["input_ids"][0] for x in (generate.PROMPT, "Why?")]
    mask = pad_left([torch.ones_like(row) for row in rows])
    inputs = {"input_ids": pad_left(rows), "attention_mask": mask}
    options = {"num_beams": 3, "num_return_sequences": 3, "do_sample": False, "max_new_tokens": 12}
    options |= {"min_new_tokens": 12, "return_dict_in_generate": True, "output_scores": True}
    want = model.generate(**inputs, **options)
    with ServerCache(client, model) as cache:
        got = model.generate(**inputs, **cache.as_kwargs(), **options)
        held = [session.info().tokens for session in cache.sessions]
    assert got.sequences.tolist() == want.sequences.tolist()
    assert error(got.sequences_scores, want.sequences_scores) <= TOLERANCE[torch.float32]
    assert held == [len(row) + 11 for row in rows for _ in range(3)]
    assert got.beam_indices[:, 1:].diff().any(), "no beam ever took another's past"


@torch.no_grad()
def test_text_streams_in_bf16_across_a_restart_as_accurately_as_locally(
    device, pretrained, tmp_path
):
    exact, tokenizer = pretrained
    exact = copy.deepcopy(exact).to(device)
    model = copy.deepcopy(exact).bfloat16()
    inputs = generate.tokenize(tokenizer, generate.PROMPT).to(device)
    new_tokens, words = 64 if device == "cuda" else 16, []

    with contextlib.ExitStack() as servers:

        def start(listen="127.0.0.1:0"):
            return servers.enter_context(
                serve("--state-dir", tmp_path, device=device, listen=listen)
            )

        class Restarting(TextStreamer):
            def on_finalized_text(self, text, stream_end=False):
                words.append(text)
                if len(words) == new_tokens // 2:
                    servers.close()
                    start(client.address)

        with attnd.connect(start()) as client, ServerCache(client, model) as cache:
            first = client.info()
            got = model.generate(
                **inputs,
                **cache.as_kwargs(),
                do_sample=False,
                min_new_tokens=new_tokens,
                max_new_tokens=new_tokens,
                output_logits=True,
                return_dict_in_generate=True,
                streamer=Restarting(tokenizer, skip_prompt=True),
            )
            assert client.info().local_socket != first.local_socket
    assert first.code_path != "plain"

    want, local = (x(got.sequences[:, :-1]).logits[0, -new_tokens:].cpu() for x in (exact, model))
    ours, theirs = error(torch.cat(got.logits).cpu(), want), error(local, want)
    print(
        f"{first.device_name}, {first.code_path}: {ours:.2e}, local {theirs:.2e}: {''.join(words)}"
    )
    assert ours <= 1.5 * theirs


def pad_left(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")


def test_the_snippets_of_the_manual_run(client, pretrained, monkeypatch, capsys):
    if pretrained[0].name_or_path != generate.MODELS[0]:
        pytest.skip(f"{generate.MODELS[0]} could not be downloaded")
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    names = run_snippets("docs/transformers.md")
    names["client"].close()
    assert "The capital of France is Paris" in capsys.readouterr().out
    assert names["model"].model.layers[0].self_attn.k_proj.weight.grad.any()


@pytest.fixture(scope="session")
def recorded(request, tmp_path_factory):
    path = Path(os.environ.get("ATTND_RECORDING") or tmp_path_factory.mktemp("qkv") / "recorded")
    if not path.exists():
        record(*request.getfixturevalue("pretrained"), path)
    tensors = load_file(path)
    return [tensors[name][:, None] for name in "qkv"]


def test_recorded_activations_replay_in_bf16(client, recorded):
    """Prefill and decode are judged apart in every layer, so that neither can hide the other."""
    q, k, _ = recorded
    layers, _, tokens, heads, dim = q.shape
    spec = attnd.Layer(
        attnd.Dense(causal=True), dtype=q.dtype, query_heads=heads, kv_heads=k.shape[3], key_dim=dim
    )
    spans = [slice(PREFILL)] + [slice(t, t + 1) for t in range(PREFILL, tokens)]
    results = [[] for _ in range(layers)]
    with client.create_session(layers * [spec]) as session:
        for span in spans:
            for layer in range(layers):
                step = (x[layer, :, span] for x in recorded)
                results[layer].append(session.step(layer, *step, return_lse=True))

    errors = {"out": [], "lse": []}
    for layer, steps in enumerate(results):
        for name, want in zip(errors, attention(*(x[layer] for x in recorded)), strict=True):
            got = torch.cat([getattr(step, name) for step in steps], 1)
            errors[name] += [error(got[:, s], want[:, s]) for s in (spans[0], slice(PREFILL, None))]
    print(
        f"{layers} layers, worst error: out {max(errors['out']):.1e}, lse {max(errors['lse']):.1e}"
    )
    assert max(errors["out"]) <= TOLERANCE[torch.bfloat16]
    assert max(errors["lse"]) <= TOLERANCE[torch.bfloat16] * LSE_SHARE
