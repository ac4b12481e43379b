"""examples/chat.py, on the demo's real model."""

import copy
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

import attnd
import chat
from attnd.transformers import ServerCache
from tiny_models import counting_tokens

SYSTEM = 12 * (chat.SYSTEM + " ")
TOPICS = ["rain", "the moon", "a very old oak tree in winter", "salt"]
QUESTIONS = [
    form.format(x)
    for form in ("What is {}?", "{}", "\n\nDescribe {}.", "Spell {}!")
    for x in TOPICS
]


@pytest.fixture
def talker(pretrained):
    if pretrained[1].chat_template is None:
        pytest.skip("the model that could be had is not for chat")
    return pretrained


@torch.no_grad()
def test_users_who_come_at_different_times_get_what_each_gets_alone(talker):
    model, tokenizer = talker
    original = copy.deepcopy(model)
    system, lengths = {"role": "system", "content": SYSTEM}, [2 + user % 5 for user in range(16)]
    start = tokenizer.apply_chat_template([system], return_tensors="pt")["input_ids"]
    local = DynamicCache()
    with attnd.embed(device="cpu") as client:
        (name,) = ServerCache(client, model).as_kwargs()
    model(start, logits_to_keep=1, **{name: local})
    want = []
    for question, length in zip(QUESTIONS, lengths, strict=True):
        messages = [system, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        options = {name: copy.deepcopy(local), "do_sample": False, "max_new_tokens": length}
        want.append(model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :].tolist())

    with attnd.embed(device="cpu") as client, ServerCache(client, model) as cache:
        seen, requests, most_bytes, most_rows = [], [], 0, 0
        with counting_tokens(model, seen):
            service = chat.Chat(cache, model, tokenizer, SYSTEM, most_rows=5)
            for question, length in zip(QUESTIONS, lengths, strict=True):
                requests.append(service.ask(question, length))
                if len(requests) % 2 == 0:
                    service.step()
                info = client.info()
                used = info.pool_bytes - info.pool_free_bytes
                most_bytes, most_rows = max(most_bytes, used), max(most_rows, cache.batch_size)
            while [x.tokens for x in requests if not x.tokens] or cache.get_seq_length():
                service.step()
        prefix = client.info()
        # Another process would start in the same way.
        with ServerCache(client, copy.deepcopy(original)) as other:
            found = other.find_prefix(torch.tensor([requests[0].prompt]))
    assert [x.tokens for x in requests] == want
    assert [tokens for tokens in seen if tokens > 64] == [found]
    assert most_rows >= 4
    # Each row has a page or two of its own, where the prompt has three.
    assert most_bytes < prefix.prefix_used_bytes * (1 + most_rows * 2 / 3)


def test_it_answers_over_http(talker):
    with (
        attnd.embed(device="cpu") as client,
        ServerCache(client, talker[0]) as cache,
        ThreadPoolExecutor(1) as pool,
    ):
        talk = chat.Chat(cache, *talker, chat.SYSTEM, most_rows=2)
        front = chat.http_server(talk, 0, most_tokens=3)
        threading.Thread(target=front.serve_forever, daemon=True).start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{front.server_port}"
        answer = pool.submit(lambda: opener.open(url, b"What is rain?").read().decode())
        for _ in range(3):
            talk.step()
        assert answer.result(60).startswith("Rain")
        with pytest.raises(urllib.error.HTTPError, match="at most 4096 bytes") as refusal:
            opener.open(url, bytes(4097))
        refusal.value.close()
        front.shutdown()
        front.server_close()
