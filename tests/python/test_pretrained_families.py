"""Whisper, T5 and GPT-2 with their real weights and default configs."""

import wave

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
)

import attnd
from attnd.transformers import ServerAttention, ServerCache
from servers import ROOT


@pytest.fixture
def client(device):
    with attnd.embed(device=device) as client:
        yield client


def load(auto, name):
    try:
        return auto.from_pretrained(name), AutoProcessor.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} couldn't be downloaded")


def generated_as_locally(client, model, processor, inputs, **options):
    want = model.generate(**inputs, **options)
    with ServerCache(client, model) as cache:
        got = model.generate(**inputs, **options, **cache.as_kwargs())
        assert cache.sessions
    assert got.equal(want)
    return processor.batch_decode(got, skip_special_tokens=True)


def test_whisper_transcribes(client):
    model, processor = load(AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    # espeak-ng 1.51 spoke it.
    with wave.open(str(ROOT / "tests/fixtures/speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.uint8) / 128 - 1
    inputs = processor(samples, sampling_rate=16000, return_tensors="pt")
    (text,) = generated_as_locally(client, model, processor, inputs, language="en")
    assert "thank you very much" in text.lower()


def test_t5_translates(client):
    model, tokenizer = load(AutoModelForSeq2SeqLM, "google-t5/t5-small")
    texts = [f"translate English to German: {x}" for x in ("The house is wonderful.", "Thank you.")]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    texts = generated_as_locally(client, model, tokenizer, inputs, num_beams=2, max_new_tokens=12)
    assert texts[0] == "Das Haus ist wunderbar."


def test_gpt2_is_fine_tuned_with_its_dropout(client):
    model, tokenizer = load(AutoModelForCausalLM, "openai-community/gpt2")
    ids = tokenizer("The purple walrus audits nine quiet teapots.", return_tensors="pt").input_ids
    assert model.config.attn_pdrop > 0
    # Only attention's inputs are trained, so all that is learned has come back through attnd.
    for name, weight in model.named_parameters():
        weight.requires_grad = "c_attn" in name
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.02)
    before = model(ids, labels=ids).loss.item()
    with ServerAttention(client, model.train()) as remote:
        for _ in range(4):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
    assert remote.paths.total() == 4 * model.config.n_layer
    assert model.eval()(ids, labels=ids).loss.item() < 0.8 * before
